// The hardware's limit: pinned threads, each streaming its share, with no scheduler in between.
#include <immintrin.h>
#include <sched.h>

#include <cstddef>
#include <thread>
#include <vector>

[[gnu::target("avx2")]] static void stream(char* target, const char* source, size_t size, int cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  sched_setaffinity(0, sizeof only, &only);
  for (size_t i = 0; i < size; i += sizeof(__m256i))
    _mm256_stream_si256(reinterpret_cast<__m256i*>(target + i),
                        _mm256_load_si256(reinterpret_cast<const __m256i*>(source + i)));
  _mm_sfence();
}

// The addresses and each thread's share are multiples of 32.
extern "C" void copy_at_the_limit(char* target, const char* source, size_t size, const int* cpus,
                                  int count) {
  std::vector<std::jthread> threads;
  size_t share = size / count;
  for (int i = 0; i < count; ++i)
    threads.emplace_back(stream, target + i * share, source + i * share, share, cpus[i]);
}

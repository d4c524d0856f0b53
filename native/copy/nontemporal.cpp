#include "copy/nontemporal.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace peerlane {
namespace {

constexpr size_t kLine = 64;

// Each kernel copies whole cache lines to a target that starts on one.
#if defined(__x86_64__)

[[gnu::target("avx2")]] void copy_lines_avx2(char* target, const char* source, size_t size) {
  auto* to = reinterpret_cast<__m256i*>(target);
  auto* from = reinterpret_cast<const __m256i*>(source);
  for (size_t i = 0; i < size / sizeof *to; i += 2) {
    __m256i low = _mm256_loadu_si256(from + i), high = _mm256_loadu_si256(from + i + 1);
    _mm256_stream_si256(to + i, low);
    _mm256_stream_si256(to + i + 1, high);
  }
}

void copy_lines_sse2(char* target, const char* source, size_t size) {
  auto* to = reinterpret_cast<__m128i*>(target);
  auto* from = reinterpret_cast<const __m128i*>(source);
  for (size_t i = 0; i < size / sizeof *to; ++i)
    _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
}

void copy_lines(char* target, const char* source, size_t size) {
  (__builtin_cpu_supports("avx2") ? copy_lines_avx2 : copy_lines_sse2)(target, source, size);
}

#elif defined(__aarch64__)

void copy_lines(char* target, const char* source, size_t size) {
  for (size_t i = 0; i < size; i += kLine)
    asm volatile(
        "ldp q0, q1, [%1]\n"
        "ldp q2, q3, [%1, #32]\n"
        "stnp q0, q1, [%0]\n"
        "stnp q2, q3, [%0, #32]\n" ::"r"(target + i),
        "r"(source + i)
        : "v0", "v1", "v2", "v3", "memory");
}

#else
#error "Peerlane runs on x86-64 and aarch64"
#endif

}  // namespace

void stream_copy(char* target, const char* source, size_t size) {
  size_t head = std::min(size, -reinterpret_cast<std::uintptr_t>(target) % kLine);
  size_t body = (size - head) / kLine * kLine;
  std::memcpy(target, source, head);
  copy_lines(target + head, source + head, body);
  std::memcpy(target + head + body, source + head + body, size - head - body);
}

void stream_fence() {
#if defined(__x86_64__)
  _mm_sfence();
#else
  std::atomic_thread_fence(std::memory_order_release);
#endif
}

}  // namespace peerlane

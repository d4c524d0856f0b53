#include "copy/cast.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace peerlane {
namespace {

constexpr uint32_t kSign = 0x8000'0000, kInfinity = 0x7f80'0000, kQuiet = 0x0040'0000;

uint32_t bits_of(float number) { return std::bit_cast<uint32_t>(number); }
float number_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// Unlike `?:`, this lets the compiler vectorize a loop that has floating-point arithmetic.
uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  uint32_t mask = -uint32_t{condition};
  return (yes & mask) | (no & ~mask);
}

// Drops the lowest bits, and rounds a tie to even.
uint32_t rounded(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// Each type widens to the bits of a float32, which holds it exactly, and narrows from those.
struct Float32 {
  using Bits = uint32_t;
  static uint32_t widen(uint32_t bits) { return bits; }
  static uint32_t narrow(uint32_t bits) { return bits; }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr uint32_t kNan = 0x7fc0;
  static uint32_t widen(uint32_t bits) { return bits << 16; }
  static uint32_t narrow(uint32_t bits) {
    return choose((bits & ~kSign) > kInfinity, kNan, rounded(bits, 16));
  }
};

// The last bit of a float32 just above 0.5 is worth as much as that of a subnormal float16. So
// adding 0.5 has the processor round to one, and subtracting it normalizes one.
struct Float16 {
  using Bits = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23, kLeastNormal = 0x0400, kInfinite = 0x7c00;

  static uint32_t widen(uint32_t bits) {
    uint32_t size = bits & 0x7fff;
    uint32_t subnormal = bits_of(number_of(bits_of(0.5f) + size) - 0.5f);
    uint32_t finite = choose(size < kLeastNormal, subnormal, (size << 13) + kRebias);
    uint32_t special = size << 13 | kInfinity | choose(size > kInfinite, kQuiet, 0);
    return (bits << 16 & kSign) | choose(size < kInfinite, finite, special);
  }

  static uint32_t narrow(uint32_t bits) {
    uint32_t size = bits & ~kSign;
    uint32_t subnormal = bits_of(number_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t normal = std::min(rounded(size - kRebias, 13), kInfinite);
    uint32_t number = choose(size < (kLeastNormal << 13) + kRebias, subnormal, normal);
    uint32_t nan = (size | kQuiet) >> 13 & 0x7fff;
    return (bits & kSign) >> 16 | choose(size > kInfinity, nan, number);
  }
};

template <class From, class To>
void cast_portably(char* target, const char* source, size_t count, bool = false) {
  for (size_t i = 0; i < count; ++i) {
    typename From::Bits given;
    std::memcpy(&given, source + i * sizeof given, sizeof given);
    auto result = static_cast<typename To::Bits>(To::narrow(From::widen(given)));
    std::memcpy(target + i * sizeof result, &result, sizeof result);
  }
}

#if defined(__x86_64__)
#define AVX2 [[gnu::target("avx2,f16c")]]

constexpr size_t kLine = 64, kShortestStream = 1024;

// Eight elements, as float32.
AVX2 __m256 load(Float32, const char* at) {
  return _mm256_loadu_ps(reinterpret_cast<const float*>(at));
}

AVX2 __m256 load(BFloat16, const char* at) {
  __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

AVX2 __m256 load(Float16, const char* at) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
}

// AVX-512 has an instruction for this, but that flushes subnormal numbers to zero.
AVX2 __m256i to_bfloat16(__m256 numbers) {
  __m256i bits = _mm256_castps_si256(numbers);
  __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(numbers, numbers, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(BFloat16::kNan), is_nan);
}

// As many elements as fill a vector of the first type.
template <class From>
AVX2 __m256i converted(Float32, From from, const char* at) {
  return _mm256_castps_si256(load(from, at));
}

template <class From>
AVX2 __m256i converted(BFloat16, From from, const char* at) {
  __m256 low = load(from, at), high = load(from, at + 8 * sizeof(typename From::Bits));
  __m256i interleaved = _mm256_packus_epi32(to_bfloat16(low), to_bfloat16(high));
  return _mm256_permute4x64_epi64(interleaved, 0b11'01'10'00);
}

template <class From>
AVX2 __m256i converted(Float16, From from, const char* at) {
  __m256 low = load(from, at), high = load(from, at + 8 * sizeof(typename From::Bits));
  return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

template <class From, class To>
AVX2 void cast_avx2(char* target, const char* source, size_t count, bool bypass_cache) {
  constexpr size_t kFrom = sizeof(typename From::Bits), kTo = sizeof(typename To::Bits);
  constexpr size_t kPerLine = kLine / kTo;
  size_t to_line = -reinterpret_cast<std::uintptr_t>(target) % kLine;
  bool streams = bypass_cache && count * kTo >= kShortestStream && to_line % kTo == 0;
  size_t done = streams ? to_line / kTo : 0;
  cast_portably<From, To>(target, source, done);
  for (; done + kPerLine <= count; done += kPerLine) {
    auto* to = reinterpret_cast<__m256i*>(target + done * kTo);
    __m256i low = converted(To{}, From{}, source + done * kFrom);
    __m256i high = converted(To{}, From{}, source + (done + kPerLine / 2) * kFrom);
    if (streams)
      _mm256_stream_si256(to, low), _mm256_stream_si256(to + 1, high);
    else
      _mm256_storeu_si256(to, low), _mm256_storeu_si256(to + 1, high);
  }
  cast_portably<From, To>(target + done * kTo, source + done * kFrom, count - done);
}

#undef AVX2
#endif

template <class From, class To>
Cast form([[maybe_unused]] bool portable) {
#if defined(__x86_64__)
  if (!portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"))
    return cast_avx2<From, To>;
#endif
  return cast_portably<From, To>;
}

}  // namespace

Cast cast_between(Floating source, Floating target, bool portable) {
  constexpr Cast (*kForms[3][3])(bool) = {
      {nullptr, form<Float32, BFloat16>, form<Float32, Float16>},
      {form<BFloat16, Float32>, nullptr, form<BFloat16, Float16>},
      {form<Float16, Float32>, form<Float16, BFloat16>, nullptr}};
  return kForms[static_cast<int>(source)][static_cast<int>(target)](portable);
}

}  // namespace peerlane

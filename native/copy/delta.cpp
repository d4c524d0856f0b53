#include "copy/delta.hpp"

#include <bit>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace peerlane {
namespace {

constexpr size_t kLineBytes = 64, kLongestGap = 10;
constexpr size_t kHeadStart = 64 << 10;

// A bit for each byte of a line, set where the two differ.
uint64_t differing_bytes(const char* a, const char* b) {
  uint64_t mask = 0;
#if defined(__x86_64__)
  auto load = [](const char* at) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at)); };
  for (size_t i = 0; i < kLineBytes; i += 16)
    mask |= uint64_t(_mm_movemask_epi8(_mm_cmpeq_epi8(load(a + i), load(b + i))) ^ 0xffff) << i;
#else
  constexpr uint64_t kLowBits = 0x7f7f'7f7f'7f7f'7f7f, kGather = 0x0002'0408'1020'4081;
  for (size_t i = 0; i < kLineBytes; i += 8) {
    uint64_t x, y;
    std::memcpy(&x, a + i, 8), std::memcpy(&y, b + i, 8);
    uint64_t top_bits = ((((x ^ y) & kLowBits) + kLowBits) | (x ^ y)) & ~kLowBits;
    mask |= (top_bits * kGather >> 56) << i;
  }
#endif
  return mask;
}

template <size_t kWidth>
std::optional<size_t> encode(const char* before, const char* after, size_t size,
                             std::span<char> code) {
  constexpr uint64_t kElement = (uint64_t{1} << kWidth) - 1;
  size_t length = 0, next = 0;
  for (size_t line = 0; line < size; line += kLineBytes) {
    uint64_t mask = 0;
    if (size - line >= kLineBytes)
      mask = differing_bytes(before + line, after + line);
    else
      for (size_t i = line; i < size; ++i) mask |= uint64_t{before[i] != after[i]} << (i - line);
    if (length > line / 4 + kHeadStart) return {};
    while (mask != 0) {
      if (length + kLongestGap + kWidth > code.size()) return {};
      size_t within = std::countr_zero(mask) / kWidth * kWidth, offset = line + within;
      mask &= ~(kElement << within);
      size_t gap = (offset - next) / kWidth;
      for (; gap >= 0x80; gap >>= 7) code[length++] = static_cast<char>(gap | 0x80);
      code[length++] = static_cast<char>(gap);
      std::memcpy(&code[length], after + offset, kWidth);
      length += kWidth, next = offset + kWidth;
    }
  }
  return length;
}

template <size_t kWidth>
bool apply(std::span<const char> code, char* array, size_t size) {
  for (size_t read = 0, next = 0; read < code.size(); read += kWidth, ++next) {
    for (unsigned shift = 0, more = true; more; shift += 7) {
      if (read == code.size() || shift >= 56) return false;
      next += size_t(code[read] & 0x7f) << shift;
      more = code[read++] & 0x80;
    }
    if (next >= size / kWidth || read + kWidth > code.size()) return false;
    std::memcpy(array + next * kWidth, &code[read], kWidth);
  }
  return true;
}

}  // namespace

std::optional<size_t> encode_delta(const char* before, const char* after, size_t size, size_t width,
                                   std::span<char> code) {
  constexpr decltype(&encode<1>) kByWidth[] = {encode<1>, encode<2>, encode<4>, encode<8>};
  return kByWidth[std::countr_zero(width)](before, after, size, code);
}

bool apply_delta(std::span<const char> code, char* array, size_t size, size_t width) {
  constexpr decltype(&apply<1>) kByWidth[] = {apply<1>, apply<2>, apply<4>, apply<8>};
  return kByWidth[std::countr_zero(width)](code, array, size);
}

}  // namespace peerlane

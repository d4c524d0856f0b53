// The difference between two arrays on the host, element by element.
//
// For each element that differs in any bit, the code has the number of equal elements before it,
// seven bits to a byte with the lowest first, and then its new bytes. A width is 1, 2, 4 or 8.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace peerlane {

// The length of the code, unless it has no room, or runs well ahead of a quarter of the bytes so
// far.
std::optional<size_t> encode_delta(const char* before, const char* after, size_t size, size_t width,
                                   std::span<char> code);
// False if the code does not fit an array of this size.
bool apply_delta(std::span<const char> code, char* array, size_t size, size_t width);

}  // namespace peerlane

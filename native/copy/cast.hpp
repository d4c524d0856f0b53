// Converts floating-point numbers in host memory, to the same bits as PyTorch does.
//
// It rounds to the nearest number, and a tie to the even one. What is too large becomes infinite,
// and a NaN stays a NaN. Every form of the kernel gives the same bits, also for a NaN.
#pragma once

#include <cstddef>

namespace peerlane {

enum class Floating { float32, bfloat16, float16 };

constexpr size_t size_of(Floating type) { return type == Floating::float32 ? 4 : 2; }

// Neither end has to be aligned. What bypasses the cache is seen by other threads only after this
// thread's next `stream_fence`.
using Cast = void (*)(char* target, const char* source, size_t count, bool bypass_cache);

// The types must differ. It gives the fastest form for this processor, or else the `portable` one.
Cast cast_between(Floating source, Floating target, bool portable);

}  // namespace peerlane

// What the stand-in driver offers the stand-in runtime, beyond what NVIDIA's driver does.
#pragma once

#include <cstdint>
#include <functional>

namespace stand_in {

// A flag of cuGetProcAddress, for functions that a framework will call. Tests neither count nor
// fail those calls, and what they make is not reported as leaked.
constexpr uint64_t kForFramework = 1 << 16;

// The work of an elementwise kernel, on a copy of its input that becomes its output.
using Elementwise = std::function<void(char* bytes)>;

}  // namespace stand_in

// What the two halves of the stand-in libcudart.so.13 share: the way to the stand-in driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "../extensions.hpp"

namespace stand_in {

// The driver's function of this name, as of CUDA 12.8 by default, or null.
void* driver_function(const char* name, int version = 12080);

// The runtime's error codes are the driver's.
inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw static_cast<cudaError_t>(result);
}

// The name is taken before the header's macros add "_v2" to it, and the type afterwards.
#define DRIVER(function, ...)                            \
  stand_in::check([] {                                   \
    static void* found = driver_function(#function);     \
    return reinterpret_cast<decltype(&function)>(found); \
  }()(__VA_ARGS__))

// Makes GPU 0's context current, if this thread has none.
void bind_context();

// Keeps an error for cudaGetLastError.
cudaError_t remember(cudaError_t error);

// The body of a runtime function. It may throw its error.
template <class Body>
cudaError_t guarded(Body body) try {
  body();
  return cudaSuccess;
} catch (cudaError_t error) {
  return remember(error);
}

// The body of a runtime function that is one call of the driver, in the thread's context.
#define FORWARD(function, ...)                                        \
  return guarded([&] {                                                \
    static void* found = driver_function(#function);                  \
    bind_context();                                                   \
    check(reinterpret_cast<decltype(&function)>(found)(__VA_ARGS__)); \
  })

}  // namespace stand_in

// The CUDA driver's calls that the core makes. Python finds them, so the build needs no toolkit.
#pragma once

#include <functional>

#include "copy/layout.hpp"

namespace peerlane::cuda {

using Result = int;
using Handle = void*;  // a context, a stream, an event or a kernel

constexpr Result kSuccess = 0, kInvalidValue = 1, kInvalidHandle = 400, kNotReady = 600,
                 kNotSupported = 801, kCapturing = 900, kJoinsCapture = 906;
constexpr unsigned kHostMemory = 1, kDeviceMemory = 2;

// CUDA_MEMCPY3D_PEER, and CUDA_MEMCPY3D if the contexts are null.
struct PitchedCopy {
  struct End {
    size_t x, y, z, level;
    unsigned memory;
    Address on_host, on_device;
    Handle array, context;
    size_t pitch, height;
  } source, target;
  size_t width, height, depth;
};

// CUmemcpyAttributes, for copies that read their source in stream order.
struct BatchAttributes {
  int access_order = 1, location_hints[4] = {}, flags = 0;
};

struct Driver {
  Result (*push_context)(Handle);
  Result (*pop_context)(Handle*);
  Result (*exchange_capture_mode)(int*);
  Result (*describe_pointer)(unsigned count, const int* attributes, void** values, Address);

  Result (*create_stream)(Handle*, unsigned flags);
  Result (*create_stream_with_priority)(Handle*, unsigned flags, int priority);
  Result (*destroy_stream)(Handle);
  Result (*context_of_stream)(Handle, Handle* context);
  Result (*query_stream)(Handle);
  Result (*query_capture)(Handle, int* status);
  Result (*synchronize_stream)(Handle);
  Result (*wait_for_event)(Handle stream, Handle event, unsigned flags);

  Result (*create_event)(Handle*, unsigned flags);
  Result (*destroy_event)(Handle);
  Result (*query_event)(Handle);
  Result (*record_event)(Handle event, Handle stream);
  Result (*record_context)(Handle context, Handle event);  // null before CUDA 12.5

  Result (*copy)(Address to, Address from, size_t, Handle stream);
  Result (*copy_peer)(Address to, Handle context, Address from, Handle, size_t, Handle stream);
  Result (*copy_pitched)(const PitchedCopy*, Handle stream);
  Result (*copy_pitched_peer)(const PitchedCopy*, Handle stream);
  // Null before CUDA 12.8 and 13.0.
  Result (*copy_batch_12)(Address* to, Address* from, size_t* sizes, size_t count, BatchAttributes*,
                          size_t* firsts, size_t kinds, size_t* failed, Handle stream);
  Result (*copy_batch_13)(Address* to, Address* from, size_t* sizes, size_t count, BatchAttributes*,
                          size_t* firsts, size_t kinds, Handle stream);

  Result (*launch_kernel)(Handle function, unsigned blocks, unsigned, unsigned, unsigned threads,
                          unsigned, unsigned, unsigned shared_bytes, Handle stream,
                          void** parameters, void** extra);
};

extern Driver driver;

// `find` gives the address of a function as it was in a version of CUDA, or 0.
void load_driver(const std::function<Address(const char* name, int version)>& find);

struct Error {
  Result code;
};

inline void check(Result result) {
  if (result != kSuccess) throw Error{result};
}

// For a call that cannot be left out. An error that repeats is sticky: the context is dead.
template <class... Arguments>
Result insist(Result (*call)(Arguments...), std::type_identity_t<Arguments>... arguments) {
  Result result = call(arguments...);
  return result == kSuccess || result == kNotReady ? result : call(arguments...);
}

}  // namespace peerlane::cuda

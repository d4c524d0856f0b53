// Moves one chunk between two layouts in host memory or mapped files, and checks chunks.
#pragma once

#include "cuda/launch.hpp"

namespace peerlane {

enum class Cause { none, cancelled, mismatch, io, driver, refused, forked, lost };

struct Failure {
  Cause cause = Cause::none;
  int error_number = 0;   // for `io` and `driver`
  size_t offset = 0;      // for `mismatch`: the first wrong byte
  bool upstream = false;  // it befell a job that this one needed
  explicit operator bool() const { return cause != Cause::none; }
};

// At most one end is a file. Files are read and written by system calls, not through their
// mapping: nothing becomes resident, and a full disk is an error instead of SIGBUS.
Failure copy(Place target, Place source, size_t size, bool bypass_cache);
// Each end is on the GPU that `ends` gives for it, if any.
Failure compare(cuda::Link ends, Place target, Place source, size_t size);

}  // namespace peerlane

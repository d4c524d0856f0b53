// Moves one chunk between two layouts in host memory or mapped files.
#pragma once

#include "layout.hpp"

namespace peerlane {

enum class Cause { none, cancelled, mismatch, io, refused, forked };

struct Failure {
  Cause cause = Cause::none;
  int error_number = 0;   // for `io`
  size_t offset = 0;      // for `mismatch`: the first wrong byte
  bool upstream = false;  // it befell a job that this one needed
  explicit operator bool() const { return cause != Cause::none; }
};

struct Place {
  const Layout& layout;
  size_t offset;
};

// At most one end is a file. Files are read and written by system calls, not through their
// mapping: nothing becomes resident, and a full disk is an error instead of SIGBUS.
Failure copy(Place target, Place source, size_t size, bool bypass_cache);
Failure compare(Place target, Place source, size_t size);

}  // namespace peerlane

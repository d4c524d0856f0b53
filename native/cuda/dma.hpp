// Moves one chunk between two layouts with the driver's copy calls. Those use copy engines, except
// within one GPU, where the driver may run kernels of its own.
#pragma once

#include "cuda/gpu.hpp"

namespace peerlane::cuda {

// The two ends of a copy, of which one may be null: the host.
struct Link {
  Gpu *source = nullptr, *target = nullptr;
  // Writes cross a peer link faster than reads, so the source does the work.
  Gpu& worker() const { return source ? *source : *target; }
  bool joins_peers() const { return source && target && source != target; }
  explicit operator bool() const { return source || target; }
  auto operator<=>(const Link&) const = default;
};

// Memory that is `shut_to_peers`, as another library's may be, goes by the peer calls alone.
void make_copy_calls(Link link, bool shut_to_peers, Handle stream, Place target, Place source,
                     size_t size);
size_t count_copy_calls(Link link, bool shut_to_peers, Place target, Place source, size_t size);

}  // namespace peerlane::cuda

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

// Puts the copy on `stream`, behind `fences`, and returns the event of its end.
// If it throws, nothing of the copy is in flight.
// Memory that is `shut_to_peers`, as another library's may be, goes by the peer calls alone.
Resource launch(Link link, bool shut_to_peers, Handle stream, std::span<const Fence> fences,
                Place target, Place source, size_t size);
// How many copy calls `launch` would put on the stream.
size_t count_calls(Link link, bool shut_to_peers, Place target, Place source, size_t size);
// Copies to `size` adjacent bytes, which may be pageable, and returns when they are there.
void copy_now(Link link, Address target, Place source, size_t size);

}  // namespace peerlane::cuda

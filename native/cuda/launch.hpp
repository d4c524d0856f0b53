// Puts chunks on a stream, with a kernel or with the driver's copy calls.
#pragma once

#include "cuda/dma.hpp"
#include "cuda/kernels.hpp"

namespace peerlane::cuda {

// How a hop's bytes are moved.
struct Method {
  Link link;
  bool shut_to_peers = false;
  Kernel kernel;
};

struct Chunk {
  Place target, source;
  size_t size;
};

// Puts the chunks on `stream`, behind `fences`, and returns the event of their end, which has to be
// kept until then. If it throws, nothing of them is in flight.
// Copy calls take the place of a kernel whose table finds no room.
Resource launch(const Method& method, Handle stream, std::span<const Fence> fences,
                std::span<const Chunk> chunks);

struct Cost {
  size_t calls, table_bytes;
};
// What `launch` needs for one chunk, besides its fences and its event.
Cost cost_of(const Method& method, Chunk chunk);

// Returns when the bytes have arrived. Without a kernel, the host's memory may be pageable.
void copy_now(const Method& method, Chunk chunk);

}  // namespace peerlane::cuda

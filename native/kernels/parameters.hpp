// What the kernels are launched with. NVRTC compiles this too, so it includes no other header.
#pragma once

namespace peerlane::kernels {

using Number = unsigned long long;

constexpr unsigned kBlockThreads = 512, kWarpThreads = 32;
// The widest access that a thread can make, in bytes.
constexpr unsigned kWidest = 16;
// The accesses that a thread starts before it waits for the first, to hide a link's latency.
constexpr unsigned kInFlight = 4;
constexpr unsigned kMostAxes = 8;

struct TableEntry {
  Number target, source, size;
};

struct RunsParameters {
  Number table;    // the address of the entries
  unsigned count;  // of entries
  unsigned group;  // the threads that share an entry: a power of two, up to a warp
};

// One end of a strided copy. Its elements are vectors: the bytes that a thread moves together.
struct StridedArray {
  Number address;
  Number first;  // the vector at which the copy starts, in C order
  // A vector is read or written in accesses of `width` bytes, which lie `step` bytes apart.
  long long step;
  unsigned width;
  unsigned rank;
  struct {
    Number extent;
    long long stride;
  } axes[kMostAxes];  // innermost first
};

struct StridedParameters {
  StridedArray target, source;
  Number count;  // of vectors
  unsigned vector_size;
};

}  // namespace peerlane::kernels

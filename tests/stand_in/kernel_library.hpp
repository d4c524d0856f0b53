// What the driver and the host's build of Peerlane's kernels know of each other.
#pragma once

#include "abi.hpp"

namespace stand_in {

// Addresses that a kernel may use, and where their bytes lie in this process.
struct Window {
  Address begin = 0, end = 0;
  char* bytes = nullptr;
  uint8_t mask = 0;  // they are stored XORed with it
  bool loses_writes = false;
};

// The memory of one launch.
class KernelMemory {
 public:
  // Throws the `Result` with which a GPU would punish a forbidden access.
  virtual Window window_at(Address address, size_t size, Access access) = 0;

  Window recent[2][2];  // for reads and for writes, the latest first
};

struct CompiledKernel {
  size_t parameter_size;
  void (*run_thread)(const void* parameters, KernelMemory&, unsigned blocks, unsigned block,
                     unsigned thread);
};

}  // namespace stand_in

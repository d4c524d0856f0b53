// Turns layouts into the parameters of the kernels in `kernels/copies.cu`, and launches those.
#pragma once

#include "cuda/driver.hpp"
#include "cuda/table_memory.hpp"
#include "kernels/parameters.hpp"

namespace peerlane::cuda {

// A kernel that Python has loaded and chosen for a hop, or none.
struct Kernel {
  Handle function = nullptr;
  unsigned most_blocks = 0;
  std::shared_ptr<TableMemory> tables;  // only for the kernel that copies runs
  explicit operator bool() const { return function; }
};

class RunTable {
 public:
  void add(Place target, Place source, size_t size);
  size_t nbytes() const { return entries_.size() * sizeof entries_[0]; }
  // Writes the table to `nbytes` of pinned memory, which has to last until the kernel ends.
  void launch(const Kernel& kernel, Handle stream, Address memory) const;

 private:
  void add_run(Address to, Address from, size_t size);

  std::vector<kernels::TableEntry> entries_;
  size_t size_ = 0;
};

// Neither layout may be a list, or have `kMostAxes` axes.
void launch_strided(const Kernel& kernel, Handle stream, Place target, Place source, size_t size);

}  // namespace peerlane::cuda

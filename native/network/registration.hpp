// Memory that the network may touch.
//
// Over TCP, nothing stops a write that has set out: UCX copies to whatever address it names, also
// hours later, when a stopped sender goes on. So the network gets a second mapping of host memory.
// To *retire* that is to put blank pages in its place, and to keep its addresses from other uses.
#pragma once

#include "network/nixl.hpp"

namespace peerlane::network {

// The addresses that have been retired. It frees them, so it must outlive the agent of NIXL.
class RetiredMappings {
 public:
  RetiredMappings() = default;
  RetiredMappings(const RetiredMappings&) = delete;
  ~RetiredMappings();

  void add(Range mapping);
  // Frees the pages on which late bytes have landed.
  void sweep();

 private:
  std::vector<Range> mappings_;
};

class Registration {
 public:
  // Host memory has to lie in a shared mapping. Throws `std::runtime_error`.
  Registration(Nixl& nixl, RetiredMappings& retired, Range memory, bool on_gpu);
  Registration(const Registration&) = delete;
  ~Registration();

  const Region& region() const { return region_; }
  bool is_retired() const { return is_retired_; }
  // Once this returns, the network touches none of the memory. No write may be reading it.
  void retire();

  // Bytes may still be on their way from it or to it, so it has to be retired at its end.
  bool is_in_doubt = false;

 private:
  Nixl& nixl_;
  RetiredMappings& retired_;
  Region region_;
  Range mapping_;
  bool is_retired_ = false;
};

uint64_t random_number();

}  // namespace peerlane::network

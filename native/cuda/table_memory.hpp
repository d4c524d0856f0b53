// Pinned host memory, in which the kernel that copies runs reads its tables.
#pragma once

#include <mutex>

#include "memory/free_list.hpp"

namespace peerlane::cuda {

class TableMemory : public std::enable_shared_from_this<TableMemory> {
 public:
  explicit TableMemory(Range range, std::shared_ptr<TableMemory> whole = {})
      : range_(range), whole_(std::move(whole)) {
    free_.add(range);
  }

  ~TableMemory() {
    if (!whole_) return;
    std::lock_guard lock(whole_->mutex_);
    whole_->free_.add(range_);
  }

  Address address() const { return range_.begin; }

  // Returns a part of it, which goes back with its last owner, or null if there is no room.
  std::shared_ptr<TableMemory> take(size_t size) {
    std::lock_guard lock(mutex_);
    std::optional<Address> begin = free_.take(size, alignof(Address));
    if (!begin) return nullptr;
    return std::make_shared<TableMemory>(Range{*begin, *begin + size}, shared_from_this());
  }

 private:
  Range range_;
  std::shared_ptr<TableMemory> whole_;
  std::mutex mutex_;
  FreeList free_;
};

}  // namespace peerlane::cuda

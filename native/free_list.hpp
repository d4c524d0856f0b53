// Free address ranges: neighbours merge, and a request splits the smallest range that fits.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "layout.hpp"

namespace peerlane {

// `alignment` is a power of two.
inline size_t align_up(size_t value, size_t alignment) {
  return (value + alignment - 1) & ~(alignment - 1);
}

class FreeList {
 public:
  size_t bytes() const { return bytes_; }

  void add(Range range) {
    if (range.size() == 0) return;
    auto next = by_address_.lower_bound(range.begin);
    if (next != by_address_.begin())
      if (Range before = std::prev(next)->second; before.end == range.begin) {
        range.begin = before.begin;
        erase(before);
      }
    if (next != by_address_.end() && next->first == range.end) {
      range.end = next->second.end;
      erase(next->second);
    }
    insert(range);
  }

  std::optional<Address> take(size_t size, size_t alignment) {
    auto taken = take_between(size, size, alignment);
    return taken ? std::optional(taken->begin) : std::nullopt;
  }

  // At least `least` and at most `most` bytes, both multiples of `alignment`.
  std::optional<Range> take_between(size_t least, size_t most, size_t alignment) {
    for (auto it = by_size_.lower_bound({least, 0}); it != by_size_.end(); ++it) {
      Range free{it->second, it->second + it->first};
      Address begin = align_up(free.begin, alignment), end = free.end & ~(alignment - 1);
      if (begin + least > end) continue;
      Range taken{begin, begin + std::min(most, end - begin)};
      erase(free);
      insert({free.begin, taken.begin});
      insert({taken.end, free.end});
      return taken;
    }
    return {};
  }

 private:
  void insert(Range range) {
    if (range.size() == 0) return;
    by_address_.emplace(range.begin, range);
    by_size_.emplace(range.size(), range.begin);
    bytes_ += range.size();
  }

  void erase(Range range) {
    by_address_.erase(range.begin);
    by_size_.erase({range.size(), range.begin});
    bytes_ -= range.size();
  }

  std::map<Address, Range> by_address_;
  std::set<std::pair<size_t, Address>> by_size_;
  size_t bytes_ = 0;
};

}  // namespace peerlane

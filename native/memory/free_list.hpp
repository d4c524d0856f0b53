// Free address ranges: neighbours merge, and a request splits the smallest range that fits.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "copy/layout.hpp"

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
    unmerged_.push_back(range);
    bytes_ += range.size();
  }

  // From a range of at most `largest` bytes.
  std::optional<Address> take(size_t size, size_t alignment, size_t largest = SIZE_MAX) {
    auto taken = take_between(size, size, alignment, largest);
    return taken ? std::optional(taken->begin) : std::nullopt;
  }

  // At least `least` and at most `most` bytes, both multiples of `alignment`.
  std::optional<Range> take_between(size_t least, size_t most, size_t alignment,
                                    size_t largest = SIZE_MAX) {
    merge_added();
    for (auto it = by_size_.lower_bound({least, 0}); it != by_size_.end(); ++it) {
      if (it->first > largest) break;
      Range free{it->second, it->second + it->first};
      Address begin = align_up(free.begin, alignment), end = free.end & ~(alignment - 1);
      if (begin + least > end) continue;
      Range taken{begin, begin + std::min(most, end - begin)};
      cut(by_address_.find(free.begin), taken);
      return taken;
    }
    return {};
  }

  // False, and nothing changes, unless all of `range` is free.
  bool remove(Range range) {
    merge_added();
    auto next = by_address_.upper_bound(range.begin);
    if (next == by_address_.begin() || std::prev(next)->second.end < range.end) return false;
    cut(std::prev(next), range);
    return true;
  }

 private:
  // In a long list every search misses the cache, so positions are kept and passed on.
  using BySize = std::set<std::pair<size_t, Address>>;
  struct Free {
    Address end;
    BySize::iterator by_size;
  };
  using ByAddress = std::map<Address, Free>;

  // In address order, which is much kinder to the cache than the order in which blocks are freed.
  void merge_added() {
    std::ranges::sort(unmerged_, {}, &Range::begin);
    for (Range range : unmerged_) merge(range);
    unmerged_.clear();
  }

  void merge(Range range) {
    auto next = by_address_.lower_bound(range.begin);
    if (next != by_address_.begin())
      if (auto before = std::prev(next); before->second.end == range.begin) {
        range.begin = before->first;
        erase(before);
      }
    if (next != by_address_.end() && next->first == range.end) {
      range.end = next->second.end;
      next = erase(next);
    }
    insert(next, range);
  }

  void cut(ByAddress::iterator around, Range taken) {
    Range free{around->first, around->second.end};
    auto next = erase(around);
    insert(next, {free.begin, taken.begin});
    insert(next, {taken.end, free.end});
    bytes_ -= taken.size();
  }

  void insert(ByAddress::iterator next, Range range) {
    if (range.size() == 0) return;
    auto by_size = by_size_.emplace(range.size(), range.begin).first;
    by_address_.emplace_hint(next, range.begin, Free{range.end, by_size});
  }

  ByAddress::iterator erase(ByAddress::iterator free) {
    by_size_.erase(free->second.by_size);
    return by_address_.erase(free);
  }

  ByAddress by_address_;
  BySize by_size_;
  std::vector<Range> unmerged_;
  size_t bytes_ = 0;
};

}  // namespace peerlane

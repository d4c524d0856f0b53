// Address ranges, each claimed by a job, that can be searched by overlap.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <tuple>

#include "engine/job.hpp"

namespace peerlane {

// Claims are shelved by the power of two of their length. On each shelf, those that reach into a
// range start at most one such length before it, so an ordered map finds them.
class Claims {
 public:
  void add(Range range, const JobPtr& job) {
    int shelf = shelf_of(range);
    shelves_[shelf].try_emplace(Key{range.begin, range.end, job->serial}, job);
    used_ |= uint64_t{1} << shelf;
  }

  void remove(Range range, const Job& job) {
    int shelf = shelf_of(range);
    shelves_[shelf].erase(Key{range.begin, range.end, job.serial});
    if (shelves_[shelf].empty()) used_ &= ~(uint64_t{1} << shelf);
  }

  // True as soon as `accept(claimed, job)` is, for some claim that overlaps `range`.
  template <class Accept>
  bool find(Range range, Accept accept) const {
    for (uint64_t left = used_; left != 0; left &= left - 1) {
      int index = std::countr_zero(left);
      const auto& shelf = shelves_[index];
      Address earliest = range.begin - std::min<Address>(range.begin, (Address{2} << index) - 2);
      for (auto it = shelf.lower_bound({earliest, 0, 0}); it != shelf.end();) {
        auto [begin, end, serial] = it->first;
        if (begin >= range.end) break;
        if (end <= range.begin)  // many jobs may claim this same neighbour: skip them all
          it = shelf.lower_bound({begin, range.begin + 1, 0});
        else if (accept(Range{begin, end}, (it++)->second))
          return true;
      }
    }
    return false;
  }

  bool touches(Range range) const {
    return find(range, [](Range, const JobPtr&) { return true; });
  }

  // The claims that overlap `range`, as a copy that stays valid while they are changed.
  std::vector<std::pair<Range, JobPtr>> overlapping(Range range,
                                                    const Job* except = nullptr) const {
    std::vector<std::pair<Range, JobPtr>> found;
    find(range, [&](Range claimed, const JobPtr& job) {
      if (job.get() != except) found.emplace_back(claimed, job);
      return false;
    });
    return found;
  }

 private:
  using Key = std::tuple<Address, Address, uint64_t>;

  static int shelf_of(Range range) { return std::bit_width(range.size()) - 1; }

  std::array<std::map<Key, JobPtr>, 64> shelves_;
  uint64_t used_ = 0;
};

}  // namespace peerlane

// When each transfer used each link, for as long as somebody records that. The engine's mutex
// guards it.
#pragma once

#include <deque>

#include "engine/meter.hpp"

namespace peerlane {

// One job's chunks on one link, from the start of the first to the end of the last.
struct Passage {
  uint32_t track;
  Clock::time_point begin, end;
  uint64_t bytes = 0, job = 0;
  int priority = 0;
  bool failed = false;
};

class Trace {
 public:
  bool is_on() const { return most_ > 0; }
  // From now on it keeps the latest `most` passages.
  void keep(size_t most) {
    if ((most_ = most) == 0) passages_ = {};
  }
  void add(const Passage& passage) {
    if (!is_on()) return;
    if (passages_.size() == most_) passages_.pop_front();
    passages_.push_back(passage);
  }
  const std::deque<Passage>& passages() const { return passages_; }

 private:
  size_t most_ = 0;
  std::deque<Passage> passages_;
};

}  // namespace peerlane

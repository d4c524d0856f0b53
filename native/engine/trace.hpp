// When each transfer used each link, for as long as somebody records that. The engine's mutex
// guards it.
#pragma once

#include <deque>

#include "engine/meter.hpp"

namespace peerlane {

// One job's chunks on one link, from the start of the first to the end of the last.
struct TraceSpan {
  uint32_t track;
  Clock::time_point begin, end;
  uint64_t bytes = 0, job = 0;
  int priority = 0;
  bool failed = false;
};

class Trace {
 public:
  bool is_on() const { return most_ > 0; }
  // From now on it keeps the latest `most` trace spans.
  void keep(size_t most) {
    if ((most_ = most) == 0) trace_spans_ = {};
  }
  void add(const TraceSpan& trace_span) {
    if (!is_on()) return;
    if (trace_spans_.size() == most_) trace_spans_.pop_front();
    trace_spans_.push_back(trace_span);
  }
  const std::deque<TraceSpan>& trace_spans() const { return trace_spans_; }

 private:
  size_t most_ = 0;
  std::deque<TraceSpan> trace_spans_;
};

}  // namespace peerlane

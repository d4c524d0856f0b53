// Bytes carried, and the time during which anything was being carried.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

namespace peerlane {

using Clock = std::chrono::steady_clock;

class Meter {
 public:
  void begin(Clock::time_point now) {
    if (active_++ == 0) since_ = std::max(since_, now);  // never before the last end
  }

  void end(Clock::time_point now) {
    if (--active_ == 0) busy_ += now - std::exchange(since_, now);
  }

  void add(Clock::time_point now, uint64_t bytes) {
    bytes_ += bytes;
    double window = busy_seconds(now) - window_start_;
    if (window < kWindowSeconds) return;
    peak_rate_ = std::max(peak_rate_, (bytes_ - bytes_before_window_) / window);
    window_start_ += window;
    bytes_before_window_ = bytes_;
  }

  uint64_t bytes() const { return bytes_; }
  // Bytes a second in the best full window.
  double peak_rate() const { return peak_rate_; }
  double busy_seconds(Clock::time_point now) const {
    return std::chrono::duration<double>(active_ > 0 ? busy_ + (now - since_) : busy_).count();
  }

  uint32_t track = 0;  // its number in a trace; 0 if it stands for no link

 private:
  // Long against one chunk, whose bytes all count at the moment when it lands.
  static constexpr double kWindowSeconds = 0.01;

  int active_ = 0;
  uint64_t bytes_ = 0, bytes_before_window_ = 0;
  Clock::time_point since_;
  Clock::duration busy_{};
  double window_start_ = 0, peak_rate_ = 0;
};

}  // namespace peerlane

// Sleeping and waking, and starting the core's threads.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <csignal>
#include <thread>
#include <vector>

namespace peerlane {

// Returns when `word` differs from `seen`, on a wake-up or a signal, or when the time is up.
inline void sleep_on(std::atomic<uint32_t>& word, uint32_t seen, std::chrono::nanoseconds most) {
  timespec timeout{most.count() / 1'000'000'000, most.count() % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, seen, &timeout, nullptr, 0);
}

inline void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

// For each turn of a spin.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Spinning pays while the other end has a processor to itself and answers soon. After each miss
// it is left out of twice as many waits.
class Spinner {
 public:
  explicit Spinner(std::chrono::nanoseconds most) : most_(most) {}

  template <class Ready>
  bool spin(Ready ready) {
    using Clock = std::chrono::steady_clock;
    if (skips_ > 0) return --skips_, false;
    for (auto until = Clock::now() + most_; Clock::now() < until;)
      for (int i = 0; i < 16; ++i, relax())
        if (ready()) return penalty_ /= 2, true;
    skips_ = penalty_;
    penalty_ = std::min(2 * penalty_ + 1, 255);
    return false;
  }

 private:
  std::chrono::nanoseconds most_;
  int skips_ = 0, penalty_ = 0;
};

// The thread takes no signals, so Ctrl-C wakes one that can act on it.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  struct SignalsBlocked {
    SignalsBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } blocked;
  return std::thread([=] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

// Calls `work` with each number below `count`, in this thread and in others.
// Its threads end with the call, so an interrupted caller leaves none at work.
template <class Work>
void share_out(const char* name, size_t count, size_t threads, Work work) {
  std::atomic<size_t> next = 0;
  auto serve = [&] {
    for (size_t each; (each = next++) < count;) work(each);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < threads) helpers.push_back(start_thread(name, serve));
  } catch (const std::exception&) {  // fewer will do
  }
  serve();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace peerlane

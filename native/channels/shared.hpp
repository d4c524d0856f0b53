// Building blocks for memory that processes share, any of which may be killed at any instruction.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <climits>
#include <cstdint>
#include <functional>
#include <span>

#include "copy/layout.hpp"

namespace peerlane::queue {

constexpr uint64_t kHugePage = 2 << 20;

// Whoever finds the writes after this point finds those before it, even if the writer was killed.
// The processor needs no fence for that, since a death completes its stores.
inline void then() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// A lock could not be had in a moment: its holder is stopped, or is not being scheduled.
// Nothing has changed, and the call can be made again.
struct Busy {};

class Mutex {
 public:
  void initialize();
  // True if a holder died, and what it guards has yet to be `repaired`. Throws `Busy`.
  bool lock();
  void repaired() { damaged_ = false; }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_;
  bool damaged_;
};

// Locks something that has a `mutex`, and can `repair` what a dead holder left half done.
class [[nodiscard]] Guard {
 public:
  template <class Guarded>
  Guard(Mutex& mutex, Guarded& guarded) : mutex_(&mutex) {
    if (!mutex.lock()) return;
    try {
      guarded.repair();
    } catch (...) {
      mutex.unlock();
      throw;
    }
    mutex.repaired();
  }
  Guard(Guard&& other) : mutex_(other.mutex_) { other.mutex_ = nullptr; }
  ~Guard() {
    if (mutex_) mutex_->unlock();
  }

 private:
  Mutex* mutex_;
};

// A waiter calls `arm`, looks at its condition again, and then `sleep`s. Whoever changes the
// condition then calls `notify`. The two fences make one of them see the other. The word counts up,
// so that a second waiter's `arm` cannot hide a ring from the first.
//
// A waiter that will use up what it waits for can sleep *exclusively*, on a second word.
// `notify_one` wakes one of those, and no other until that one has armed the word again.
class alignas(128) EventCount {
 public:
  uint32_t arm() {
    uint32_t epoch = word_.fetch_or(kArmed) | kArmed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return epoch;
  }
  void notify_one() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    wake_if_armed(word_, INT_MAX);
    wake_if_armed(exclusive_word_, 1);
  }
  void notify();
  // The same, after a death.
  void recover();
  bool was_notified(uint32_t epoch) const { return word_ != epoch; }
  // True if it has been notified. A process that is killed in `notify` wakes nobody, so keep `most`
  // short.
  bool sleep(uint32_t epoch, std::chrono::nanoseconds most);
  // The same for several, each with its epoch. Those that the kernel cannot wait for are polled.
  static bool sleep(std::span<const std::pair<EventCount*, uint32_t>> event_counts,
                    std::chrono::nanoseconds most);
  // `available` counts what is awaited. The caller must try to take one of those, or else `notify`.
  void sleep_exclusively(uint32_t epoch, std::chrono::nanoseconds most,
                         const std::function<uint64_t()>& available);
  uint32_t exclusive_sleepers() const { return static_cast<uint32_t>(sleepers_); }

 private:
  static constexpr uint32_t kArmed = 1;
  static void wake_if_armed(std::atomic<uint32_t>& word, int count) {
    uint32_t seen = word;
    if ((seen & kArmed) && word.compare_exchange_strong(seen, seen + 1)) wake(word, count);
  }
  static void wake(std::atomic<uint32_t>& word, int count);

  std::atomic<uint32_t> word_, exclusive_word_;
  // The exclusive ones, in the low half. `recover` begins a new round, in the high half, since
  // the number may include some that were killed.
  std::atomic<uint64_t> sleepers_;
};

// A sparse region of a file. Window k holds its offsets from 2^k up to 2^(k+1), and is mapped on
// first use. So it grows without moving, and costs addresses in proportion to its use.
class Region {
 public:
  static constexpr int kFirstWindow = 16, kWindows = 41;
  static constexpr uint64_t kStart = uint64_t{1} << kFirstWindow, kSpan = uint64_t{1} << kWindows;

  Region(int fd, uint64_t base) : fd_(fd), base_(base) {}
  Region(const Region&) = delete;
  ~Region();

  // Throws `std::system_error`.
  char* at(uint64_t offset) {
    int window = std::bit_width(offset) - 1;
    char* start = windows_[window].load(std::memory_order_acquire);
    return (start ? start : map(window)) + (offset - (uint64_t{1} << window));
  }
  template <class Record>
  Record& record(uint64_t index) {
    static_assert(std::has_single_bit(sizeof(Record)));
    return *reinterpret_cast<Record*>(at(kStart + index * sizeof(Record)));
  }
  // Gives the memory back to the system. False if the kernel cannot, as gVisor cannot.
  bool punch(uint64_t offset, uint64_t size);
  // Maps some of its pages a second time, as MAP_PRIVATE or MAP_SHARED. Null if they are not its
  // own.
  char* map_again(Range pages, int sharing) const;

 private:
  char* map(int window);

  int fd_;
  uint64_t base_;
  std::array<std::atomic<char*>, kWindows> windows_{};
};

// Tells other processes that its owner is still there, with no descriptor and no heartbeat.
// It is a lock on one byte of a file, which lasts as long as a mapping does: so until it is
// dropped, or its process dies or calls `exec`.
class Lease {
 public:
  struct Unsupported {};  // by the kernel

  // A new descriptor of the file that holds a shared or the only lock; -1 if that is taken.
  static int lock(int fd, uint64_t byte, bool only);
  static bool is_held(int fd, uint64_t byte);

  // Takes over the descriptor from `lock`. Forked children share an `inherited` lease.
  Lease(int locked, bool inherited);
  Lease(const Lease&) = delete;
  ~Lease();

 private:
  void* mapping_;
  int mapped_in_;  // the process, or 0 for any
};

[[noreturn]] void throw_errno(int number);

}  // namespace peerlane::queue

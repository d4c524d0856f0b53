#include "channels/shared.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <string>
#include <system_error>
#include <vector>

#include "runtime/threads.hpp"

namespace peerlane::queue {
namespace {

using namespace std::chrono_literals;

timespec to_timespec(std::chrono::nanoseconds time) {
  return {time.count() / 1'000'000'000, time.count() % 1'000'000'000};
}

struct flock one_byte(short type, uint64_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(byte), .l_len = 1};
}

}  // namespace

void throw_errno(int number) { throw std::system_error(number, std::generic_category()); }

void Mutex::initialize() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex_, &attributes);
}

bool Mutex::lock() {
  constexpr int kTries = 100;
  int status = pthread_mutex_trylock(&mutex_);
  for (int tries = 0; status == EBUSY && tries < kTries; ++tries) {
    relax();
    status = pthread_mutex_trylock(&mutex_);
  }
  if (status == EBUSY) {
    timespec until = to_timespec((std::chrono::system_clock::now() + 5ms).time_since_epoch());
    status = pthread_mutex_timedlock(&mutex_, &until);
  }
  if (status == EOWNERDEAD) {
    damaged_ = true;
    then();
    status = pthread_mutex_consistent(&mutex_);
  }
  if (status != 0) throw Busy{};
  return damaged_;
}

bool EventCount::sleep(uint32_t epoch, std::chrono::nanoseconds most) {
  timespec timeout = to_timespec(most);
  syscall(SYS_futex, &word_, FUTEX_WAIT, epoch, &timeout, nullptr, 0);
  return was_notified(epoch);
}

bool EventCount::sleep(std::span<const std::pair<EventCount*, uint32_t>> event_counts,
                       std::chrono::nanoseconds most) {
  using Clock = std::chrono::steady_clock;
  // `futex_waitv` came with Linux 5.16, so older headers lack these.
  constexpr long kFutexWaitv = 449;
  constexpr size_t kMostWords = 128;
  struct Word {
    uint64_t expected, address;
    uint32_t flags = 2, reserved = 0;  // it has 32 bits, and is shared
  };
  std::vector<Word> words;
  for (auto [event_count, epoch] : event_counts.first(std::min(event_counts.size(), kMostWords)))
    words.push_back({epoch, reinterpret_cast<Address>(&event_count->word_)});

  auto was_notified = [](auto& each) { return each.first->was_notified(each.second); };
  for (auto end = Clock::now() + most; std::ranges::none_of(event_counts, was_notified);) {
    auto now = Clock::now();
    if (now >= end) return false;
    auto poll = std::min(end, now + 1ms);
    timespec until =
        to_timespec((words.size() == event_counts.size() ? end : poll).time_since_epoch());
    if (syscall(kFutexWaitv, words.data(), words.size(), 0, &until, CLOCK_MONOTONIC) < 0 &&
        errno != EAGAIN && errno != ETIMEDOUT && errno != EINTR)
      event_counts[0].first->sleep(event_counts[0].second,
                                   (event_counts.size() == 1 ? end : poll) - now);
  }
  return true;
}

void EventCount::sleep_exclusively(uint32_t epoch, std::chrono::nanoseconds most,
                                   const std::function<uint64_t()>& available) {
  uint64_t round = sleepers_++ >> 32;
  uint32_t armed = exclusive_word_.fetch_or(kArmed) | kArmed;
  timespec timeout = to_timespec(most);
  if (!was_notified(epoch))
    syscall(SYS_futex, &exclusive_word_, FUTEX_WAIT, armed, &timeout, nullptr, 0);
  uint64_t seen = sleepers_;
  while (seen >> 32 == round && !sleepers_.compare_exchange_weak(seen, seen - 1)) continue;
  if (exclusive_sleepers() == 0) return;
  exclusive_word_ |= kArmed;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (available() > 1) wake_if_armed(exclusive_word_, 1);
}

void EventCount::notify() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_if_armed(word_, INT_MAX);
  if (exclusive_sleepers() > 0) exclusive_word_ += 2, wake(exclusive_word_, INT_MAX);
}

void EventCount::recover() {
  notify();
  sleepers_ = ((sleepers_ >> 32) + 1) << 32;
  exclusive_word_ += 2, wake(exclusive_word_, INT_MAX);
}

void EventCount::wake(std::atomic<uint32_t>& word, int count) {
  syscall(SYS_futex, &word, FUTEX_WAKE, count, nullptr, nullptr, 0);
}

Region::~Region() {
  for (int window = 0; window < kWindows; ++window)
    if (char* start = windows_[window]) munmap(start, size_t{1} << window);
}

char* Region::map(int window) {
  size_t size = size_t{1} << window, slack = size < kHugePage ? 0 : kHugePage;
  void* room = mmap(nullptr, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) throw_errno(errno);
  size_t skipped = slack ? -reinterpret_cast<Address>(room) % kHugePage : 0;
  char* start = static_cast<char*>(room) + skipped;
  if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd_, base_ + size) ==
      MAP_FAILED) {
    int number = errno;
    munmap(room, size + slack);
    throw_errno(number);
  }
  if (skipped) munmap(room, skipped);
  if (slack) munmap(start + size, slack - skipped);
  madvise(start, size, MADV_DONTDUMP);  // a core dump would fill every hole
  char* first = nullptr;
  if (windows_[window].compare_exchange_strong(first, start)) return start;
  munmap(start, size);
  return first;
}

bool Region::punch(uint64_t offset, uint64_t size) {
  return fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, base_ + offset, size) == 0;
}

char* Region::map_again(Range pages, int sharing) const {
  for (int window = 0; window < kWindows; ++window) {
    uint64_t size = uint64_t{1} << window;
    auto start = reinterpret_cast<Address>(windows_[window].load());
    if (!start || pages.begin < start || pages.end > start + size) continue;
    void* own = mmap(nullptr, pages.size(), PROT_READ | PROT_WRITE, sharing | MAP_NORESERVE, fd_,
                     base_ + size + (pages.begin - start));
    if (own == MAP_FAILED) throw_errno(errno);
    return static_cast<char*>(own);
  }
  return nullptr;
}

int Lease::lock(int fd, uint64_t byte, bool only) {
  // Such a lock belongs to one opening of the file, which a duplicate of `fd` would share.
  int own = open(("/proc/self/fd/" + std::to_string(fd)).c_str(), O_RDWR | O_CLOEXEC);
  if (own < 0) throw_errno(errno);
  struct flock wanted = one_byte(only ? F_WRLCK : F_RDLCK, byte);
  if (fcntl(own, F_OFD_SETLK, &wanted) == 0) return own;
  int number = errno;
  close(own);
  if (number == EINVAL) throw Unsupported{};
  if (number != EAGAIN && number != EACCES) throw_errno(number);
  return -1;
}

bool Lease::is_held(int fd, uint64_t byte) {
  struct flock found = one_byte(F_WRLCK, byte);
  return fcntl(fd, F_OFD_GETLK, &found) != 0 || found.l_type != F_UNLCK;
}

Lease::Lease(int locked, bool inherited)
    : mapping_(mmap(nullptr, 1, PROT_NONE, MAP_SHARED, locked, 0)),
      mapped_in_(inherited ? 0 : getpid()) {
  int number = errno;
  close(locked);
  if (mapping_ == MAP_FAILED) throw_errno(number);
  if (!inherited) madvise(mapping_, 1, MADV_DONTFORK);
}

Lease::~Lease() {
  if (mapped_in_ == 0 || mapped_in_ == getpid()) munmap(mapping_, 1);
}

}  // namespace peerlane::queue

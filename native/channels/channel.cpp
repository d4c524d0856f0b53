#include "channels/channel.hpp"

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace peerlane::queue {

using namespace std::chrono_literals;

constexpr uint64_t kMagic = 0x5045'4552'0000'0000 + Channel::kVersion;  // "PEER"
constexpr uint64_t kHeaderOffset = 512 << 10;                           // and its window's size

struct Channel::Header {
  std::atomic<uint64_t> magic;
  Mutex mutex;
  uint32_t members;  // the highest number so far
  bool needs_recovery;
  std::atomic<std::chrono::steady_clock::time_point> swept_at;
  Deaths senders, receivers;
  std::atomic<uint32_t> segment_revision;
  SharedHeap::Header shared_heap;
  Ring::Header ring;
  Member roster[kMostMembers + 1];
};

uint32_t Channel::generation = 1;

Channel::Channel(int fd, uint64_t index, const Limits& limits)
    : fd_(fd),
      base_(index * kSpan),
      region_(fd, base_),
      header_(set_up(region_, fd, base_, limits)),
      shared_heap_(header_.shared_heap, fd, base_ + 2 * Region::kSpan),
      ring_(header_.ring, shared_heap_, fd, base_ + Region::kSpan) {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { ++generation; });
}

Channel::~Channel() {
  if (!member()) return;
  header_.roster[member_].state = State::leaving;  // a later sweep finds the leases gone
}

Channel::Header& Channel::set_up(Region& region, int fd, uint64_t base, const Limits& limits) {
  static_assert(sizeof(Header) <= kHeaderOffset);
  auto& header = *reinterpret_cast<Header*>(region.at(kHeaderOffset));
  if (header.magic == 0) {
    int locked = Lease::lock(fd, base, true);
    if (locked < 0) throw Busy{};
    if (header.magic == 0) {
      header.mutex.initialize();
      header.shared_heap.mutex.initialize();
      header.ring.initialize(limits);
      header.magic = kMagic;
    }
    close(locked);
  }
  if (header.magic != kMagic) throw_errno(EPROTO);
  return header;
}

Guard Channel::lock() { return {header_.mutex, *this}; }

const Channel::Deaths& Channel::deaths(Role role) const {
  return role == kSends ? header_.senders : header_.receivers;
}

void Channel::count_death(Role role, int pid) {
  Deaths& deaths = role == kSends ? header_.senders : header_.receivers;
  deaths.last_pid = pid, ++deaths.count;
  header_.ring.messages.notify(), header_.ring.room.notify();
}

void Channel::set_quarantined(Quarantined own) {
  if (!member()) return;
  Quarantined& stated = header_.roster[member_].quarantined;
  std::atomic_ref(stated.arrays) = own.arrays, std::atomic_ref(stated.bytes) = own.bytes;
  header_.ring.messages.notify(), header_.ring.room.notify();
}

Channel::Quarantined Channel::quarantined() const {
  Quarantined all{};
  auto count = [&](uint64_t& total, uint64_t& stated) {
    uint64_t own = std::atomic_ref(stated);
    total = header_.ring.limits.broadcast ? std::max(total, own) : total + own;
  };
  for (Member& each : std::span(header_.roster + 1, header_.members))
    if (each.state == State::present)
      count(all.arrays, each.quarantined.arrays), count(all.bytes, each.quarantined.bytes);
  return all;
}

std::atomic<uint32_t>& Channel::segment_revision() { return header_.segment_revision; }

void Channel::join(uint32_t roles) {
  if (!member()) sweep(true);
  Guard guard = lock();
  for (uint32_t number = 1; !member(); ++number) {
    if (number > kMostMembers) throw_errno(EUSERS);
    if (header_.roster[number].state == State::vacant && take_place(number))
      member_ = number, joined_in_ = generation;
  }
  header_.roster[member_].roles |= roles;
  header_.roster[member_].state = State::present;
}

bool Channel::take_place(uint32_t number) {
  int shared = Lease::lock(fd_, lease_byte(number, true), true);
  if (shared < 0) return false;
  auto inherited = std::make_unique<Lease>(shared, true);
  int own = Lease::lock(fd_, lease_byte(number, false), true);
  if (own < 0) return false;
  own_lease_ = std::make_unique<Lease>(own, false);
  inherited_leases_.push_back(std::move(inherited));
  unreleased_.clear();  // the parent's
  header_.members = std::max(header_.members, number);
  header_.roster[number] = {State::vacant, 0, getpid()};
  then();
  return true;
}

void Channel::attend(uint32_t reader, Interest interest) {
  Guard guard = lock();
  if (!member()) return;
  Member& own = header_.roster[member_];
  own.holds[reader] = interest != Interest::none;
  own.receives[reader] =
      interest == Interest::receives || (own.holds[reader] && own.receives[reader]);
  Reader& cursor = ring_.readers()[reader];
  cursor.has_received |= own.receives[reader];
  if (cursor.has_received ? own.receives[reader] : own.holds[reader]) cursor.pid = getpid();
  mark_abandoned_readers();
}

void Channel::take_leave() {
  if (!member()) return;
  header_.roster[member_].state = State::leaving;
  Guard guard = lock();
  header_.roster[member_].roles = 0;
  header_.roster[member_].holds = header_.roster[member_].receives = {};
  mark_abandoned_readers();
}

void Channel::mark_abandoned_readers() {
  if (!header_.ring.limits.broadcast) return;
  std::bitset<Ring::kMostReaders> held, received;
  for (Member& each : std::span(header_.roster + 1, header_.members))
    if (each.state == State::present) held |= each.holds, received |= each.receives;
  for (size_t number = 0; Reader& reader : ring_.readers())
    reader.abandoned = !(reader.has_received ? received : held)[number++] && reader.pid != 0;
  header_.ring.room.notify();
}

void Channel::sweep(bool now) {
  auto time = std::chrono::steady_clock::now();
  if (!now && std::chrono::abs(time - header_.swept_at.load()) < 100ms) return;
  Guard guard = lock();
  std::bitset<kMostMembers + 1> forgotten;
  for (uint32_t number = 1; number <= header_.members; ++number) {
    Member& each = header_.roster[number];
    if (each.state == State::vacant) continue;
    if (each.state != State::gone) {
      if (Lease::is_held(fd_, lease_byte(number, false))) continue;
      header_.needs_recovery = true;
      then();
      if (each.state == State::present)
        for (auto [role, deaths] :
             {std::pair{kSends, &header_.senders}, {kReceives, &header_.receivers}})
          if (each.roles == 0 || (each.roles & role)) deaths->last_pid = each.pid, ++deaths->count;
      each.state = State::gone;
    }
    forgotten[number] = !Lease::is_held(fd_, lease_byte(number, true));
  }
  if (header_.needs_recovery || forgotten.any()) {
    mark_abandoned_readers();
    ring_.recover([&](uint32_t number) { return forgotten[number]; });
    then();
    for (uint32_t number = 1; number <= header_.members; ++number)
      if (forgotten[number]) header_.roster[number].state = State::vacant;
    header_.needs_recovery = false;
  }
  header_.swept_at = time;
}

bool Channel::is_alone() {
  Guard guard = lock();
  return std::ranges::none_of(std::span(header_.roster + 1, header_.members),
                              [](Member& each) { return each.state == State::present; });
}

void Channel::release(uint32_t hold) {
  unreleased_.push_back(hold);
  try {
    for (; !unreleased_.empty(); unreleased_.pop_back()) shared_heap_.release(unreleased_.back());
  } catch (Busy&) {
  } catch (std::system_error&) {
  }
}

}  // namespace peerlane::queue

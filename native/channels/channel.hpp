// One process's view of a channel: its mappings, and its place among the queue's members.
// Unlike the ring and the shared heap, it needs the caller's lock against other threads.
#pragma once

#include <bitset>
#include <memory>

#include "channels/ring.hpp"

namespace peerlane::queue {

enum Role : uint32_t { kSends = 1, kReceives = 2 };

// A process's interest in one reader of a broadcast. That it merely holds the reader's handle
// counts only until some process has received from that reader.
enum class Interest { none, holds, receives };

class Channel {
 public:
  static constexpr uint32_t kVersion = 5, kMostMembers = 1024;
  // Of the file, for each queue in it: the header, the ring and the shared heap's three regions.
  static constexpr uint64_t kSpan = 8 * Region::kSpan;

  struct Deaths {
    std::atomic<uint32_t> count;
    std::atomic<int> last_pid;
  };

  // GPU memory of messages that have been dropped, and that a member's streams may still be using.
  struct Quarantined {
    uint64_t arrays, bytes;
  };

  // The first process to come sets the queue up. Throws `Busy` and `std::system_error`.
  Channel(int fd, uint64_t index, const Limits& limits);
  ~Channel();

  // Changes in a forked child, which is no member until it joins.
  static uint32_t generation;

  Ring& ring() { return ring_; }
  SharedHeap& shared_heap() { return shared_heap_; }
  uint32_t member() const { return joined_in_ == generation ? member_ : 0; }
  // Of the members that had this role, or none yet.
  const Deaths& deaths(Role role) const;
  // Of a process on another host, for which this one acts.
  void count_death(Role role, int pid);

  // States this member's, and wakes those who may be waiting for it to shrink.
  void set_quarantined(Quarantined own);
  // Of all members together; in a broadcast, where they hold the same messages, of any one.
  Quarantined quarantined() const;
  // Python counts the changes to the queue's segments of GPU memory here.
  std::atomic<uint32_t>& segment_revision();

  // These throw `Busy`.
  void join(uint32_t roles);
  void attend(uint32_t reader, Interest interest);
  // From now until the next `join`, this process's end is no death. Its holds last.
  void take_leave();
  // Deals with the members that have gone. Unless `now`, only if nobody has done so lately.
  void sweep(bool now);
  bool is_alone();

  // Never throws: a hold that cannot be dropped now is dropped with a later one.
  void release(uint32_t hold);

 private:
  enum class State : uint32_t { vacant, present, leaving, gone };
  struct Member {
    State state;
    uint32_t roles;
    int pid;
    std::bitset<Ring::kMostReaders> holds, receives;
    Quarantined quarantined;
  };
  struct Header;

  static Header& set_up(Region& region, int fd, uint64_t base, const Limits& limits);
  Guard lock();
  friend Guard;
  void repair() {}  // each step of a member's record is safe by itself, or is done again
  bool take_place(uint32_t number);
  void mark_abandoned_readers();
  // A member's first lease ends with it. Its forked children, which can see its arrays, share the
  // second.
  uint64_t lease_byte(uint32_t number, bool inherited) const {
    return base_ + 2 * number + inherited;
  }

  int fd_;
  uint64_t base_;
  Region region_;
  Header& header_;
  SharedHeap shared_heap_;
  Ring ring_;
  uint32_t member_ = 0, joined_in_ = 0;
  std::unique_ptr<Lease> own_lease_;
  std::vector<std::unique_ptr<Lease>> inherited_leases_;
  std::vector<uint32_t> unreleased_;
};

}  // namespace peerlane::queue

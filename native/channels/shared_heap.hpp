// The blocks in which a queue's arrays and long messages lie, and the table of who holds them.
//
// A block's count of references covers its holds and its places in the ring. It is raised before
// one appears and lowered after one has gone, so a death can leave it too high, but never too low.
// `recount` corrects it. The free lists and the sums follow from the records: `repair` remakes
// them.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "channels/shared.hpp"

namespace peerlane::queue {

// One member's hold on a block.
struct RawRef {
  uint32_t hold, block;
  uint32_t space;   // 0 for the queue's own file; else a segment of GPU memory, which Python keeps
  Address address;  // in another space, the offset
  uint64_t size;
  bool cold;  // it has no memory behind it yet
};

class SharedHeap {
 public:
  // Sizes are rounded up to one of eight classes for each doubling. A free block keeps its memory
  // for the next of its class. Once that is punched out the block is gone, and any size can take
  // its addresses.
  static constexpr size_t kClasses = 8 * Region::kWindows;
  // New blocks lie among those of their own band of sizes. Otherwise small ones that are kept would
  // cut up the addresses that large ones leave.
  static constexpr size_t kDoublingsInABand = 4, kBands = Region::kWindows / kDoublingsInABand + 1;
  // Smaller blocks are many, and a processor copies one in microseconds, so none is ever pinned.
  static constexpr size_t kPinnedFrom = 1 << 20;

  struct Header {
    Mutex mutex;
    uint32_t blocks, holds;  // records so far; the first of each stands for none
    uint32_t spare_blocks, spare_holds;
    uint64_t live_bytes, backed_bytes, peak_bytes;
    uint64_t backed_since_sweep;    // see `trim_to`
    std::atomic<uint64_t> punches;  // of free blocks that may be pinned, each before it happens
    uint32_t warm[kClasses];
    Range rooms[kBands];  // where the next new blocks of the queue's own file go
    uint32_t gap_space;   // that `gap` is in, or 0
    Range gap;            // what is free behind the last block that `allocate_in` has placed
  };

  SharedHeap(Header& header, int fd, uint64_t base);

  Guard lock() { return {header_.mutex, *this}; }
  void repair();
  const Region& memory() const { return memory_; }
  // While this stands, every block has the pages that it had. Those who pin them need to know.
  uint64_t punches() const { return header_.punches; }

  // Each of these takes the lock.
  RawRef allocate(uint32_t member, uint64_t size);
  // Only a block that has memory behind it.
  std::optional<RawRef> reuse(uint32_t member, uint64_t size);
  // Blocks for all of `sizes` within a space, or for none.
  std::vector<RawRef> allocate_in(uint32_t member, uint32_t space, uint64_t capacity,
                                  std::span<const uint64_t> sizes);
  void release(uint32_t hold);
  uint32_t references(uint32_t block);
  // For a cold block that its holder could not put memory behind.
  void mark_cold(uint32_t block);
  // Gives all free memory back to the system, and returns its size.
  uint64_t trim();

  // These need it.
  void refer(uint32_t block, int change);
  // Holds all of `blocks`, or throws and holds none.
  void hold(uint32_t member, std::span<const uint32_t> blocks, std::vector<RawRef>& raw_refs);
  // Drops the holds of the members that have `gone`, and sets every count afresh.
  void recount(const std::function<bool(uint32_t member)>& gone, std::span<const uint32_t> queued);

 private:
  struct Block {
    uint64_t offset, size;
    uint32_t space, references, next, backed;
  };
  struct alignas(16) Hold {
    uint32_t member, block, next;  // the member is 0 in a spare record
  };

  Block& block(uint32_t index) { return blocks_.record<Block>(index); }
  Hold& hold(uint32_t index) { return holds_.record<Hold>(index); }
  // Those that are held or have memory. All other records are spare.
  std::vector<Block*> blocks_in(uint32_t space);
  Range find_room(uint64_t size);
  void shelve(uint32_t index);
  uint32_t add_block(uint32_t space, uint64_t offset, uint64_t size);
  std::vector<Range> find_gaps(uint32_t space, uint64_t capacity, std::span<const uint64_t> sizes);
  void map_for(size_t more);
  RawRef take(uint32_t member, uint32_t& list);
  void count_live(uint64_t size);
  RawRef raw_ref(uint32_t member, uint32_t index);
  uint64_t trim_to(uint64_t backed_bytes);
  void sweep_small_blocks();

  Header& header_;
  Region blocks_, holds_, memory_;
};

}  // namespace peerlane::queue

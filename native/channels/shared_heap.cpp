#include "channels/shared_heap.hpp"

#include <unistd.h>

#include <cerrno>
#include <numeric>
#include <system_error>
#include <utility>

#include "memory/free_list.hpp"

namespace peerlane::queue {
namespace {

constexpr uint64_t kAlignment = 256, kLargest = Region::kSpan / 4;
const uint64_t kPage = sysconf(_SC_PAGESIZE);

uint64_t rounded(uint64_t size) {
  uint64_t step = std::max(std::bit_floor(size) / 8, size < kPage ? kAlignment : kPage);
  return align_up(std::max<uint64_t>(size, 1), step);
}

uint64_t aligned_for(uint64_t size, uint64_t offset) {
  return align_up(offset, size >= kHugePage ? kHugePage : std::min(std::bit_floor(size), kPage));
}

size_t class_of(uint64_t rounded_size) {
  int doubling = std::bit_width(rounded_size) - 1;
  return 8 * doubling + (rounded_size >> (doubling - 3) & 7);
}

}  // namespace

SharedHeap::SharedHeap(Header& header, int fd, uint64_t base)
    : header_(header),
      blocks_(fd, base),
      holds_(fd, base + Region::kSpan),
      memory_(fd, base + 2 * Region::kSpan) {}

RawRef SharedHeap::allocate(uint32_t member, uint64_t wanted) {
  if (wanted > kLargest) throw_errno(ENOMEM);
  uint64_t size = rounded(wanted);
  Guard guard = lock();
  map_for(1);
  if (uint32_t& list = header_.warm[class_of(size)]) return take(member, list);
  Range& room = header_.rooms[(std::bit_width(size) - 1) / kDoublingsInABand];
  if (aligned_for(size, room.begin) + size > room.end) {
    room.end = 0;
    Range found = find_room(size);
    then();
    room.begin = found.begin;
    then();
    room.end = found.end;
  }
  uint64_t offset = aligned_for(size, room.begin);
  memory_.at(offset);
  room.begin = offset + size;
  then();
  uint32_t index = add_block(0, offset, size);
  RawRef taken = raw_ref(member, index);
  block(index).backed = true;
  count_live(size);
  header_.backed_bytes += size, header_.backed_since_sweep += size;
  trim_to(header_.peak_bytes + header_.peak_bytes / 4 + 4 * kHugePage);
  return taken;
}

// The lowest addresses, within one window, that no block or room has. The search reads every
// record, so it takes enough to pay for that.
Range SharedHeap::find_room(uint64_t size) {
  uint64_t wanted = std::max(size, header_.blocks * kAlignment), begin = kHugePage;
  std::vector<Range> taken{{Region::kSpan, Region::kSpan}};
  for (Range room : header_.rooms)
    if (room.begin < room.end) taken.push_back(room);
  for (Block* each : blocks_in(0)) taken.push_back({each->offset, each->offset + each->size});
  std::ranges::sort(taken, {}, &Range::begin);
  for (Range next : taken) {
    begin = aligned_for(size, begin);
    while (begin + wanted > 2 * std::bit_floor(begin)) begin = 2 * std::bit_floor(begin);
    if (begin + wanted <= next.begin) return {begin, begin + wanted};
    begin = std::max(begin, next.end);
  }
  throw_errno(ENOMEM);
}

std::vector<SharedHeap::Block*> SharedHeap::blocks_in(uint32_t space) {
  std::vector<Block*> found;
  for (uint32_t index = 1; index <= header_.blocks; ++index)
    if (Block& each = block(index); each.space == space && (each.references > 0 || each.backed))
      found.push_back(&each);
  return found;
}

std::optional<RawRef> SharedHeap::reuse(uint32_t member, uint64_t size) {
  if (size > kLargest) return {};
  Guard guard = lock();
  map_for(1);
  uint32_t& list = header_.warm[class_of(rounded(size))];
  return list ? std::optional(take(member, list)) : std::nullopt;
}

RawRef SharedHeap::take(uint32_t member, uint32_t& list) {
  uint32_t index = list;
  memory_.at(block(index).offset);
  list = block(index).next;
  count_live(block(index).size);
  return raw_ref(member, index);
}

void SharedHeap::count_live(uint64_t size) {
  header_.live_bytes += size;
  header_.peak_bytes = std::max(header_.peak_bytes, header_.live_bytes);
}

// A GPU's memory cannot be punched out, so blocks there fill the gaps between the living ones.
// Finding those means reading every record, so a gap is used up before the next is looked for.
std::vector<RawRef> SharedHeap::allocate_in(uint32_t member, uint32_t space, uint64_t capacity,
                                            std::span<const uint64_t> wanted) {
  Guard guard = lock();
  map_for(wanted.size());
  std::vector<uint64_t> sizes;
  for (uint64_t each : wanted) sizes.push_back(align_up(std::max<uint64_t>(each, 1), kAlignment));
  std::vector<Range> places;
  if (header_.gap_space == space && std::reduce(sizes.begin(), sizes.end()) <= header_.gap.size())
    for (uint64_t size : sizes) {
      places.push_back({header_.gap.begin, header_.gap.begin + size});
      header_.gap.begin += size;
    }
  else
    places = find_gaps(space, capacity, sizes);
  then();
  std::vector<RawRef> raw_refs;
  for (Range place : places)
    raw_refs.push_back(raw_ref(member, add_block(space, place.begin, place.size())));
  return raw_refs;
}

std::vector<Range> SharedHeap::find_gaps(uint32_t space, uint64_t capacity,
                                         std::span<const uint64_t> sizes) {
  std::vector<Range> taken, places;
  for (Block* each : blocks_in(space)) taken.push_back({each->offset, each->offset + each->size});
  FreeList gaps;
  gaps.add({0, capacity});
  for (Range range : taken) gaps.remove(range);
  for (uint64_t size : sizes) {
    auto offset = gaps.take(size, kAlignment);
    if (!offset) return {};
    taken.push_back(places.emplace_back(*offset, *offset + size));
  }
  Range gap{places.empty() ? capacity : places.back().end, capacity};
  for (Range range : taken)
    if (range.begin >= gap.begin) gap.end = std::min(gap.end, range.begin);
  header_.gap_space = 0;
  then();
  header_.gap = gap;
  then();
  header_.gap_space = space;
  return places;
}

void SharedHeap::release(uint32_t index) {
  Guard guard = lock();
  Hold& dropped = hold(index);
  dropped.member = 0;
  then();
  dropped.next = std::exchange(header_.spare_holds, index);
  refer(dropped.block, -1);
}

uint32_t SharedHeap::references(uint32_t index) {
  Guard guard = lock();
  return block(index).references;
}

void SharedHeap::mark_cold(uint32_t index) {
  Guard guard = lock();
  Block& unfilled = block(index);
  memory_.punch(unfilled.offset, unfilled.size);
  unfilled.backed = false;
  header_.backed_bytes -= unfilled.size;
}

uint64_t SharedHeap::trim() try {
  Guard guard = lock();
  return trim_to(0);
} catch (std::system_error&) {
  return 0;  // its tables cannot be mapped, which must not keep a queue from closing
}

void SharedHeap::refer(uint32_t index, int change) {
  Block& changed = block(index);
  if ((changed.references += change) > 0) return;
  if (changed.space == 0) header_.live_bytes -= changed.size;
  shelve(index);
}

void SharedHeap::hold(uint32_t member, std::span<const uint32_t> blocks,
                      std::vector<RawRef>& raw_refs) {
  map_for(blocks.size());
  raw_refs.reserve(raw_refs.size() + blocks.size());
  for (uint32_t index : blocks)
    if (block(index).space == 0) memory_.at(block(index).offset);
  for (uint32_t index : blocks) raw_refs.push_back(raw_ref(member, index));
}

void SharedHeap::recount(const std::function<bool(uint32_t)>& gone,
                         std::span<const uint32_t> queued) {
  map_for(0);
  std::vector<uint32_t> counts(header_.blocks + 1);
  for (uint32_t index : queued) ++counts[index];
  for (uint32_t index = 1; index <= header_.holds; ++index) {
    Hold& each = hold(index);
    if (each.member != 0 && gone(each.member)) each.member = 0;
    if (each.member != 0) ++counts[each.block];
  }
  then();
  for (uint32_t index = 1; index <= header_.blocks; ++index)
    block(index).references = counts[index];
  repair();
}

void SharedHeap::repair() {
  map_for(0);
  std::ranges::fill(header_.warm, 0);
  header_.spare_blocks = header_.spare_holds = 0;
  header_.live_bytes = header_.backed_bytes = 0;
  for (uint32_t index = header_.holds; index > 0; --index)
    if (hold(index).member == 0) hold(index).next = std::exchange(header_.spare_holds, index);
  for (uint32_t index = header_.blocks; index > 0; --index) {
    Block& each = block(index);
    if (each.references == 0) shelve(index);
    if (each.space != 0) continue;
    header_.live_bytes += each.references > 0 ? each.size : 0;
    header_.backed_bytes += each.backed ? each.size : 0;
  }
}

void SharedHeap::shelve(uint32_t index) {
  Block& unused = block(index);
  uint32_t& list = unused.backed ? header_.warm[class_of(unused.size)] : header_.spare_blocks;
  unused.next = std::exchange(list, index);
}

uint32_t SharedHeap::add_block(uint32_t space, uint64_t offset, uint64_t size) {
  uint32_t index = header_.spare_blocks ? header_.spare_blocks : header_.blocks + 1;
  if (index == header_.spare_blocks) header_.spare_blocks = block(index).next;
  block(index) = {offset, size, space};
  then();
  header_.blocks = std::max(header_.blocks, index);
  return index;
}

// Mapping can fail, so it is done before anything changes.
void SharedHeap::map_for(size_t more) {
  auto map_up_to = [](Region& table, uint64_t bytes) {
    for (uint64_t offset = Region::kStart; offset <= Region::kStart + bytes; offset *= 2)
      table.at(offset);
  };
  map_up_to(blocks_, (header_.blocks + more) * sizeof(Block));
  map_up_to(holds_, (header_.holds + more) * sizeof(Hold));
}

RawRef SharedHeap::raw_ref(uint32_t member, uint32_t index) {
  Block& held = block(index);
  ++held.references;
  uint32_t number = header_.spare_holds ? header_.spare_holds : header_.holds + 1;
  Hold& record = hold(number);
  header_.spare_holds = number == header_.spare_holds ? record.next : 0;
  record.block = index;
  then();
  record.member = member;
  then();
  header_.holds = std::max(header_.holds, number);
  Address address = held.space ? held.offset : reinterpret_cast<Address>(memory_.at(held.offset));
  return {number, index, held.space, address, held.size, held.space == 0 && !held.backed};
}

// The largest first. Sweeping the small ones reads every record, so it waits until growth has paid
// for that, unless all is to go.
uint64_t SharedHeap::trim_to(uint64_t backed_bytes) {
  map_for(0);
  uint64_t before = header_.backed_bytes;
  for (size_t kind = kClasses; kind-- > class_of(kPage);)
    for (uint32_t& list = header_.warm[kind]; list != 0 && header_.backed_bytes > backed_bytes;) {
      Block& unused = block(list);
      if (unused.size >= kPinnedFrom) ++header_.punches;
      if (!memory_.punch(unused.offset, unused.size)) return before - header_.backed_bytes;
      uint32_t index = std::exchange(list, unused.next);
      unused.backed = false;
      header_.backed_bytes -= unused.size;
      shelve(index);
    }
  bool is_due = backed_bytes == 0 || header_.backed_since_sweep > header_.backed_bytes / 8;
  bool has_small = std::any_of(header_.warm, header_.warm + class_of(kPage), std::identity{});
  if (header_.backed_bytes > backed_bytes && is_due && has_small) sweep_small_blocks();
  return before - header_.backed_bytes;
}

// Blocks of less than a page share theirs, so only the pages within a run of free ones can go.
void SharedHeap::sweep_small_blocks() {
  header_.backed_since_sweep = 0;
  auto is_idle = [](Block* each) { return each->references == 0 && each->size < kPage; };
  auto blocks = blocks_in(0);
  std::ranges::sort(blocks, {}, &Block::offset);
  for (auto last = blocks.begin(); last != blocks.end();) {
    auto first = std::find_if(last, blocks.end(), is_idle);
    last = std::find_if_not(first, blocks.end(), is_idle);
    Range pages{first == blocks.begin() ? 0 : align_up(first[-1]->offset + first[-1]->size, kPage),
                last == blocks.end() ? Region::kSpan : (*last)->offset / kPage * kPage};
    if (pages.begin >= pages.end || !memory_.punch(pages.begin, pages.size())) continue;
    for (Block* each : std::span(first, last))
      if (overlap(pages, {each->offset, each->offset + each->size})) each->backed = false;
  }
  repair();
}

}  // namespace peerlane::queue

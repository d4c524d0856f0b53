#include "channels/ring.hpp"

#include <cerrno>
#include <cstring>
#include <utility>

namespace peerlane::queue {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kAcquire = std::memory_order_acquire, kRelease = std::memory_order_release;
constexpr uint64_t kRoomyRing = 16 << 20;
constexpr uint64_t kTimeEvery = 64;  // reading the clock costs as much as sending

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

}  // namespace

// --- Cursors ---

// The counts come first, so that they may trail the position but never lead it: `slowest` takes
// them for no more than any other reader's. The position's acquire pairs with the release in
// `commit`, which publishes a message's bytes, or that they have been read.
Totals Cursor::load() const {
  Totals totals{0, count.load(kAcquire), bytes.load(kAcquire), marked.load(kRelaxed)};
  totals.position = position.load(kAcquire);
  return totals;
}

void Cursor::commit(const Totals& totals) {
  intent.position = totals.position;
  then();
  intent = totals;
  position.store(totals.position, kRelease);
  then();
  store_counts();
}

void Cursor::repair() {
  if (intent.position == position.load(kRelaxed)) store_counts();
}

void Cursor::store_counts() {
  count.store(intent.count, kRelease);
  bytes.store(intent.bytes, kRelease);
  marked.store(intent.marked, kRelaxed);
}

// --- Bytes ---

void Ring::Header::initialize(const Limits& given) {
  limits = given;
  capacity = given.capacity, max_bytes = given.max_bytes, order = Region::kFirstWindow;
  tail.mutex.initialize();
  for (uint32_t i = 0; i < given.readers; ++i) readers[i].mutex.initialize();
}

Ring::Bytes Ring::bytes(int order) {
  uint64_t size = uint64_t{1} << order;
  return {memory_.at(size), size};
}

void Ring::Bytes::read(uint64_t position, void* into, size_t count) const {
  size_t offset = position & (size - 1), first = size - offset;
  if (count <= first) return void(std::memcpy(into, start + offset, count));
  std::memcpy(into, start + offset, first);
  std::memcpy(static_cast<char*>(into) + first, start, count - first);
}

void Ring::Bytes::write(uint64_t position, const void* from, size_t count) const {
  size_t offset = position & (size - 1), first = size - offset;
  if (count <= first) return void(std::memcpy(start + offset, from, count));
  std::memcpy(start + offset, from, first);
  std::memcpy(start, static_cast<const char*>(from) + first, count - first);
}

Envelope Ring::Bytes::envelope(uint64_t position) const {
  Envelope envelope;
  read(position, &envelope, sizeof envelope);
  return envelope;
}

std::vector<uint32_t> Ring::Bytes::blocks(uint64_t position, const Envelope& envelope) const {
  std::vector<uint32_t> blocks(envelope.blocks);
  if (!blocks.empty()) read(position + sizeof envelope, blocks.data(), 4 * blocks.size());
  return blocks;
}

// --- Sending ---

std::pair<size_t, Refusal> Ring::put(Envelope envelope, const char* from,
                                     std::span<const uint32_t> blocks, size_t count) {
  Cursor& cursor = header_.tail;
  size_t done = 0;
  Refusal refusal = Refusal::none;
  try {
    Guard guard = cursor.lock();
    if (header_.shut_down) return {0, Refusal::shut_down};
    Bytes ring = bytes(header_.order.load(kRelaxed));
    Totals tail = cursor.load();
    auto publish = [&] {
      if (tail.position != cursor.position.load(kRelaxed)) cursor.commit(tail);
    };
    auto fits = [&] {
      return tail.position + envelope.length() - cursor.other_end.position <= ring.size &&
             !header_.oversized;
    };
    for (; done < count; ++done, from += envelope.size) {
      if (!admits(tail, cursor.other_end, envelope.weight) || !fits()) {
        publish();
        refusal = make_room(tail, envelope);
        if (refusal == Refusal::full && header_.limits.policy == Policy::drop_new) {
          header_.refused += count - std::exchange(done, count);
          refusal = Refusal::none;
          break;
        }
        uint64_t needed = tail.position + envelope.length() - cursor.other_end.position;
        header_.oversized |= ring.size > kRoomyRing && needed < ring.size / 64;
        if (refusal == Refusal::none && !fits()) refusal = Refusal::resize_ring;
        if (refusal != Refusal::none) break;
      }
      if (!blocks.empty()) {
        Guard shared_heap = shared_heap_.lock();
        for (uint32_t block : blocks) shared_heap_.refer(block, header_.limits.readers);
        ring.write(tail.position + sizeof envelope, blocks.data(), blocks.size_bytes());
      }
      envelope.sent_at = tail.count % kTimeEvery == 0 ? now() : 0;
      ring.write(tail.position, &envelope, sizeof envelope);
      ring.write(tail.position + sizeof envelope + blocks.size_bytes(), from, envelope.size);
      tail.add(envelope, envelope.staged);
    }
    publish();
  } catch (Busy&) {
    refusal = Refusal::busy;
  }
  if (done > 0) header_.messages.notify_one();
  return {done, refusal};
}

bool Ring::admits(const Totals& tail, const Totals& head, uint64_t weight) const {
  return tail.position == head.position ||
         (tail.count - head.count < header_.capacity.load(kRelaxed) &&
          tail.bytes - head.bytes + weight <= header_.max_bytes.load(kRelaxed));
}

uint64_t Ring::available(bool to_senders) {
  uint64_t head = slowest().count, backlog = std::max(header_.tail.load().count, head) - head;
  return to_senders ? std::max(header_.capacity.load(), backlog) - backlog : backlog;
}

Totals Ring::slowest() {
  Totals least = readers()[0].load();
  for (Reader& reader : readers().subspan(1))
    if (Totals head = reader.load(); head.position < least.position) least = head;
  return least;
}

Refusal Ring::make_room(const Totals& tail, const Envelope& envelope) {
  Policy policy = header_.limits.policy;
  auto has_room = [&](const Totals& head) { return admits(tail, head, envelope.weight); };
  Totals& head = header_.tail.other_end;
  for (Reader& reader : readers()) {
    // A reader's counts trail its position for a moment. Before a message is lost on their
    // evidence, they are read under its lock.
    bool drops = policy == Policy::drop_oldest || reader.abandoned;
    if (!has_room(reader.load()) && (drops || policy == Policy::drop_new))
      drop(reader, [&](const Totals& head) { return !drops || has_room(head); });
  }
  head = slowest();
  while (policy == Policy::grow && !has_room(head)) {
    bool by_count = tail.count - head.count >= header_.capacity;
    auto& bound = by_count ? header_.capacity : header_.max_bytes;
    bound = 2 * bound;
  }
  return has_room(head) ? Refusal::none : Refusal::full;
}

// Positions stay as they are, so the one store of `order` moves everybody to the new ring.
uint64_t Ring::resize(uint64_t room) {
  auto guards = lock_all();
  uint64_t begin = slowest().position, end = header_.tail.position;
  int order = std::max<int>(Region::kFirstWindow, std::bit_width((end - begin + room) * 5 / 4));
  if (order >= Region::kWindows) throw_errno(ENOMEM);
  header_.oversized = false;
  if (order == header_.order) return 0;
  Bytes old = bytes(header_.order), fresh = bytes(order);
  for (uint64_t at = begin; at < end;) {
    uint64_t offset = at & (old.size - 1), count = std::min(end - at, old.size - offset);
    fresh.write(at, old.start + offset, count);
    at += count;
  }
  header_.order = order;
  return memory_.punch(old.size, old.size) ? old.size - std::min(old.size, fresh.size) : 0;
}

// --- Receiving ---

Refusal Ring::take(Reader& reader, uint32_t member, size_t most, Delivery& delivery) try {
  {
    Guard guard = reader.lock();
    Totals head = reader.load();
    uint64_t& end = reader.other_end.position;
    if (head.position >= end || most > 1) {
      bool shut_down = header_.shut_down;  // first: no message is sent after it
      end = header_.tail.position.load(kAcquire);
      if (head.position == end) return shut_down ? Refusal::shut_down : Refusal::none;
    }
    Bytes ring = bytes(header_.order.load(kRelaxed));
    std::vector<uint32_t> blocks;
    do {
      Envelope envelope = ring.envelope(head.position);
      if (envelope.blocks > 0) blocks = ring.blocks(head.position, envelope);
      size_t filled = delivery.bytes.size();
      delivery.bytes.resize(filled + envelope.size);
      if (envelope.size > 0)
        ring.read(head.position + sizeof envelope + 4 * blocks.size(), &delivery.bytes[filled],
                  envelope.size);
      delivery.envelopes.push_back(envelope);
      head.add(envelope, false);
      if (envelope.sent_at && most > 0)
        reader.latency_sum += now() - envelope.sent_at, ++reader.latency_samples;
    } while (delivery.envelopes.size() < most && head.position < end && blocks.empty());

    std::optional<Guard> shared_heap;
    if (!blocks.empty()) {
      shared_heap.emplace(shared_heap_.lock());
      shared_heap_.hold(member, blocks, delivery.raw_refs);
    }
    if (most == 0) return Refusal::none;
    reader.commit(head);
    for (uint32_t block : blocks) shared_heap_.refer(block, -1);
  }
  header_.room.notify_one();
  return Refusal::none;
} catch (Busy&) {
  delivery = {};
  return Refusal::busy;
}

template <class Enough>
uint64_t Ring::drop(Reader& reader, Enough enough) {
  Guard guard = reader.lock();
  Bytes ring = bytes(header_.order);
  Totals head = reader.load();
  uint64_t before = head.count;
  for (uint64_t end = header_.tail.position; head.position < end && !enough(head);) {
    Envelope envelope = ring.envelope(head.position);
    auto blocks = ring.blocks(head.position, envelope);
    std::optional<Guard> shared_heap;
    if (!blocks.empty()) shared_heap.emplace(shared_heap_.lock());
    head.add(envelope, true);
    reader.commit(head);
    for (uint32_t block : blocks) shared_heap_.refer(block, -1);
  }
  return head.count - before;
}

uint64_t Ring::clear(Reader& reader) {
  uint64_t dropped = drop(reader, [](const Totals&) { return false; });
  header_.room.notify();
  return dropped;
}

// --- The whole queue ---

void Ring::shut_down() {
  Guard guard = header_.tail.lock();
  header_.shut_down = true;
  header_.messages.notify(), header_.room.notify();
}

void Ring::recover(const std::function<bool(uint32_t)>& gone) {
  auto guards = lock_all();
  Guard shared_heap = shared_heap_.lock();
  Bytes ring = bytes(header_.order);
  std::vector<uint32_t> queued;
  for (Reader& reader : readers())
    for (uint64_t at = reader.position; at < header_.tail.position;) {
      Envelope envelope = ring.envelope(at);
      for (uint32_t block : ring.blocks(at, envelope)) queued.push_back(block);
      at += envelope.length();
    }
  shared_heap_.recount(gone, queued);
  memory_.punch(0, ring.size);  // what an unfinished `resize` left
  memory_.punch(2 * ring.size, Region::kSpan - 2 * ring.size);
  header_.messages.recover(), header_.room.recover();
}

std::vector<Guard> Ring::lock_all() {
  std::vector<Guard> guards;
  guards.push_back(header_.tail.lock());
  for (Reader& reader : readers()) guards.push_back(reader.lock());
  return guards;
}

}  // namespace peerlane::queue

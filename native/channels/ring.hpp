// A queue's messages: one sequence of bytes, with a cursor for the senders and one for each reader.
//
// Each cursor has its own lock, so senders and receivers do not meet. A message is sent, or taken,
// by the one store that moves a cursor's position. Nothing here waits: a call that cannot be served
// says so. Locks are taken in the order tail, readers, shared heap.
//
// tests/checks/ring/ has a model of the memory orders, the event counts and the recovery.
#pragma once

#include <optional>

#include "channels/shared_heap.hpp"

namespace peerlane::queue {

enum class Policy : uint32_t { block, drop_oldest, drop_new, grow };

struct Limits {
  uint64_t capacity, max_bytes;
  Policy policy;
  uint32_t readers;
  bool broadcast;
};

// In the ring it is followed by the numbers of its blocks, and then by `size` bytes.
struct Envelope {
  uint32_t size, blocks;
  uint64_t weight;  // what counts toward `max_bytes`
  uint32_t checksum;
  uint8_t kind;
  bool staged;
  int64_t sent_at;  // in a sample of the messages

  uint64_t length() const { return (sizeof(Envelope) + 4 * uint64_t{blocks} + size + 7) & ~7ull; }
};

// Of all that has passed a cursor. The marked messages are staged ones, or dropped ones.
struct Totals {
  uint64_t position, count, bytes, marked;

  void add(const Envelope& envelope, bool mark) {
    position += envelope.length(), ++count, bytes += envelope.weight, marked += mark;
  }
};

struct Cursor {
  Guard lock() { return {mutex, *this}; }
  Totals load() const;
  void commit(const Totals& totals);
  void repair();
  void store_counts();

  alignas(128) Mutex mutex;
  Totals intent;     // the last commit, or the one that a dead holder had begun
  Totals other_end;  // as last seen, which spares most looks at its cache line
  alignas(128) std::atomic<uint64_t> position, count, bytes, marked;
};

struct Reader : Cursor {
  std::atomic<uint64_t> latency_sum, latency_samples;
  std::atomic<int> pid;  // of the last process to take it up
  bool has_received;
  std::atomic<bool> abandoned;  // all that took it up have gone, so it must hold up no sender
};

// Only Python gives the last, for a queue whose GPU memory waits for streams.
enum class Refusal { none, full, resize_ring, shut_down, busy, quarantine };

// Messages as they were taken: one, or several records.
struct Delivery {
  std::vector<Envelope> envelopes;
  std::vector<char> bytes;
  std::vector<RawRef> raw_refs;
};

class Ring {
 public:
  static constexpr size_t kMostReaders = 256;

  struct Header {
    Limits limits;
    std::atomic<uint64_t> capacity, max_bytes;  // which `Policy::grow` raises
    std::atomic<int> order;                     // the ring is window `order` of its region
    std::atomic<bool> shut_down;
    bool oversized;  // under the tail's lock
    alignas(128) std::atomic<uint64_t> refused;
    EventCount messages, room;
    Cursor tail;
    Reader readers[kMostReaders];

    void initialize(const Limits& limits);
  };

  Ring(Header& header, SharedHeap& shared_heap, int fd, uint64_t base)
      : header_(header), shared_heap_(shared_heap), memory_(fd, base) {}

  Header& header() { return header_; }
  std::span<Reader> readers() { return {header_.readers, header_.limits.readers}; }

  // Sends `count` messages whose bytes follow each other. Returns how many were sent or dropped.
  std::pair<size_t, Refusal> put(Envelope envelope, const char* bytes,
                                 std::span<const uint32_t> blocks, size_t count);
  // Takes up to `most`, or with `most` 0 looks at one.
  Refusal take(Reader& reader, uint32_t member, size_t most, Delivery& delivery);

  // These throw `Busy`.
  // Fits the ring to its backlog and `room` more bytes. Returns the bytes by which it has shrunk.
  uint64_t resize(uint64_t room);
  uint64_t clear(Reader& reader);
  void shut_down();
  // How many more messages its capacity admits, or else how many are waiting. It takes no lock.
  uint64_t available(bool to_senders);
  // Finishes what the dead left half done, and frees what they held.
  void recover(const std::function<bool(uint32_t member)>& gone);

 private:
  // The ring as it is under some cursor's lock.
  struct Bytes {
    char* start;
    uint64_t size;
    void read(uint64_t position, void* into, size_t count) const;
    void write(uint64_t position, const void* from, size_t count) const;
    Envelope envelope(uint64_t position) const;
    std::vector<uint32_t> blocks(uint64_t position, const Envelope& envelope) const;
  };

  Bytes bytes(int order);
  bool admits(const Totals& tail, const Totals& head, uint64_t weight) const;
  Totals slowest();
  Refusal make_room(const Totals& tail, const Envelope& envelope);
  template <class Enough>
  uint64_t drop(Reader& reader, Enough enough);
  std::vector<Guard> lock_all();

  Header& header_;
  SharedHeap& shared_heap_;
  Region memory_;
};

}  // namespace peerlane::queue

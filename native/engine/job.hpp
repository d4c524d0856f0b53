// One transfer, as the core sees it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "engine/multipath.hpp"
#include "engine/trace.hpp"

namespace peerlane {

struct Job;
using JobPtr = std::shared_ptr<Job>;

constexpr int kPriorities = 5;
// A copy up to this size takes less time than waking a thread, or than taking the GIL back.
constexpr size_t kTinyCopy = 64 << 10;

// The bytes that go from one array to another.
struct Part {
  const Route* route;
  Layout source, target;
  size_t size, chunk_size;
  bool
      managed;  // the hazard tracker is told when the target is freed, so it may remember a failure
  int phase = 0;         // a phase starts when the one before it has landed
  bool delivers = true;  // false where the target is scratch memory

  size_t next = 0;                       // the first byte that no chunk has taken
  std::shared_ptr<Multipath> multipath;  // once a part with several ways has been released
  // Streaming parts only: the chunks that have not landed, by offset, and the bytes before them.
  std::vector<size_t> in_flight;
  size_t prefix = 0;
};

// Why one job waits for an earlier one.
enum class Dependency {
  after,       // it was told to; it fails unless the earlier job succeeds
  reads,       // it reads what the earlier job writes; it fails if those bytes are poisoned
  overwrites,  // it writes what the earlier job writes
  clobbers,    // it writes what the earlier job reads
};

// A job that has failed has no use for its inputs. It must still outlast the jobs whose claims
// it took over in the hazard tracker, since later jobs wait for it in their stead.
inline bool is_need(Dependency dependency) {
  return dependency == Dependency::after || dependency == Dependency::reads;
}

struct Edge {
  JobPtr job;
  Dependency dependency;
  auto operator<=>(const Edge&) const = default;
};

enum class Stage {
  waiting,
  released,  // its chunks may run
  done,      // its outcome stands, and no chunk is in flight
  retired,   // nothing waits for it any more
};

struct Job {
  uint64_t serial;
  Account* account;  // null for a gate, which moves nothing and ends when Python says so
  std::vector<Part> parts;
  size_t size = 0, delivered_size = 0;  // of all parts, and of those that deliver
  int priority = 0;
  bool incremental = false;  // some part does

  // Written under the engine's mutex. `failure` stands once `stage` says done.
  std::atomic<Stage> stage = Stage::waiting;
  std::atomic<size_t> moved = 0;
  std::atomic<bool> poisoned = false;  // its target holds bytes that nobody should read unwarned
  std::atomic<bool> fills = false;     // the target was never readable, so a warning does not do
  std::atomic<int> failed_paths = 0;
  Failure failure;
  bool in_caller = false, started = false, covers_poisoned = false;
  size_t needs = 0, follows = 0;    // unretired blockers for which `is_need` is true, and false
  std::vector<cuda::Fence> fences;  // that it has yet to pass
  std::vector<cuda::Resource> launches;  // the events of its chunks that are on streams
  bool stream_waits = false;             // some stream is to be ordered behind it
  std::atomic<bool> committed = false;   // all of it has gone to streams, so it cannot be cancelled
  Address waiter = 0;                    // the stream for which it was committed
  size_t queued_entries = 0;             // its share of a launch queue
  size_t released_parts = 0, released_bytes = 0, chunks_in_flight = 0;
  std::vector<Edge> blockers, dependents;
  std::vector<TraceSpan> trace_spans;  // while a trace is on

  // A futex word: it changes whenever those who wait have something to look at.
  std::atomic<uint32_t> changes = 0;
  int waiters = 0;
  bool watched = false;

  // Owned by the hazard tracker.
  std::vector<Range> reads, writes;
  Range summarized{};  // by a barrier, which waits for its writers
  bool folded = false;
  bool straddles = false;  // it claims gaps that hold other jobs' bytes

  bool succeeded() const { return stage >= Stage::done && !failure; }

  // True if this job writes `range` and has finished with it, though it may still be running.
  bool has_landed(Range range) {
    if (!incremental) return false;
    for (Part& part : parts) {
      // Pairs with the release in Engine::land, which publishes the bytes.
      size_t prefix = std::atomic_ref(part.prefix).load(std::memory_order_acquire);
      if (prefix == 0 || !part.target.contiguous()) continue;
      Range landed = part.target.hull(prefix);
      if (landed.begin <= range.begin && range.end <= landed.end) return true;
    }
    return false;
  }
};

}  // namespace peerlane

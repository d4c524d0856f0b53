// What Python has decided about a transfer, and the counters that it reads back.
// Python owns these objects, and keeps them alive for as long as a job refers to them.
#pragma once

#include <string>
#include <vector>

#include "cuda/launch.hpp"
#include "engine/meter.hpp"

namespace peerlane {

class NetworkQueue;
struct Lane;

// Slots of one chunk each, in which chunks rest between two hops.
struct Staging {
  std::vector<Address> free_slots;
  NetworkQueue* filler = nullptr;  // if they are filled from another host
};

// One direction of a link in a rehearsed machine.
struct Wire {
  double bytes_per_second;
  Clock::time_point free_at;
};

// Where a hop stands in its route, which is a chain or a tree. A tree's targets are those of
// consecutive parts, and are counted from the first.
struct Position {
  int parent;     // the hop that a chunk takes before this one, or -1
  int from = -1;  // the target that it reads, or -1 for the source. Staging takes their place
  int to = 0;
};

struct Hop {
  Lane* lane;
  Meter* meter;
  Staging* staging;  // where it puts a chunk; null if that is the target
  cuda::Link link;   // the GPUs at its ends
  bool verifies;     // instead of copying, it compares the target with the source
  Position position;
  std::vector<Wire*> wires;     // in a rehearsal
  NetworkQueue* network_queue;  // if one end is on another host
  cuda::Kernel kernel;

  bool on_stream() const { return link && !verifies; }
};

// The completed transfers between two devices.
struct Connection {
  std::string source, target;
  uint64_t transfers = 0, bytes = 0;
  uint64_t last_job = 0;  // so that a job of many parts counts once
};

struct Route {
  Connection* connection;
  std::vector<Hop> hops;
  size_t chunk_size;
  size_t caller_limit;          // a job up to this size that need not wait runs in its caller
  size_t bypass_cache_from;     // a job from this size on does not store through the cache
  bool incremental;             // chunks may be used as they land
  bool unattended;              // once a chunk is on its stream, it needs nothing more of the host
  bool shut_to_peers;           // it moves an array of another library
  double bytes_per_second = 0;  // as planned

  // A route with `paths` only deals its chunks out to those, each of which has a `window`.
  std::vector<Route*> paths;
  size_t window = 0;   // chunks in flight; 0 for a last way, which serves if all others fail
  size_t targets = 1;  // 0 for a part that an earlier part's trees serve
  const Route* when_committed = nullptr;  // takes its place if a stream is to wait for it
  mutable int failed_hop = -1;            // of a way; the engine's mutex guards it

  cuda::Method method(size_t hop) const {
    return {hops[hop].link, shut_to_peers, hops[hop].kernel};
  }
};

// One scheduler's jobs.
struct Account {
  uint64_t succeeded = 0, failed = 0, cancelled = 0, queued = 0, active = 0;
  Meter meter;
};

}  // namespace peerlane

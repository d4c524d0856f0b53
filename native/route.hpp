// What Python has decided about a transfer, and the counters that it reads back.
// Python owns these objects, and keeps them alive for as long as a job refers to them.
#pragma once

#include <string>
#include <vector>

#include "cuda/dma.hpp"
#include "meter.hpp"

namespace peerlane {

struct Lane;

// Slots of one chunk each, in which chunks rest between two hops.
struct Staging {
  std::vector<Address> free_slots;
};

struct Hop {
  Lane* lane;
  Meter* meter;
  Staging* staging;  // where it puts a chunk; null if that is the target
  cuda::Link link;   // the GPUs at its ends
  bool verifies;     // instead of copying, it compares the target with the source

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
  size_t caller_limit;       // a job up to this size that need not wait runs in its caller
  size_t bypass_cache_from;  // a job from this size on does not store through the cache
  bool streams;              // chunks may be used as they land
  bool unattended;           // once a chunk is on its stream, it needs nothing more of the host
  bool shut_to_peers;        // an array of another library crosses a peer link
};

// One scheduler's jobs.
struct Account {
  uint64_t succeeded = 0, failed = 0, cancelled = 0, queued = 0, active = 0;
  Meter meter;
};

}  // namespace peerlane

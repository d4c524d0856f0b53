// The engine's objects, as Python holds them.
#pragma once

#include "bindings.hpp"
#include "engine/engine.hpp"

namespace peerlane {

inline Engine& engine() { return Engine::instance(); }

// Workers change counters and meters, so they are read from a copy made under the mutex.
template <class T>
T snapshot(const T& live) {
  auto lock = engine().lock();
  return live;
}

struct Submitter : Account {
  bool closed = false;
};

// A part, with the Python objects behind its pointers.
struct OwnedPart {
  Part part;
  nb::object route, source_owner, target_owner;
};

struct JobHandle {
  JobPtr job;
  Job* operator->() const { return job.get(); }
};

// Since the last copy that was neither tiny nor large.
inline bool has_asked_for_a_result = false;

JobPtr new_job();

OwnedPart range_part(WithObject<Route> route, const View& source, const View& target,
                     size_t source_offset, size_t target_offset, size_t count);

}  // namespace peerlane

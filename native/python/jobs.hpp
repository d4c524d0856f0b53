// The engine's objects, as Python holds them.
#pragma once

#include "bindings.hpp"
#include "engine.hpp"

namespace peerlane {

// Taking the GIL back can cost 5 ms in a busy program: more than holding it for such a copy.
constexpr size_t kTinyCopy = 64 << 10;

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
struct PinnedPart {
  Part part;
  nb::object route, source_owner, target_owner;
};

struct JobHandle {
  JobPtr job;
  Job* operator->() const { return job.get(); }
};

JobPtr new_job();

}  // namespace peerlane

// Decides which chunk runs next. Not thread-safe: the engine's mutex guards it.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "engine/job.hpp"

namespace peerlane {

// One hop of one chunk. With no size, it stands for all that is left of its part.
struct Step {
  JobPtr job;
  Part* part;
  size_t hop = 0, offset = 0, size = 0;
  Address from_slot = 0, to_slot = 0;
  std::shared_ptr<ChunkState> chunk_state;  // if its part is spread
  // A chunk keeps the route that it was cut for: it is read without the lock, and a commit may
  // change its part's.
  const Route* cut_for = nullptr;

  const Route& route() const {
    return *(chunk_state ? chunk_state->path->route : cut_for ? cut_for : part->route);
  }
  const Hop& current_hop() const { return route().hops[hop]; }
  // Makes the step of a hop that follows this one.
  Step onward(size_t next) const {
    return {job, part, next, offset, size, to_slot, 0, chunk_state};
  }
  bool is_chained() const { return chunk_state && chunk_state->is_chained[hop]; }

  // Calls `use(target, source)`.
  template <class Use>
  auto with_places(Use use) const {
    Position position = current_hop().position;
    const Layout& source = position.from < 0 ? part->source : part[position.from].target;
    Layout to(to_slot, size), from(from_slot, size);
    return use(to_slot ? Place{to, 0} : Place{part[position.to].target, offset},
               from_slot ? Place{from, 0} : Place{source, offset});
  }
};

// Does a step that needs no stream.
Failure work_on(const Step& step);

// Gives a step the staging slot that it needs, if any. False if none is free.
bool take_slot(Step& step);

// The work waiting for one link, by priority.
struct Lane {
  std::array<std::deque<Step>, kPriorities> queues;
};

// Takes the next chunk off `part`.
Step cut_chunk(const JobPtr& job, Part& part);

// Lanes that share their workers: all those of the host, or the one of a GPU's link.
class Lanes {
 public:
  Lane& named(const std::string& link) { return lanes_[link]; }
  void push(Step step);
  // The most urgent step that can run, with its staging slot. Lanes of equal urgency take turns.
  std::optional<Step> pop();
  bool has_work_from(int priority) const;
  void clear();

 private:
  std::optional<Step> pop_at(int priority);

  std::map<std::string, Lane> lanes_;
  std::array<std::deque<Lane*>, kPriorities> busy_;
  std::array<int, kPriorities> passed_over_{};
};

}  // namespace peerlane

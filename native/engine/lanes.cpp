#include "engine/lanes.hpp"

#include <algorithm>

namespace peerlane {
namespace {

// A priority that has been passed over this often gets one chunk, so that nothing starves.
constexpr int kPatience = 32;

// Failing, promoting or committing a job leaves its steps in the queues; they are dropped here.
bool is_stale(const Step& step) {
  return step.size == 0 &&
         (step.job->failure || step.job->committed || step.part->next == step.part->size);
}

bool has_slot(const Step& step) {
  Staging* staging = step.current_hop().staging;
  return !staging || !staging->free_slots.empty();
}

// Chunks under way come first, and one that waits for a slot holds up none that could free it.
std::optional<Step> pop_first(std::deque<Step>& queue) {
  auto first = queue.begin();
  while (first != queue.end() && first->size > 0 && !has_slot(*first)) ++first;
  while (first != queue.end() && is_stale(*first)) first = queue.erase(first);
  if (first == queue.end() || !has_slot(*first)) return {};
  Step step = first->size == 0 ? cut_chunk(first->job, *first->part) : *first;
  if (first->size > 0 || is_stale(*first)) queue.erase(first);
  take_slot(step);
  return step;
}

}  // namespace

bool take_slot(Step& step) {
  if (!has_slot(step)) return false;
  if (Staging* staging = step.current_hop().staging) {
    step.to_slot = staging->free_slots.back();
    staging->free_slots.pop_back();
  }
  return true;
}

Failure work_on(const Step& step) {
  const Hop& hop = step.current_hop();
  bool bypass_cache = !step.to_slot && step.job->size >= step.part->route->bypass_cache_from;
  Failure failure = step.with_places([&](Place target, Place source) {
    return hop.verifies ? compare(hop.link, target, source, step.size)
                        : copy(target, source, step.size, bypass_cache);
  });
  failure.offset += step.offset;
  return failure;
}

Step cut_chunk(const JobPtr& job, Part& part) {
  Step step{job, &part, 0, part.next, std::min(part.chunk_size, part.size - part.next)};
  step.cut_for = part.route;
  part.next += step.size;
  if (part.route->incremental) part.in_flight.push_back(step.offset);
  ++job->chunks_in_flight;
  return step;
}

void Lanes::push(Step step) {
  Lane* lane = step.current_hop().lane;
  int priority = step.job->priority;
  auto& queue = lane->queues[priority];
  if (queue.empty()) busy_[priority].push_back(lane);
  auto place = step.size > 0 ? std::ranges::find(queue, 0u, &Step::size) : queue.end();
  queue.insert(place, std::move(step));
}

std::optional<Step> Lanes::pop() {
  for (int priority = kPriorities; priority-- > 0;)
    if (passed_over_[priority] >= kPatience)
      if (auto step = pop_at(priority)) return step;
  for (int priority = kPriorities; priority-- > 0;)
    if (auto step = pop_at(priority)) {
      for (int lower = 0; lower < priority; ++lower) passed_over_[lower] += !busy_[lower].empty();
      return step;
    }
  return {};
}

std::optional<Step> Lanes::pop_at(int priority) {
  auto& turns = busy_[priority];
  for (size_t left = turns.size(); left > 0; --left) {
    Lane* lane = turns.front();
    turns.pop_front();
    auto step = pop_first(lane->queues[priority]);
    if (!lane->queues[priority].empty()) turns.push_back(lane);
    if (!step) continue;
    passed_over_[priority] = 0;
    return step;
  }
  return {};
}

bool Lanes::has_work_from(int priority) const {
  return std::any_of(busy_.begin() + priority, busy_.end(),
                     [](auto& turns) { return !turns.empty(); });
}

void Lanes::clear() {
  for (auto& [link, lane] : lanes_) lane = {};
  busy_ = {};
  passed_over_ = {};
}

}  // namespace peerlane

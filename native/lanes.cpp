#include "lanes.hpp"

#include <algorithm>

namespace peerlane {
namespace {

// A priority that has been passed over this often gets one chunk, so that nothing starves.
constexpr int kPatience = 32;

// Failing, promoting or committing a job leaves its steps in the queues; they are dropped here.
bool is_stale(const Step& step) {
  return step.hop == 0 &&
         (step.job->failure || step.job->committed || step.part->next == step.part->size);
}

std::optional<Step> pop_front(std::deque<Step>& queue) {
  while (!queue.empty() && is_stale(queue.front())) queue.pop_front();
  if (queue.empty()) return {};
  Step& front = queue.front();
  Staging* staging = front.current_hop().staging;
  if (staging && staging->free_slots.empty()) return {};
  Step step = front.hop == 0 ? cut_chunk(front.job, *front.part) : front;
  if (front.hop > 0 || is_stale(front)) queue.pop_front();
  if (staging) {
    step.to_slot = staging->free_slots.back();
    staging->free_slots.pop_back();
  }
  return step;
}

}  // namespace

Step cut_chunk(const JobPtr& job, Part& part) {
  Step step{job, &part, 0, part.next, std::min(part.chunk_size, part.size - part.next)};
  part.next += step.size;
  if (part.route->streams) part.in_flight.push_back(step.offset);
  ++job->chunks_in_flight;
  return step;
}

void Lanes::push(Step step) {
  Lane* lane = step.current_hop().lane;
  int priority = step.job->priority;
  auto& queue = lane->queues[priority];
  if (queue.empty()) busy_[priority].push_back(lane);
  // A chunk under way holds a slot that the steps in the queue may be waiting for.
  auto place = step.hop > 0 ? std::ranges::find(queue, 0u, &Step::hop) : queue.end();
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
    auto step = pop_front(lane->queues[priority]);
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

#include "engine/link_simulator.hpp"

#include "engine/engine.hpp"
#include "runtime/threads.hpp"

namespace peerlane {
namespace {

// A wire carries its chunks one after another, so a hop is as slow as its busiest wire.
Clock::time_point reserve(const Hop& hop, size_t size) {
  auto now = Clock::now(), arrival = now;
  for (Wire* wire : hop.wires) {
    std::chrono::duration<double> time(size / wire->bytes_per_second);
    wire->free_at = std::max(wire->free_at, now) + std::chrono::ceil<Clock::duration>(time);
    arrival = std::max(arrival, wire->free_at);
  }
  return arrival;
}

}  // namespace

void LinkSimulator::start() {
  if (!thread_.joinable()) thread_ = start_thread("peerlane-link_simulator", [this] { run(); });
}

void LinkSimulator::stop(Lock& lock) {
  if (!thread_.joinable()) return;
  stopping_ = true;
  wake();
  lock.unlock();
  thread_.join();
  lock.lock();
  stopping_ = false;
  links_.clear(), links_by_lane_.clear();
}

Lane& LinkSimulator::lane(const std::string& name) {
  Link& link = links_[name];
  Lane& lane = link.lanes.named({});
  links_by_lane_[&lane] = &link;
  return lane;
}

void LinkSimulator::push(Step step) {
  link_of(step).lanes.push(std::move(step));
  wake();
}

void LinkSimulator::hasten(const Job& job) {
  for (auto it = flights_.upper_bound({}); it != flights_.end();) {
    if ((it++)->second.step.job.get() != &job) continue;
    auto flight = flights_.extract(std::prev(it));
    for (Wire* wire : flight.mapped().step.current_hop().wires) wire->free_at = {};
    flight.key() = {};
    flights_.insert(std::move(flight));
    wake();
  }
}

void LinkSimulator::run() {
  Lock lock = engine_.lock();
  while (!stopping_) {
    while (!flights_.empty() && flights_.begin()->first <= Clock::now()) {
      Flight flight = std::move(flights_.extract(flights_.begin()).mapped());
      --link_of(flight.step).in_flight;
      engine_.end(std::move(flight.step), flight.failure);
    }
    if (feed(lock)) continue;
    if (flights_.empty())
      changed_.wait(lock);
    else
      changed_.wait_until(lock, flights_.begin()->first);
  }
}

// As on a GPU, a link has its next chunk before the one that it is carrying ends.
bool LinkSimulator::feed(Lock& lock) {
  bool fed = false;
  for (auto& [name, link] : links_) {
    auto step = link.in_flight < 2 && link.lanes.has_work_from(0) ? link.lanes.pop() : std::nullopt;
    fed |= step.has_value();
    if (!step || !engine_.begin(*step)) continue;
    ++link.in_flight;
    auto arrival = reserve(step->current_hop(), step->size);
    lock.unlock();
    Failure failure = work_on(*step);
    lock.lock();
    JobPtr job = step->job;
    flights_.emplace(arrival, Flight{std::move(*step), failure});
    if (job->failure) hasten(*job);
  }
  return fed;
}

}  // namespace peerlane

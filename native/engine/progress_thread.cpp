#include "engine/progress_thread.hpp"

#include <algorithm>

#include "engine/engine.hpp"
#include "runtime/threads.hpp"

namespace peerlane {

using namespace std::chrono_literals;

namespace {

// The tracks that no foreign stream waits for. No stream has such an identity.
constexpr Address kOrdinary = 0, kUrgent = 1;
constexpr int kLowestUrgentPriority = kPriorities / 2 + 1;

}  // namespace

size_t ProgressThread::Flight::size() const {
  size_t size = step.size;
  for (const Step& other : others) size += other.size;
  return size;
}

void ProgressThread::start() {
  if (thread_.joinable()) return;
  thread_ = start_thread("peerlane-progress_thread", [this] { run(); });
  cuda::keep_spares(true);
}

void ProgressThread::stop(Lock& lock) {
  if (!thread_.joinable()) return;
  stopping_ = true;
  wake();
  lock.unlock();
  thread_.join();
  lock.lock();
  stopping_ = false;
  flights_.clear();  // the fences of cancelled jobs
  cuda::keep_spares(false);
}

Lane& ProgressThread::lane(const Hop& hop) {
  if (hop.kernel) links_with_kernels_.insert(hop.link);
  return lanes_[hop.link].named({});
}

void ProgressThread::push(Step step) {
  lanes_[step.current_hop().link].push(std::move(step));
  wake();
}

void ProgressThread::watch_fences(const JobPtr& job) {
  for (const cuda::Fence& fence : job->fences)
    flights_[{{}, fence.queue}].push_back({{job}, fence.gpu, fence.event});
  wake();
}

void ProgressThread::wake() {
  if (bell_.exchange(kRung) == kAsleep) wake_all(bell_);
}

void ProgressThread::run() {
  std::optional<cuda::Gpu::Current> current;  // an event may be queried from any context
  Lock lock = engine_.lock();
  while (!stopping_) {
    bell_ = kAwake;
    feed(lock);
    std::vector<Head> awaited = heads();
    cuda::Gpu* any_gpu = flights_.empty() ? nullptr : flights_.begin()->second.front().gpu;
    lock.unlock();
    try {
      if (any_gpu && !current) current.emplace(*any_gpu);
    } catch (cuda::Error&) {  // the queries report it
    }
    await(awaited);
    lock.lock();
    for (const Head& head : awaited)
      if (head.state != cuda::kNotReady) settle(head);
  }
}

// Links take turns, so that one with long block lists does not leave the others idle.
void ProgressThread::feed(Lock& lock) {
  for (bool launched = true; std::exchange(launched, false);)
    for (auto& [link, lanes] : lanes_) {
      if (!lanes.has_work_from(0)) continue;
      if (!has_room(own_track(link, lanes.has_work_from(kLowestUrgentPriority)))) continue;
      if (std::optional<Step> step = lanes.pop()) {
        launch(lock, std::move(*step));
        launched = true;
      }
    }
}

bool ProgressThread::would_launch(const Job& job) const {
  cuda::Link link = job.parts[0].route->hops[0].link;
  return !lanes_.at(link).has_work_from(0) &&
         has_room(own_track(link, job.priority >= kLowestUrgentPriority));
}

void ProgressThread::launch(Lock& lock, Step step) {
  Track track = own_track(step.current_hop().link, step.job->priority >= kLowestUrgentPriority);
  launch_for(lock, track.second, std::move(step), {});
}

// Kernels compete with the user's for multiprocessors, where the priority of their stream counts.
// The driver may run any copy within one GPU as a kernel.
ProgressThread::Track ProgressThread::own_track(cuda::Link link, bool is_urgent) const {
  bool competes = link.source == link.target || links_with_kernels_.contains(link);
  bool has_priorities = cuda::driver.create_stream_with_priority;
  return {link, is_urgent && competes && has_priorities ? kUrgent : kOrdinary};
}

// A copy engine knows neither priorities nor cancelling, so it gets just enough to stay busy.
bool ProgressThread::has_room(Track own) const {
  constexpr size_t kFewestChunks = 2, kMostChunks = 16, kEnoughBytes = 8 << 20;
  auto track = flights_.find(own);
  if (track == flights_.end() || track->second.size() < kFewestChunks) return true;
  size_t bytes = 0;
  for (const Flight& flight : track->second) bytes += flight.size();
  return track->second.size() < kMostChunks && bytes < kEnoughBytes;
}

void ProgressThread::launch_for(Lock& lock, Address waiter, Step step,
                                std::span<const cuda::Fence> fences,
                                const std::shared_ptr<cuda::TableMemory>& tables) {
  cuda::Method method = step.route().method(step.hop);
  if (tables && method.kernel.tables) method.kernel.tables = tables;
  Track track{method.link, waiter};
  Flight flight{std::move(step), &method.link.worker()};
  if (flights_.contains(track)) flight.stream = flights_[track].back().stream;
  if (!engine_.begin(flight.step)) return;
  if (method.kernel.tables) fill_table(flight);
  lock.unlock();
  try {
    cuda::Gpu::Current current(*flight.gpu);
    if (!flight.stream) flight.stream = flight.gpu->idle_stream(waiter == kUrgent);
    flight.event = flight.step.with_places([&](Place target, Place source) {
      std::vector<cuda::Chunk> chunks{{target, source, flight.step.size}};
      for (const Step& other : flight.others)
        chunks.push_back({{other.part->target, 0}, {other.part->source, 0}, other.size});
      return cuda::launch(method, flight.stream.get(), fences, chunks);
    });
  } catch (cuda::Error& error) {
    flight.failure = {Cause::driver, error.code};
  }
  lock.lock();
  if (flight.failure) {
    if (!flight.step.is_chained()) return end(flight, flight.failure);
    flight.event = fences[0].event;  // the hop before it is still filling the slot that it frees
  }
  for (size_t i = 0; i <= flight.others.size(); ++i)
    engine_.note_launch(flight.step.job, flight.event);
  const Flight& launched = flights_[track].emplace_back(std::move(flight));
  if (waiter > kUrgent) wake();
  if (launched.step.chunk_state && !launched.failure)
    chain(lock, Step(launched.step), {launched.gpu, launched.event});
}

// Launches the hops that follow at once, behind the event, so that a chunk does not wait for the
// host between two. Each hop of a route has a stream for that, where its waits hold up nothing
// else. One that finds no slot, or more urgent work on its link, queues once the chunk has arrived.
void ProgressThread::chain(Lock& lock, const Step& launched, const cuda::Fence& arrival) {
  const Route& route = launched.route();
  const Job& job = *launched.job;
  for (size_t next = launched.hop + 1; next < route.hops.size() && !job.failure; ++next) {
    const Hop& hop = route.hops[next];
    if (hop.position.parent != static_cast<int>(launched.hop) || !hop.on_stream()) continue;
    Address waiter = reinterpret_cast<Address>(&hop) + (job.priority >= kLowestUrgentPriority);
    auto track = flights_.find({hop.link, waiter});
    if ((track == flights_.end() ? 0 : track->second.size()) >= route.window) continue;
    Step step = launched.onward(next);
    if (lanes_[hop.link].has_work_from(job.priority + 1) || !take_slot(step)) continue;
    step.chunk_state->is_chained[next] = true, ++step.chunk_state->hops_under_way;
    launch_for(lock, waiter, std::move(step), {&arrival, 1});
  }
}

// Adds the parts that follow a short chunk, such as a cache's other layers, up to a whole chunk.
void ProgressThread::fill_table(Flight& flight) {
  const Step& first = flight.step;
  if (first.route().hops.size() > 1) return;
  auto share = [](size_t size, const Part& part) { return 1.0 * size / part.chunk_size; };
  double room = 1 - share(first.size, *first.part);
  for (Part* part = first.part; part++ != &first.job->parts.back();) {
    if (part->route != first.part->route || part->phase != first.part->phase) return;
    if (part->next > 0 || (room -= share(part->size, *part)) < 0) return;
    flight.others.push_back(cut_chunk(first.job, *part));
    engine_.begin(flight.others.back());
  }
}

void ProgressThread::end(Flight& flight, Failure failure) {
  engine_.end(std::move(flight.step), failure);
  for (Step& other : flight.others) engine_.end(std::move(other), failure);
}

// While later chunks of its job keep the link busy, nobody waits for the first one's end. Half of
// their time is left for waking up, and for a link that is faster than it has seemed.
Clock::duration ProgressThread::slack_of(const std::deque<Flight>& track) {
  const Step& first = track.front().step;
  size_t behind = 0;
  for (size_t i = 1; i < track.size() && track[i].step.job == first.job; ++i)
    behind += track[i].size();
  if (behind == 0) return {};
  double rate = std::max(first.route().bytes_per_second, first.current_hop().meter->peak_rate());
  return std::chrono::duration_cast<Clock::duration>(std::min(behind / rate / 2, 1.0) * 1s);
}

std::vector<ProgressThread::Head> ProgressThread::heads() {
  auto is_unwanted_fence = [](const Flight& flight) {
    return !flight.step.part && flight.step.job->fences.empty();
  };
  std::vector<Head> found;
  for (auto it = flights_.begin(); it != flights_.end();) {
    auto& [track, flights] = *it;
    while (!flights.empty() && is_unwanted_fence(flights.front())) flights.pop_front();
    if (!flights.empty()) found.push_back({track, flights.front().event, slack_of(flights)});
    it = flights.empty() ? flights_.erase(it) : std::next(it);
  }
  return found;
}

// The driver's own waits cover one event, cannot be woken, and its callbacks stop after an error.
// So this polls: at leisure if every head has slack, and otherwise without a pause at first, and
// then ever more slowly.
void ProgressThread::await(std::vector<Head>& heads) {
  constexpr Clock::duration kBetweenJobs = 200us, kEager = 1ms, kLongestPause = 1ms;
  constexpr Clock::duration kWorthSleeping = 100us;  // the system lengthens a sleep by 50 µs
  Clock::duration slack = heads.empty() ? 0s : std::ranges::min(heads, {}, &Head::slack).slack;
  for (auto start = Clock::now();;) {
    bool ended = false;
    for (Head& head : heads) {
      head.state = cuda::insist(cuda::driver.query_event, head.event.get());
      ended |= head.state != cuda::kNotReady;
    }
    if (ended || bell_ == kRung) return;
    auto waited = Clock::now() - start;
    auto pause = std::min(std::max(waited / 16, slack), kLongestPause);
    if (slack < kWorthSleeping && waited < (heads.empty() ? kBetweenJobs : kEager))
      std::this_thread::yield();
    else if (bell_.exchange(kAsleep) == kRung)
      return;
    else
      sleep_on(bell_, kAsleep, heads.empty() ? 24h : pause);
  }
}

void ProgressThread::settle(const Head& head) {
  auto& flights = flights_[head.track];
  Flight flight = std::move(flights.front());
  flights.pop_front();
  if (flights.empty()) flights_.erase(head.track);
  Failure failure =
      head.state == cuda::kSuccess ? flight.failure : Failure{Cause::driver, head.state};
  if (!flight.step.part) return engine_.pass_fence(flight.step.job, flight.event, failure);
  std::erase(flight.step.job->launches, flight.event);
  end(flight, failure);
}

}  // namespace peerlane

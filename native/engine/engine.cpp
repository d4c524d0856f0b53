#include "engine/engine.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "runtime/threads.hpp"

namespace peerlane {
namespace {

using namespace std::chrono_literals;

bool has_outcome(const Job& job) { return job.failure || job.stage >= Stage::done; }

bool fits_caller(const Job& job) {
  return std::ranges::all_of(
      job.parts, [&](const Part& part) { return job.size <= part.route->caller_limit; });
}

bool needs_lost_peer(const Job& job) {
  auto is_closed = [](const Hop& hop) { return hop.network_queue && hop.network_queue->is_closed; };
  return std::ranges::any_of(job.parts, [&](const Part& part) {
    return std::ranges::any_of(part.route->hops, is_closed);
  });
}

bool has_one_phase(const Job& job) {
  return !job.parts.empty() && job.parts.front().phase == job.parts.back().phase;
}

bool is_unattended(const Job& job) {
  return has_one_phase(job) &&
         std::ranges::all_of(job.parts, [](const Part& part) { return part.route->unattended; });
}

bool is_one_launch(const Job& job) {
  if (job.parts.size() != 1) return false;
  const Part& part = job.parts[0];
  return part.route->unattended && part.size <= part.chunk_size && part.source.contiguous() &&
         part.target.contiguous();
}

// Relays need the host for each chunk, so a part that has not set out takes the direct link.
std::pair<const Route*, size_t> route_and_chunk_for_streams(const Part& part) {
  const Route* direct = part.multipath ? nullptr : part.route->when_committed;
  bool is_dense = part.source.contiguous() && part.target.contiguous();
  return {direct ? direct : part.route, direct && is_dense ? direct->chunk_size : part.chunk_size};
}

// What the rest of a job needs in order to go to streams at once.
struct Commitment {
  size_t entries = 0;                         // in a stream's launch queue
  std::shared_ptr<cuda::TableMemory> tables;  // set aside, so that no launch finds none
};

// Returns nothing if streams cannot take it all and keep its order, if it needs more entries than
// `room`, or if its tables do not fit.
std::optional<Commitment> commitment_for(const Job& job, size_t room) {
  if (!has_one_phase(job) || job.failure || job.needs + job.follows > 0) return {};
  Commitment needed;
  size_t table_bytes = 0;
  for (const Part& part : job.parts) {
    auto [route, chunk_size] = route_and_chunk_for_streams(part);
    if (!route->unattended) return {};
    cuda::Method method = route->method(0);
    needed.entries += job.fences.size();
    for (size_t at = part.next; at < part.size && needed.entries <= room; at += chunk_size) {
      size_t size = std::min(chunk_size, part.size - at);
      cuda::Cost cost = cuda::cost_of(method, {{part.target, at}, {part.source, at}, size});
      needed.entries += 1 + cost.calls, table_bytes += cost.table_bytes;
      if (cost.table_bytes > 0) needed.tables = method.kernel.tables;
    }
  }
  if (needed.entries > room) return {};
  if (needed.tables && !(needed.tables = needed.tables->take(table_bytes))) return {};
  return needed;
}

void spin_until_change(Engine::Lock& lock, const Job& job, uint32_t seen, Clock::duration most) {
  lock.unlock();
  for (auto until = Clock::now() + most; job.changes == seen && Clock::now() < until;)
    std::this_thread::yield();
  lock.lock();
}

TraceSpan& trace_span_of(Job& job, const Meter& link, Clock::time_point now) {
  auto known = std::ranges::find(job.trace_spans, link.track, &TraceSpan::track);
  return known != job.trace_spans.end() ? *known
                                        : job.trace_spans.emplace_back(link.track, now, now);
}

void inherit_failure(Job& job, const Job& blocker) {
  if (has_outcome(job)) return;
  job.failure = blocker.failure;
  job.failure.upstream = true;
}

// What a retired blocker hands on.
void hand_on(const Job& blocker, Job& job, Dependency dependency) {
  if (dependency == Dependency::reads && blocker.poisoned) inherit_failure(job, blocker);
  if (dependency == Dependency::overwrites && blocker.poisoned) {
    job.covers_poisoned = true;
    if (blocker.fills) job.fills = true;
  }
}

}  // namespace

Engine& Engine::instance() {
  static Engine* engine = new Engine;
  return *engine;
}

Engine::Engine() {
  // A child must not inherit the mutex from a worker that it does not have.
  auto unlock = [] { instance().mutex_.unlock(); };
  pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
}

Lane& Engine::lane_for(const Hop& hop, const std::string& name) {
  Lock lock(mutex_);
  if (hop.network_queue) return hop.network_queue->lane(name);
  if (hop.on_stream()) return progress_thread_.lane(hop);
  if (hop.wires.empty()) return lanes_.named(name);
  link_simulator_.start();
  return link_simulator_.lane(name);
}

// --- Workers ---

void Engine::start_workers(size_t count) {
  workers_.reserve(count);
  try {
    while (workers_.size() < count)
      workers_.push_back(start_thread("peerlane-copy", [this] { work(); }));
  } catch (const std::system_error&) {
    if (workers_.empty()) throw;
  }
  Lock lock(mutex_);
  most_copiers_ = workers_.size();
}

void Engine::start_progress_thread() {
  Lock lock(mutex_);
  progress_thread_.start();
}

void Engine::stop_workers() {
  Lock lock(mutex_);
  progress_thread_.stop(lock);
  link_simulator_.stop(lock);
  stopping_ = true;
  lock.unlock();
  work_posted_.notify_all();
  for (std::thread& worker : std::exchange(workers_, {})) worker.join();
  stopping_ = false;
}

void Engine::work() {
  Lock lock(mutex_);
  while (!stopping_) {
    if (auto step = copiers_ < most_copiers_ ? lanes_.pop() : std::nullopt) {
      if (++copiers_ < most_copiers_) work_posted_.notify_one();  // there may be more
      run(lock, std::move(*step));
      --copiers_;
    } else {
      work_posted_.wait(lock);
    }
  }
}

void Engine::run_in_caller(const JobPtr& job) {
  Lock lock(mutex_);
  for (Part& part : job->parts)
    while (!job->failure && part.next < part.size) run(lock, cut_chunk(job, part));
}

// Waking a worker and being woken by it costs as much as copying a megabyte. So a thread that is
// about to sleep on a job takes, for a moment, the place of a worker that has not arrived yet.
void Engine::help(Lock& lock, const JobPtr& job, uint32_t seen) {
  constexpr size_t kShortJob = 32 << 20;
  constexpr auto kMoment = 2ms;
  constexpr auto kLastChunk = 100us;
  if (job->stage != Stage::released) return;
  // A GPU needs no help, but may copy a hundred megabytes while a sleeper wakes up.
  if (is_unattended(*job) && job->size > kTinyCopy)
    return spin_until_change(lock, *job, seen, kMoment);
  if (is_unattended(*job)) {  // it ends within microseconds, unless the GPU has other work
    thread_local Spinner spinner{20us};
    lock.unlock();
    spinner.spin([&] { return job->changes != seen; });
    return lock.lock();
  }
  if (copiers_ == most_copiers_ || job->size > kShortJob) return;
  auto suits_caller = [](const Part& part) { return part.route->caller_limit > 0; };
  if (!std::ranges::all_of(job->parts, suits_caller)) return;
  auto welcome = [&, until = Clock::now() + kMoment] {
    return !job->failure && !lanes_.has_work_from(job->priority + 1) && Clock::now() < until;
  };
  ++copiers_;
  for (size_t i = 0; i < job->released_parts; ++i)
    for (Part& part = job->parts[i]; part.next < part.size && welcome();)
      run(lock, cut_chunk(job, part));
  --copiers_;
  if (lanes_.has_work_from(0)) work_posted_.notify_one();
  spin_until_change(lock, *job, seen, kLastChunk);
}

void Engine::run(Lock& lock, Step step) {
  if (!begin(step)) return;
  lock.unlock();
  Failure failure = work_on(step);
  lock.lock();
  end(std::move(step), failure);
}

// --- The life of a chunk ---

bool Engine::begin(Step& step) {
  Job& job = *step.job;
  auto now = Clock::now();
  if (Failure failure = job.failure) return pass_on(std::move(step), failure, now), false;
  Meter& meter = *step.current_hop().meter;
  meter.begin(now);
  if (trace_.is_on()) trace_span_of(job, meter, now);
  if (!std::exchange(job.started, true)) {
    --job.account->queued, ++job.account->active;
    job.account->meter.begin(now);
  }
  return true;
}

void Engine::note_launch(const JobPtr& job, cuda::Resource event) {
  job->launches.push_back(std::move(event));
  if (job->committed) announce(job);
}

void Engine::end(Step step, Failure failure) {
  auto now = Clock::now();
  Meter& meter = *step.current_hop().meter;
  meter.add(now, failure ? 0 : step.size);
  meter.end(now);
  if (trace_.is_on()) {
    TraceSpan& trace_span = trace_span_of(*step.job, meter, now);
    trace_span.end = now, trace_span.bytes += failure ? 0 : step.size;
  }
  pass_on(std::move(step), failure, now);
}

// Queues the hops that follow this one, or ends the chunk.
void Engine::pass_on(Step step, Failure failure, Clock::time_point now) {
  Job& job = *step.job;
  const auto& hops = step.route().hops;
  const Hop& hop = hops[step.hop];
  if (step.from_slot) free_slot(*hops[hop.position.parent].staging, step.from_slot);
  // Only a chain has slots, so the next hop is the one that reads this slot, and frees it.
  if (failure && step.to_slot && !step.onward(step.hop + 1).is_chained())
    free_slot(*hop.staging, step.to_slot);
  size_t onward = failure ? 0 : queue_hops_after(step.hop, step);
  if (ChunkState* chunk_state = step.chunk_state.get()) {
    if (failure && !chunk_state->failure) {  // what follows a failed hop may fail for its sake
      chunk_state->failure = failure;
      if (!job.failure) step.route().failed_hop = step.hop;
    }
    if ((chunk_state->hops_under_way += onward - 1) > 0) return;
    failure = chunk_state->failure;
  } else if (onward > 0) {
    return;
  }
  if (!failure) land(step, now);
  if (step.chunk_state && end_chunk_state(step, failure)) failure = {};
  if (failure && !job.failure) job.failure = failure;
  --job.chunks_in_flight;
  if (step.chunk_state) deal(step.job, *step.part);
  advance(step.job, now);
}

size_t Engine::queue_hops_after(int parent, const Step& step) {
  const auto& hops = step.route().hops;
  size_t count = 0;
  for (size_t hop = parent + 1; hop < hops.size(); ++hop) {
    if (hops[hop].position.parent != parent) continue;
    if (Step next = step.onward(hop); !next.is_chained()) queue(std::move(next)), ++count;
  }
  return count;
}

void Engine::deal(const JobPtr& job, Part& part) {
  Multipath& multipath = *part.multipath;
  while (!job->failure) {
    size_t uncut = (part.size - part.next + part.chunk_size - 1) / part.chunk_size;
    Path* path = uncut + multipath.returned.size()
                     ? multipath.choose(uncut + multipath.returned.size())
                     : nullptr;
    if (!path) return;
    Step step{job, &part};
    if (multipath.returned.empty()) {
      step = cut_chunk(job, part);
    } else {
      step.offset = multipath.returned.back().begin, step.size = multipath.returned.back().size();
      multipath.returned.pop_back();
      ++job->chunks_in_flight;
    }
    if (size_t most = path->route->chunk_size; step.size > most) {  // the last way has small slots
      multipath.returned.push_back({step.offset + most, step.offset + step.size});
      step.size = most;
      if (part.route->incremental)
        part.in_flight.insert(std::ranges::upper_bound(part.in_flight, step.offset),
                              step.offset + most);
    }
    ++path->in_flight;
    step.chunk_state = std::make_shared<ChunkState>(ChunkState{path});
    step.chunk_state->is_chained.resize(path->route->hops.size());
    step.chunk_state->hops_under_way = queue_hops_after(-1, step);
  }
}

// True if the chunk has arrived, or can take another way.
bool Engine::end_chunk_state(const Step& step, Failure failure) {
  Path& path = *step.chunk_state->path;
  --path.in_flight, path.arrived += !failure;
  if (!failure || step.job->failure) return !failure;
  step.job->failed_paths += !path.failed;
  step.part->multipath->returned.push_back({step.offset, step.offset + step.size});
  return step.part->multipath->give_up(path);
}

void Engine::queue(Step step) {
  const Hop& hop = step.current_hop();
  if (hop.network_queue) return hop.network_queue->push(std::move(step));
  if (hop.on_stream()) return progress_thread_.push(std::move(step));
  if (!hop.wires.empty()) return link_simulator_.push(std::move(step));
  lanes_.push(std::move(step));
  work_posted_.notify_one();
}

void Engine::free_slot(Staging& staging, Address slot) {
  staging.free_slots.push_back(slot);
  if (staging.free_slots.size() > 1) return;
  progress_thread_.wake(), link_simulator_.wake(), work_posted_.notify_one();
  if (staging.filler) staging.filler->wake();
}

void Engine::land(const Step& step, Clock::time_point now) {
  Part& part = *step.part;
  size_t landed = step.size * part.route->targets;
  step.job->moved += landed;
  if (part.delivers) step.job->account->meter.add(now, landed);
  // The last chunk is announced by the end of its job.
  if (!part.route->incremental || step.job->moved == step.job->size) return;
  std::erase(part.in_flight, step.offset);
  size_t prefix = part.in_flight.empty() ? part.next : part.in_flight.front();
  // Pairs with the acquire in Job::has_landed.
  std::atomic_ref(part.prefix).store(prefix, std::memory_order_release);
  announce(step.job);
}

// --- The life of a job ---

bool Engine::submit(const JobPtr& job, const std::vector<Edge>& blockers) {
  Lock lock(mutex_);
  ++job->account->queued;
  if (needs_lost_peer(*job)) job->failure = {Cause::lost};
  for (const Edge& blocker : blockers) depend_on(job, blocker);
  bool is_ready = !job->failure && job->blockers.empty() && job->fences.empty();
  bool launches = is_ready && is_one_launch(*job) && progress_thread_.would_launch(*job);
  job->in_caller = launches || (is_ready && fits_caller(*job));
  if (!job->fences.empty()) progress_thread_.watch_fences(job);
  if (!job->failure && !job->blockers.empty()) promote(job);
  advance(job, {});
  if (launches) {  // handing it to the progress thread would take longer
    progress_thread_.launch(lock, cut_chunk(job, job->parts[0]));
    progress_thread_.wake();
    job->in_caller = false;
  }
  return job->in_caller;
}

void Engine::count_copy(Account& account, const Route& route, uint64_t serial, size_t size,
                        Clock::time_point start) {
  Lock lock(mutex_);
  auto now = Clock::now();
  for (Meter* meter : {&account.meter, route.hops[0].meter}) {
    meter->begin(start);
    meter->add(now, size);
    meter->end(now);
  }
  ++account.succeeded, ++route.connection->transfers;
  route.connection->bytes += size;
  trace_.add({route.hops[0].meter->track, start, now, size, serial, kPriorities / 2});
}

void Engine::open_gate(const JobPtr& gate) {
  Lock lock(mutex_);
  if (has_outcome(*gate)) return;
  gate->needs = 0;
  advance(gate, {});
}

bool Engine::abort(const JobPtr& job, Failure failure) {
  Lock lock(mutex_);
  if (has_outcome(*job) || job->committed) return false;
  job->failure = failure;
  link_simulator_.hasten(*job);
  advance(job, Clock::now());
  return true;
}

// A stream can safely wait only for work that is on streams already. Holding it with a flag or a
// callback can deadlock, since the driver may queue the very copies that it waits for behind it.
bool Engine::order_before(const JobPtr& job, const cuda::Stream& stream) {
  Lock lock(mutex_);
  job->stream_waits = true;
  if (job->stage < Stage::done && !job->committed) try_to_commit(lock, job, stream.identity());
  auto is_cut = [](const Part& part) { return part.next == part.size; };
  // Another thread may be launching a chunk.
  if (!job->committed || job->failure || !std::ranges::all_of(job->parts, is_cut) ||
      job->launches.size() < job->chunks_in_flight)
    return false;
  std::vector<cuda::Resource> events = job->launches;
  lock.unlock();
  events.erase(std::unique(events.begin(), events.end()), events.end());  // of one launch
  for (const cuda::Resource& event : events) stream.wait_for(event);
  return true;
}

void Engine::try_to_commit(Lock& lock, const JobPtr& job, Address waiter) {
  // A call that finds a stream's launch queue full blocks, and Ctrl-C cannot interrupt that.
  constexpr size_t kLaunchQueueDepth = 1000;
  auto queued = queued_entries_.find(waiter);
  size_t room = kLaunchQueueDepth - (queued == queued_entries_.end() ? 0 : queued->second);
  std::optional<Commitment> needed = commitment_for(*job, room);
  if (!needed) return;
  if (needed->entries > 0) queued_entries_[waiter] += needed->entries;
  job->committed = true, job->waiter = waiter, job->queued_entries = needed->entries;
  for (Part& part : job->parts)
    std::tie(part.route, part.chunk_size) = route_and_chunk_for_streams(part);
  auto fences = std::exchange(job->fences, {});
  advance(job, Clock::now());
  for (Part& part : job->parts)
    // A part's later chunks follow its first on one stream, or start after that has ended.
    for (std::span ahead = fences; !job->failure && part.next < part.size; ahead = {})
      progress_thread_.launch_for(lock, waiter, cut_chunk(job, part), ahead, needed->tables);
}

void Engine::pass_fence(const JobPtr& job, const cuda::Resource& event, Failure failure) {
  if (!std::erase_if(job->fences, [&](auto& fence) { return fence.event == event; })) return;
  if (!job->failure) job->failure = failure;
  advance(job, Clock::now());
}

void Engine::depend_on(const JobPtr& job, const Edge& edge) {
  Job& blocker = *edge.job;
  if (edge.dependency == Dependency::after && blocker.stage >= Stage::done) {
    if (blocker.failure) inherit_failure(*job, blocker);
    return;
  }
  hand_on(blocker, *job, edge.dependency);
  if (blocker.stage == Stage::retired) return;
  blocker.dependents.push_back({job, edge.dependency});
  job->blockers.push_back(edge);
  ++(is_need(edge.dependency) ? job->needs : job->follows);
}

// An urgent job lends its priority to all that it waits for.
void Engine::promote(const JobPtr& urgent) {
  for (std::vector<Job*> jobs{urgent.get()}; !jobs.empty();) {
    Job* job = jobs.back();
    jobs.pop_back();
    for (auto& [blocker, dependency] : job->blockers) {
      if (blocker->priority >= urgent->priority) continue;
      blocker->priority = urgent->priority;
      jobs.push_back(blocker.get());
      if (blocker->stage != Stage::released) continue;
      for (size_t i = 0; i < blocker->released_parts; ++i) enqueue(blocker, blocker->parts[i]);
    }
  }
}

// Takes the job, and every job that this affects, as far as it can go.
// `now` matters only for a job that has started.
void Engine::advance(const JobPtr& first, Clock::time_point now) {
  for (to_advance_.push_back(first); !to_advance_.empty();) {
    JobPtr job = std::move(to_advance_.back());
    to_advance_.pop_back();
    if (!has_outcome(*job) && job->needs + job->follows == 0) {
      if (job->stream_waits && job->stage == Stage::waiting) announce(job);
      if (job->fences.empty() && job->moved == job->released_bytes) release_phase(job);
    }
    bool complete = job->stage == Stage::released && job->moved == job->size;
    if (job->stage < Stage::done && (complete || (job->failure && job->chunks_in_flight == 0)))
      finish(job, now);
    if (job->stage == Stage::done && job->follows == 0) retire(job);
  }
}

void Engine::release_phase(const JobPtr& job) {
  job->stage = Stage::released;
  auto& parts = job->parts;
  size_t& i = job->released_parts;
  for (size_t first = i; i < parts.size() && parts[i].phase == parts[first].phase; ++i) {
    job->released_bytes += parts[i].size;
    enqueue(job, parts[i]);
  }
}

void Engine::enqueue(const JobPtr& job, Part& part) {
  if (job->in_caller || job->committed || part.next == part.size || part.route->targets == 0)
    return;
  if (part.route->paths.empty()) return queue({job, &part});
  if (!part.multipath) part.multipath = std::make_shared<Multipath>(part.route->paths);
  deal(job, part);
}

void Engine::finish(const JobPtr& job, Clock::time_point now) {
  const Failure& failure = job->failure;
  bool cancelled = failure.cause == Cause::cancelled && !failure.upstream;
  // A job that is cancelled in time leaves its target as it was.
  job->poisoned = failure && (!cancelled || job->started || job->fills);
  if (Account* account = job->account) {
    --(job->started ? account->active : account->queued);
    ++(cancelled ? account->cancelled : failure ? account->failed : account->succeeded);
    if (job->started) account->meter.end(now);
  }
  for (TraceSpan& trace_span : job->trace_spans) {
    trace_span.job = job->serial, trace_span.priority = job->priority,
    trace_span.failed = bool(failure);
    if (trace_span.track != 0) trace_.add(trace_span);
  }
  job->stage = Stage::done;
  if (job->queued_entries > 0 && (queued_entries_[job->waiter] -= job->queued_entries) == 0)
    queued_entries_.erase(job->waiter);
  if (!std::exchange(job->fences, {}).empty()) progress_thread_.wake();
  if (failure) {
    for (auto& [dependent, dependency] : job->dependents)
      if (is_need(dependency)) {
        inherit_failure(*dependent, *job);
        to_advance_.push_back(dependent);
      }
  } else {
    for (const Part& part : job->parts) {
      if (!part.delivers) continue;
      Connection& connection = *part.route->connection;
      connection.bytes += part.size;
      connection.transfers += std::exchange(connection.last_job, job->serial) != job->serial;
    }
  }
  if (job->follows > 0) announce(job);
}

void Engine::retire(const JobPtr& job) {
  if (job->failure && job->covers_poisoned) job->poisoned = true;
  job->stage = Stage::retired;
  job->blockers = {};
  // Last first, since `to_advance_` is a stack and equals should start in order.
  auto dependents = std::exchange(job->dependents, {});
  for (auto edge = dependents.rbegin(); edge != dependents.rend(); ++edge) {
    hand_on(*job, *edge->job, edge->dependency);
    --(is_need(edge->dependency) ? edge->job->needs : edge->job->follows);
    to_advance_.push_back(std::move(edge->job));
  }
  retired_.push_back(job);
  if (job->waiters == 0 && !job->in_caller) post_completions();
  announce(job);
}

// --- Telling Python ---

void Engine::announce(const JobPtr& job) {
  ++job->changes;
  if (job->waiters > 0) wake_all(job->changes);
  if (std::exchange(job->watched, false)) {
    completions_.push_back(job);
    post_completions();
  }
}

void Engine::post_completions() {
  if (!std::exchange(has_completions_, true)) completions_posted_.notify_all();
}

void Engine::wait(const JobPtr& job, uint32_t seen, double seconds, bool may_help) {
  Lock lock(mutex_);
  ++job->waiters;
  if (may_help) help(lock, job, seen);
  if (job->changes == seen) {
    lock.unlock();
    sleep_on(job->changes, seen, std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9)));
    lock.lock();
  }
  --job->waiters;
}

bool Engine::watch(Job& job, uint32_t seen) {
  Lock lock(mutex_);
  if (job.changes != seen) return false;
  return job.watched = true;
}

std::pair<std::vector<JobPtr>, bool> Engine::wait_for_completions(uint64_t turn) {
  Lock lock(mutex_);
  completions_posted_.wait(lock, [&] { return has_completions_ || listener_ != turn; });
  has_completions_ = false;
  return {std::exchange(completions_, {}), listener_ == turn};
}

uint64_t Engine::next_listener() {
  Lock lock(mutex_);
  completions_posted_.notify_all();
  return ++listener_;
}

std::vector<JobPtr> Engine::take_retired() {
  Lock lock(mutex_);
  return std::exchange(retired_, {});
}

void Engine::restart_after_fork(const std::vector<JobPtr>& pending) {
  // These describe the parent's threads, so their destructors must not run.
  new (&workers_) decltype(workers_);
  new (&progress_thread_) ProgressThread(*this);
  new (&link_simulator_) LinkSimulator(*this);
  new (&work_posted_) std::condition_variable;
  new (&completions_posted_) std::condition_variable;
  Lock lock(mutex_);
  lanes_.clear();
  copiers_ = most_copiers_ = 0;
  for (const JobPtr& job : pending) {
    job->chunks_in_flight = job->waiters = 0;
    if (!has_outcome(*job)) job->failure = {Cause::forked};
  }
  for (const JobPtr& job : pending) advance(job, Clock::now());
  completions_.clear();
}

}  // namespace peerlane

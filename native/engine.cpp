#include "engine.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <utility>

namespace peerlane {
namespace {

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

// Threads started within its scope take no signals, so Ctrl-C wakes a thread that can act on it.
struct SignalsBlocked {
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  sigset_t before;
};

bool has_outcome(const Job& job) { return job.failure || job.stage >= Stage::done; }

bool fits_caller(const Job& job) {
  return std::ranges::all_of(
      job.parts, [&](const Part& part) { return job.size <= part.route->caller_limit; });
}

void inherit_failure(Job& job, const Job& blocker) {
  if (has_outcome(job)) return;
  job.failure = blocker.failure;
  job.failure.upstream = true;
}

// What a retired blocker hands on.
void hand_on(const Job& blocker, Job& job, Tie tie) {
  if (tie == Tie::reads && blocker.spoiled) inherit_failure(job, blocker);
  if (tie == Tie::overwrites && blocker.spoiled) {
    job.covers_spoiled = true;
    if (blocker.fills) job.fills = true;
  }
}

Failure copy_step(const Step& step) {
  const Part& part = *step.part;
  Layout from_slot(step.from_slot, step.size), to_slot(step.to_slot, step.size);
  Place source = step.from_slot ? Place{from_slot, 0} : Place{part.source, step.offset};
  Place target = step.to_slot ? Place{to_slot, 0} : Place{part.target, step.offset};
  bool bypass_cache = !step.to_slot && step.job->size >= part.route->bypass_cache_from;
  Failure failure = copy(target, source, step.size, bypass_cache);
  if (!failure && part.route->verify) failure = compare(target, source, step.size);
  failure.offset += step.offset;
  return failure;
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

Lane& Engine::lane(const std::string& link) {
  Lock lock(mutex_);
  return lanes_.named(link);
}

// --- Workers ---

void Engine::start_workers(size_t count) {
  SignalsBlocked blocked;
  try {
    while (workers_.size() < count) workers_.emplace_back(&Engine::work, this);
  } catch (const std::system_error&) {
    if (workers_.empty()) throw;
  }
  Lock lock(mutex_);
  most_copiers_ = workers_.size();
}

void Engine::stop_workers() {
  Lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  work_posted_.notify_all();
  for (std::thread& worker : std::exchange(workers_, {})) worker.join();
  stopping_ = false;
}

void Engine::work() {
  pthread_setname_np(pthread_self(), "peerlane-copy");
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
void Engine::help(Lock& lock, const JobPtr& job) {
  constexpr size_t kShortJob = 32 << 20;
  constexpr auto kMoment = std::chrono::milliseconds(2);
  constexpr auto kLastChunk = std::chrono::microseconds(100);
  if (copiers_ == most_copiers_ || job->stage != Stage::released || job->size > kShortJob) return;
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
  lock.unlock();
  for (auto until = Clock::now() + kLastChunk; job->stage < Stage::done && Clock::now() < until;)
    std::this_thread::yield();
  lock.lock();
}

void Engine::run(Lock& lock, Step step) {
  Job& job = *step.job;
  const auto& hops = step.part->route->hops;
  Meter& link = *hops[step.hop].meter;
  auto now = Clock::now();
  link.begin(now);
  if (!std::exchange(job.started, true)) {
    --job.account->queued, ++job.account->active;
    job.account->meter.begin(now);
  }

  lock.unlock();
  Failure failure = copy_step(step);
  lock.lock();

  now = Clock::now();
  link.add(now, failure ? 0 : step.size);
  link.end(now);
  if (step.from_slot) hops[step.hop - 1].staging->free_slots.push_back(step.from_slot);
  if (failure && !job.failure) job.failure = failure;
  if (step.to_slot && !job.failure) {
    step.from_slot = std::exchange(step.to_slot, 0);
    ++step.hop;
    return lanes_.push(std::move(step));
  }
  if (step.to_slot)
    hops[step.hop].staging->free_slots.push_back(step.to_slot);
  else if (!failure)
    land(step, now);
  --job.chunks_in_flight;
  advance(step.job, now);
}

void Engine::land(const Step& step, Clock::time_point now) {
  Part& part = *step.part;
  step.job->moved += step.size;
  if (part.delivers) step.job->account->meter.add(now, step.size);
  // The last chunk is announced by the end of its job.
  if (!part.route->streams || step.job->moved == step.job->size) return;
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
  for (const Edge& blocker : blockers) tie(job, blocker);
  job->in_caller = !job->failure && job->blockers.empty() && fits_caller(*job);
  if (!job->failure && !job->blockers.empty()) promote(job);
  advance(job, {});
  return job->in_caller;
}

void Engine::count_copy(Account& account, const Route& route, size_t size,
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
}

void Engine::open_gate(const JobPtr& gate) {
  Lock lock(mutex_);
  if (has_outcome(*gate)) return;
  gate->needs = 0;
  advance(gate, {});
}

bool Engine::abort(const JobPtr& job, Failure failure) {
  Lock lock(mutex_);
  if (has_outcome(*job)) return false;
  job->failure = failure;
  advance(job, Clock::now());
  return true;
}

void Engine::tie(const JobPtr& job, const Edge& edge) {
  Job& blocker = *edge.job;
  if (edge.tie == Tie::after && blocker.stage >= Stage::done) {
    if (blocker.failure) inherit_failure(*job, blocker);
    return;
  }
  hand_on(blocker, *job, edge.tie);
  if (blocker.stage == Stage::retired) return;
  blocker.dependents.push_back({job, edge.tie});
  job->blockers.push_back(edge);
  ++(is_need(edge.tie) ? job->needs : job->follows);
}

// An urgent job lends its priority to all that it waits for.
void Engine::promote(const JobPtr& urgent) {
  for (std::vector<Job*> jobs{urgent.get()}; !jobs.empty();) {
    Job* job = jobs.back();
    jobs.pop_back();
    for (auto& [blocker, tie] : job->blockers) {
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
    if (!has_outcome(*job) && job->needs + job->follows == 0 && job->moved == job->released_bytes) {
      job->stage = Stage::released;
      release_phase(job);
    }
    bool complete = job->stage == Stage::released && job->moved == job->size;
    if (job->stage < Stage::done && (complete || (job->failure && job->chunks_in_flight == 0)))
      finish(job, now);
    if (job->stage == Stage::done && job->follows == 0) retire(job);
  }
}

void Engine::release_phase(const JobPtr& job) {
  auto& parts = job->parts;
  size_t& i = job->released_parts;
  for (size_t first = i; i < parts.size() && parts[i].phase == parts[first].phase; ++i) {
    job->released_bytes += parts[i].size;
    enqueue(job, parts[i]);
  }
}

void Engine::enqueue(const JobPtr& job, Part& part) {
  if (job->in_caller || part.next == part.size) return;
  lanes_.push({job, &part});
  work_posted_.notify_one();
}

void Engine::finish(const JobPtr& job, Clock::time_point now) {
  const Failure& failure = job->failure;
  bool cancelled = failure.cause == Cause::cancelled && !failure.upstream;
  // A job that is cancelled in time leaves its target as it was.
  job->spoiled = failure && (!cancelled || job->started || job->fills);
  if (Account* account = job->account) {
    --(job->started ? account->active : account->queued);
    ++(cancelled ? account->cancelled : failure ? account->failed : account->succeeded);
    if (job->started) account->meter.end(now);
  }
  job->stage = Stage::done;
  if (failure) {
    for (auto& [dependent, tie] : job->dependents)
      if (is_need(tie)) {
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
  if (job->failure && job->covers_spoiled) job->spoiled = true;
  job->stage = Stage::retired;
  job->blockers = {};
  // Last first, since `to_advance_` is a stack and equals should start in order.
  auto dependents = std::exchange(job->dependents, {});
  for (auto edge = dependents.rbegin(); edge != dependents.rend(); ++edge) {
    hand_on(*job, *edge->job, edge->tie);
    --(is_need(edge->tie) ? edge->job->needs : edge->job->follows);
    to_advance_.push_back(std::move(edge->job));
  }
  retired_.push_back(job);
  if (job->waiters == 0 && !job->in_caller) post_news();
  announce(job);
}

// --- Telling Python ---

void Engine::announce(const JobPtr& job) {
  ++job->changes;
  if (job->waiters > 0) futex(job->changes, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr);
  if (std::exchange(job->watched, false)) {
    news_.push_back(job);
    post_news();
  }
}

void Engine::post_news() {
  if (!std::exchange(has_news_, true)) news_posted_.notify_all();
}

void Engine::wait(const JobPtr& job, uint32_t seen, double seconds, bool may_help) {
  auto nanoseconds = static_cast<int64_t>(seconds * 1e9);
  timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  Lock lock(mutex_);
  ++job->waiters;
  if (may_help) help(lock, job);
  if (job->changes == seen) {
    lock.unlock();
    futex(job->changes, FUTEX_WAIT_PRIVATE, seen, &timeout);
    lock.lock();
  }
  --job->waiters;
}

bool Engine::watch(Job& job, uint32_t seen) {
  Lock lock(mutex_);
  if (job.changes != seen) return false;
  return job.watched = true;
}

std::pair<std::vector<JobPtr>, bool> Engine::wait_for_news(uint64_t turn) {
  Lock lock(mutex_);
  news_posted_.wait(lock, [&] { return has_news_ || listener_ != turn; });
  has_news_ = false;
  return {std::exchange(news_, {}), listener_ == turn};
}

uint64_t Engine::next_listener() {
  Lock lock(mutex_);
  news_posted_.notify_all();
  return ++listener_;
}

std::vector<JobPtr> Engine::take_retired() {
  Lock lock(mutex_);
  return std::exchange(retired_, {});
}

void Engine::restart_after_fork(const std::vector<JobPtr>& pending) {
  // These describe the parent's threads, so their destructors must not run.
  new (&workers_) decltype(workers_);
  new (&work_posted_) std::condition_variable;
  new (&news_posted_) std::condition_variable;
  Lock lock(mutex_);
  lanes_.clear();
  copiers_ = most_copiers_ = 0;
  for (const JobPtr& job : pending) {
    job->chunks_in_flight = job->waiters = 0;
    if (!has_outcome(*job)) job->failure = {Cause::forked};
  }
  for (const JobPtr& job : pending) advance(job, Clock::now());
  news_.clear();
}

}  // namespace peerlane

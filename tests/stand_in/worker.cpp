// Runs queued work late, and in any order that streams and events allow.
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>

#include "driver.hpp"

namespace stand_in {
namespace {

using std::chrono::microseconds;

// A call that finds so much work on its stream blocks.
constexpr size_t kLaunchQueueDepth = 1024;

bool halted() {
  return driver->paused || driver->interruptions > 0 || driver->phase == Driver::Phase::exiting;
}

template <class Action>
void without_mutex(Action action) {
  driver->mutex.unlock();
  action();
  driver->mutex.lock();
}

void finish_first(StreamPtr stream) {
  Work& work = *stream->queue.front();
  for (Region* region : work.regions) --region->users;
  work = {.done = true, .done_at = std::chrono::steady_clock::now()};
  stream->queue.pop_front();
  if (stream->queue.empty()) std::erase(driver->busy_streams, stream);
  driver->work_done.notify_all();
}

// On a thread of its own, because it may block, and that must stall only its stream.
void call_host_function(StreamPtr stream, WorkPtr work, std::function<void()> function) {
  in_host_function = true;
  function();
  std::lock_guard lock(driver->mutex);
  if (!work->done) finish_first(stream);  // unless its context failed meanwhile
  driver->work_arrived.notify_one();
}

void run_first(StreamPtr stream) {
  WorkPtr work = stream->queue.front();
  work->started = true;
  if (work->calls_host) return std::thread(call_host_function, stream, work, work->action).detach();
  Result fault = SUCCESS;
  if (work->action) {
    for (Region* region : work->regions) check_still_mapped(*region);
    driver->worker_acting = true;
    without_mutex([&] {
      try {
        work->action();
      } catch (Result error) {
        fault = error;
      }
    });
    driver->worker_acting = false;
  }
  finish_first(stream);
  if (fault == SUCCESS) return;
  stream->context->sticky_error = fault;
  drop_work_of(*stream->context);
}

struct Choice {
  StreamPtr stream;
  bool must_poll = false;
};

Choice choose_stream() {
  Choice choice;
  if (halted()) return choice;
  for (size_t runnable = 0; const StreamPtr& stream : driver->busy_streams) {
    Work& work = *stream->queue.front();
    if (work.started || work.hangs || !all_done(work.after)) continue;
    if (work.condition && !work.condition())
      choice.must_poll = true;
    else if (driver->random() % ++runnable == 0)
      choice.stream = stream;
  }
  return choice;
}

// Gives the program time to read too early, and later work time to overtake.
void dawdle() {
  bool for_long = driver->random() % 64 == 0;
  microseconds delay(driver->random() % (for_long ? 1000 : 50));
  without_mutex([&] { std::this_thread::sleep_for(delay); });
}

[[noreturn]] void work_forever() {
  prctl(PR_SET_NAME, "stand-in GPU");
  prctl(PR_SET_TIMERSLACK, 1);  // or no sleep would be shorter than 50 microseconds
  driver->mutex.lock();
  for (bool was_idle = true;;) {
    if (was_idle || driver->random() % 8 == 0) dawdle();
    auto [stream, must_poll] = choose_stream();
    was_idle = !stream;
    if (stream)
      run_first(stream);
    else if (must_poll)
      driver->work_arrived.wait_for(driver->mutex, microseconds(200));
    else
      driver->work_arrived.wait(driver->mutex);
  }
}

void start_worker() {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  try {
    std::thread(work_forever).detach();
    driver->worker_started = true;
  } catch (const std::system_error&) {
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  require(driver->worker_started, OUT_OF_MEMORY);
}

// The legacy stream and the blocking streams of its context wait for each other.
bool implicitly_ordered(const Stream& one, const Stream& other) {
  using enum Stream::Kind;
  return one.context == other.context && ((one.kind == legacy && other.kind == blocking) ||
                                          (one.kind == blocking && other.kind == legacy));
}

template <class Accept>
std::vector<WorkPtr> last_work_where(Accept accept) {
  std::vector<WorkPtr> last;
  for (const StreamPtr& stream : driver->busy_streams)
    if (accept(*stream)) last.push_back(stream->queue.back());
  return last;
}

}  // namespace

WorkPtr enqueue(const StreamPtr& stream, Work work) {
  if (stream->capture) {
    require(stream->capture->is_valid, STREAM_CAPTURE_INVALIDATED);
    return std::make_shared<Work>(Work{.done = true});
  }
  check_implicit_order(*stream);
  if (!driver->worker_started) start_worker();
  std::sort(work.regions.begin(), work.regions.end());
  work.regions.erase(std::unique(work.regions.begin(), work.regions.end()), work.regions.end());
  for (Region* region : work.regions) ++region->users;
  while (stream->queue.size() >= kLaunchQueueDepth)
    wait_for({stream->queue.front()}, *stream->context);
  auto comes_first = [&](const Stream& other) { return implicitly_ordered(*stream, other); };
  for (const WorkPtr& earlier : last_work_where(comes_first)) work.after.push_back(earlier);
  if (stream->queue.empty()) driver->busy_streams.push_back(stream);
  driver->work_arrived.notify_one();
  return stream->queue.emplace_back(std::make_shared<Work>(std::move(work)));
}

std::vector<WorkPtr> last_work_of(const Context& context) {
  return last_work_where([&](const Stream& stream) { return stream.context == &context; });
}

std::vector<WorkPtr> last_work_of(const Stream& stream) {
  return last_work_where([&](const Stream& other) {
    return &other == &stream ||
           (stream.kind == Stream::Kind::legacy && implicitly_ordered(stream, other));
  });
}

bool all_done(const std::vector<WorkPtr>& works) {
  return std::ranges::all_of(works, [](const WorkPtr& work) { return !work || work->done; });
}

void wait_for(const std::vector<WorkPtr>& works, Context& context) {
  while (!all_done(works)) {
    require(driver->phase != Driver::Phase::exiting, DEINITIALIZED);
    driver->work_done.wait(driver->mutex);
  }
  usable(&context);
}

// Only for a halted worker, which starts nothing new.
void wait_for_worker_to_rest() {
  while (driver->worker_acting) driver->work_done.wait(driver->mutex);
}

// Afterwards, no queued work touches device memory until the caller lets go of the mutex.
void interrupt_worker() {
  ++driver->interruptions;
  wait_for_worker_to_rest();
  --driver->interruptions;
  driver->work_arrived.notify_one();
}

void drop_work_of(const Context& context) {
  for (const StreamPtr& stream : std::vector(driver->busy_streams))
    while (stream->context == &context && !stream->queue.empty()) finish_first(stream);
}

}  // namespace stand_in

// Streams, events, and the ways to wait for them.
#include <algorithm>
#include <atomic>
#include <utility>

#include "gate.hpp"

namespace stand_in {
namespace {

// --- Streams ---

void cuStreamCreateWithPriority(Stream** handle, unsigned flags, int priority) {
  constexpr unsigned kNonBlocking = 1;
  constexpr int kMostUrgent = -5;
  Context& context = current_context();
  require(handle && flags <= kNonBlocking);
  auto kind = flags == kNonBlocking ? Stream::Kind::non_blocking : Stream::Kind::blocking;
  *handle = driver->streams.add(
      {&context, kind, std::clamp(priority, kMostUrgent, 0), is_green_current()});
}

void cuStreamCreate(Stream** handle, unsigned flags) {
  cuStreamCreateWithPriority(handle, flags, 0);
}

void cuStreamDestroy(Stream* handle) {
  require(reinterpret_cast<Address>(handle) > 2, INVALID_HANDLE);
  driver->streams.destroy(stream_for(handle).get());
}

StreamPtr uncaptured_stream_for(Stream* handle) {
  StreamPtr stream = stream_for(handle);
  forbid(stream->capture.get());
  check_implicit_order(*stream);
  check_unsafe_call();
  return stream;
}

Result cuStreamQuery(Stream* handle) {
  return all_done(last_work_of(*uncaptured_stream_for(handle))) ? SUCCESS : NOT_READY;
}

void cuStreamSynchronize(Stream* handle) {
  StreamPtr stream = uncaptured_stream_for(handle);
  wait_for(last_work_of(*stream), *stream->context);
}

void cuStreamGetCtx_v2(Stream* handle, Context** context, void** green_context) {
  StreamPtr stream = stream_for(handle);
  required(context) = stream->context;
  if (green_context) *green_context = stream->is_green ? &stream->context->green : nullptr;
}

void cuStreamGetCtx(Stream* handle, Context** context) {
  StreamPtr stream = stream_for(handle);
  required(context) = stream->is_green ? stream->context->green_handle() : stream->context;
}

void cuStreamWaitValue32(Stream* handle, Address address, uint32_t value, unsigned comparison) {
  enum { kAtLeast, kEqual, kAnd, kNor };
  StreamPtr stream = stream_for(handle);
  Region& region = required(region_at(address));
  require(address % 4 == 0 && address + 4 <= region.end && comparison <= kNor);
  require(!region.on_device(), NOT_SUPPORTED);
  auto satisfied = [=] {
    uint32_t word = std::atomic_ref(*reinterpret_cast<uint32_t*>(address)).load();
    if (comparison == kAtLeast) return static_cast<int32_t>(word - value) >= 0;
    if (comparison == kEqual) return word == value;
    return (comparison == kAnd ? word & value : ~(word | value)) != 0;
  };
  enqueue(stream, {.condition = satisfied, .regions = {&region}});
}

void cuLaunchHostFunc(Stream* handle, void (*function)(void*), void* argument) {
  require(function);
  enqueue(stream_for(handle), {.action = [=] { function(argument); }, .calls_host = true});
}

// Stands for a kernel that runs for a time.
void cuStandInSleep(Stream* handle, int64_t nanoseconds) {
  using Clock = std::chrono::steady_clock;
  auto is_over = [=, end = std::optional<Clock::time_point>()]() mutable {
    if (!end) end = Clock::now() + std::chrono::nanoseconds(nanoseconds);
    return Clock::now() >= *end;
  };
  enqueue(stream_for(handle), {.condition = is_over});
}

// --- Events ---

Event& event_for(Event* handle) {
  require(handle, INVALID_HANDLE);
  usable(driver->events.at(handle)->context);
  return *handle;
}

Event& uncaptured_event_for(Event* handle) {
  Event& event = event_for(handle);
  forbid(event.capture.lock().get(), CAPTURED_EVENT);
  check_unsafe_call();
  return event;
}

void cuEventCreate(Event** handle, unsigned flags) {
  constexpr unsigned kUntimed = 2, kInterprocess = 4;
  Context& context = current_context();
  bool timed = !(flags & kUntimed);
  require(handle && flags < 8 && !(timed && flags & kInterprocess));
  *handle = driver->events.add({&context, timed, is_green_current()});
}

void cuEventDestroy(Event* handle) { driver->events.destroy(&event_for(handle)); }

void cuEventRecord(Event* handle, Stream* on) {
  Event& event = event_for(handle);
  StreamPtr stream = stream_for(on);
  require(event.context == stream->context && event.is_green == stream->is_green, INVALID_HANDLE);
  WorkPtr record = enqueue(stream, {});
  event_for(handle).record = record, event.capture = stream->capture, event.quick_polls = 0;
}

Result cuEventQuery(Event* handle) {
  constexpr int kPollsOfABusyWait = 8;
  Event& event = uncaptured_event_for(handle);
  if (all_done({event.record})) return SUCCESS;
  auto now = std::chrono::steady_clock::now();
  if (now - std::exchange(event.polled_at, now) < std::chrono::microseconds(50))
    driver->busy_waits += ++event.quick_polls == kPollsOfABusyWait;
  return NOT_READY;
}

void cuEventSynchronize(Event* handle) {
  Event& event = uncaptured_event_for(handle);
  wait_for({event.record}, *event.context);
}

void cuEventElapsedTime(float* milliseconds, Event* from, Event* to) {
  Event &start = event_for(from), &end = event_for(to);
  require(start.timed && start.record && end.timed && end.record, INVALID_HANDLE);
  require(start.context == end.context, INVALID_HANDLE);
  require(all_done({start.record, end.record}), NOT_READY);
  std::chrono::duration<float, std::milli> elapsed = end.record->done_at - start.record->done_at;
  required(milliseconds) = elapsed.count();
}

void cuStreamWaitEvent(Stream* handle, Event* event, unsigned flags) {
  require(flags <= 1);
  StreamPtr stream = stream_for(handle);
  if (event_for(event).record && event->capture.expired())
    forbid(stream->capture.get(), STREAM_CAPTURE_ISOLATION);
  enqueue(stream, {.after = {event->record}});
}

// --- Whole contexts ---

Context& uncaptured_context(Context* handle) {
  Context& context = handle ? usable(handle) : current_context();
  forbid_during_captures(context);
  return context;
}

void cuCtxSynchronize_v2(Context* handle) {
  Context& context = uncaptured_context(handle);
  wait_for(last_work_of(context), context);
}

void cuCtxSynchronize() { cuCtxSynchronize_v2(nullptr); }

void cuCtxRecordEvent(Context* handle, Event* event) {
  Context& context = uncaptured_context(&usable(handle));
  require(event_for(event).context == &context, INVALID_HANDLE);
  auto aside = std::make_shared<Stream>(Stream{&context, Stream::Kind::non_blocking});
  event->record = enqueue(aside, {.after = last_work_of(context)});
}

template <class T>
void destroy_all_of(const Context& context, Handles<T>& handles) {
  for (const auto& [handle, object] : std::map(handles.live))
    if (object->context == &context) handles.destroy(handle);
}

const Offers stream_offers = {
    OFFER(cuStreamCreate, 2000, Call::allocates),
    OFFER(cuStreamCreateWithPriority, 5050, Call::allocates),
    OFFER(cuStreamDestroy, 4000),
    OFFER(cuStreamQuery, 2000, Call::polls),
    OFFER(cuStreamSynchronize, 2000),
    OFFER(cuStreamGetCtx, 9020),
    OFFER(cuStreamGetCtx_v2, 12050),
    OFFER(cuStreamWaitValue32, 8000),
    OFFER(cuLaunchHostFunc, 10000),
    OFFER(cuStandInSleep, 2000),
    OFFER(cuEventCreate, 2000, Call::allocates),
    OFFER(cuEventDestroy, 4000),
    OFFER(cuEventRecord, 2000),
    OFFER(cuEventQuery, 2000, Call::polls),
    OFFER(cuEventSynchronize, 2000),
    OFFER(cuEventElapsedTime, 2000),
    OFFER(cuStreamWaitEvent, 3020),
    OFFER(cuCtxSynchronize, 2000),
    OFFER(cuCtxSynchronize_v2, 13000),
    OFFER(cuCtxRecordEvent, 12050),
};

}  // namespace

StreamPtr stream_for(Stream* handle) {
  enum : Address { kDefault, kLegacy, kPerThread };
  Address number = reinterpret_cast<Address>(handle);
  if (number > kPerThread) {
    StreamPtr stream = driver->streams.at(handle);
    usable(stream->context);
    return stream;
  }
  Context& context = current_context();
  bool per_thread = number == kPerThread ||
                    (number == kDefault && caller == Caller::program_with_per_thread_streams);
  auto kind = per_thread ? Stream::Kind::blocking : Stream::Kind::legacy;
  StreamPtr& stream =
      per_thread ? context.thread_streams[std::this_thread::get_id()] : context.legacy_stream;
  if (!stream) stream = std::make_shared<Stream>(Stream{&context, kind});
  return stream;
}

void destroy_streams_and_events_of(const Context& context) {
  destroy_all_of(context, driver->streams);
  destroy_all_of(context, driver->events);
}

}  // namespace stand_in

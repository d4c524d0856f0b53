#include "cuda/gpu.hpp"

#include <pthread.h>

#include <mutex>
#include <set>
#include <utility>

namespace peerlane::cuda {
namespace {

constexpr unsigned kNonBlocking = 1, kNoTiming = 2;
constexpr Address kLegacyStream = 1, kPerThreadStream = 2;

std::mutex spares_mutex;
auto& gpus_with_spares = *new std::set<Gpu*>;
bool keeping = false, abandoned = false;

using Spares = std::vector<Handle> Gpu::*;

Resource resource(Gpu* gpu, Spares spares, Result (*create)(Handle*, unsigned), unsigned flags,
                  Result (*destroy)(Handle)) {
  Handle handle = nullptr;
  if (std::lock_guard lock(spares_mutex); spares && !(gpu->*spares).empty()) {
    handle = (gpu->*spares).back();
    (gpu->*spares).pop_back();
  }
  if (!handle) check(create(&handle, flags));
  return {handle, [=](Handle handle) {
            if (abandoned) return;
            if (std::lock_guard lock(spares_mutex); spares && keeping) {
              gpus_with_spares.insert(gpu);
              return (gpu->*spares).push_back(handle);
            }
            insist(destroy, handle);
          }};
}

Resource pooled_event(Gpu* gpu) {
  return resource(gpu, &Gpu::spare_events, driver.create_event, kNoTiming, driver.destroy_event);
}

Result create_urgent_stream(Handle* stream, unsigned flags) {
  constexpr int kHighestPriority = -100;  // the driver takes the nearest that it has
  return driver.create_stream_with_priority(stream, flags, kHighestPriority);
}

// This needs a current context.
bool is_in_capture(Handle stream) {
  int status = 0;
  Result result = driver.query_capture(stream, &status);
  if (result != kJoinsCapture) check(result);
  return result == kJoinsCapture || status != 0;
}

// A green context's stream takes only events of that context, and not those of the primary one.
Resource record_in_any_context(Gpu* gpu, Handle stream) try {
  return gpu->record(stream);
} catch (Error& error) {
  if (error.code != kInvalidHandle) throw;
  Handle context;
  check(driver.context_of_stream(stream, &context));
  Gpu::Current current(context);
  Resource event = resource(gpu, nullptr, driver.create_event, kNoTiming, driver.destroy_event);
  check(driver.record_event(event.get(), stream));
  return event;
}

}  // namespace

Gpu::Current::Current(Handle context) {
  check(insist(driver.push_context, context));
  insist(driver.exchange_capture_mode, &capture_mode_);
}

Gpu::Current::~Current() {
  Handle popped;
  insist(driver.exchange_capture_mode, &capture_mode_);
  insist(driver.pop_context, &popped);
}

Resource Gpu::idle_stream(bool urgent) {
  if (urgent)
    return resource(this, &Gpu::spare_urgent_streams, create_urgent_stream, kNonBlocking,
                    driver.destroy_stream);
  return resource(this, &Gpu::spare_streams, driver.create_stream, kNonBlocking,
                  driver.destroy_stream);
}

Resource Gpu::new_stream() {
  return resource(this, nullptr, driver.create_stream, kNonBlocking, driver.destroy_stream);
}

Resource Gpu::record(Handle stream) {
  Resource event = pooled_event(this);
  check(driver.record_event(event.get(), stream));
  return event;
}

Resource Gpu::record_all_streams() {
  Resource event = pooled_event(this);
  check(driver.record_context(context, event.get()));
  return event;
}

void keep_spares(bool keep) {
  if (abandoned) return;
  std::lock_guard lock(spares_mutex);
  if ((keeping = keep)) return;
  for (Gpu* gpu : std::exchange(gpus_with_spares, {})) {
    for (Spares streams : {&Gpu::spare_streams, &Gpu::spare_urgent_streams})
      for (Handle stream : std::exchange(gpu->*streams, {})) insist(driver.destroy_stream, stream);
    for (Handle event : std::exchange(gpu->spare_events, {})) insist(driver.destroy_event, event);
  }
}

void abandon_resources() { abandoned = true; }

// Each context has its own default streams, and each thread its own per-thread one.
Address Stream::identity() const {
  auto number = reinterpret_cast<Address>(handle);
  if (number > kPerThreadStream) return number;
  auto context = reinterpret_cast<Address>(gpu->context);
  return number == kPerThreadStream ? context ^ pthread_self() : context + kLegacyStream;
}

bool Stream::is_capturing() const {
  Gpu::Current current(*gpu);
  return is_in_capture(handle);
}

std::optional<Fence> Stream::mark() const {
  Gpu::Current current(*gpu);
  if (is_in_capture(handle)) throw Error{kCapturing};  // a query would invalidate the capture
  Result state = driver.query_stream(handle);
  if (state == kSuccess) return {};
  if (state != kNotReady) throw Error{state};
  Resource event = record_in_any_context(gpu, handle);
  // Once our own stream has gone, an unrelated one may get its handle.
  return Fence{gpu, event, owned ? reinterpret_cast<Address>(event.get()) : identity()};
}

void Stream::wait_for(const Resource& event) const {
  Gpu::Current current(*gpu);
  if (is_in_capture(handle)) throw Error{kCapturing};
  check(driver.wait_for_event(handle, event.get(), 0));
}

}  // namespace peerlane::cuda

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

Lease lease(Gpu* gpu, Spares spares, Result (*create)(Handle*, unsigned), unsigned flags,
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

Lease lease_event(Gpu* gpu) {
  return lease(gpu, &Gpu::spare_events, driver.create_event, kNoTiming, driver.destroy_event);
}

}  // namespace

Gpu::Current::Current(const Gpu& gpu) {
  check(insist(driver.push_context, gpu.context));
  insist(driver.exchange_capture_mode, &capture_mode_);
}

Gpu::Current::~Current() {
  Handle popped;
  insist(driver.exchange_capture_mode, &capture_mode_);
  insist(driver.pop_context, &popped);
}

Lease Gpu::idle_stream() {
  return lease(this, &Gpu::spare_streams, driver.create_stream, kNonBlocking,
               driver.destroy_stream);
}

Lease Gpu::new_stream() {
  return lease(this, nullptr, driver.create_stream, kNonBlocking, driver.destroy_stream);
}

Lease Gpu::record(Handle stream) {
  Lease event = lease_event(this);
  check(driver.record_event(event.get(), stream));
  return event;
}

Lease Gpu::record_all_streams() {
  Lease event = lease_event(this);
  check(driver.record_context(context, event.get()));
  return event;
}

void keep_spares(bool keep) {
  if (abandoned) return;
  std::lock_guard lock(spares_mutex);
  if ((keeping = keep)) return;
  for (Gpu* gpu : std::exchange(gpus_with_spares, {})) {
    for (Handle stream : std::exchange(gpu->spare_streams, {}))
      insist(driver.destroy_stream, stream);
    for (Handle event : std::exchange(gpu->spare_events, {})) insist(driver.destroy_event, event);
  }
}

void abandon_leases() { abandoned = true; }

// Each context has its own default streams, and each thread its own per-thread one.
Address Stream::identity() const {
  auto number = reinterpret_cast<Address>(handle);
  if (number > kPerThreadStream) return number;
  auto context = reinterpret_cast<Address>(gpu->context);
  return number == kPerThreadStream ? context ^ pthread_self() : context + kLegacyStream;
}

std::optional<Fence> Stream::mark() const {
  Gpu::Current current(*gpu);
  int capturing = 0;
  check(driver.query_capture(handle, &capturing));  // a query would break the capture
  if (capturing) throw Error{kCapturing};
  Result state = driver.query_stream(handle);
  if (state == kSuccess) return {};
  if (state != kNotReady) throw Error{state};
  Lease event = gpu->record(handle);
  // Once our own stream has gone, an unrelated one may get its handle.
  return Fence{gpu, event, owned ? reinterpret_cast<Address>(event.get()) : identity()};
}

void Stream::wait_for(const Lease& event) const {
  Gpu::Current current(*gpu);
  check(driver.wait_for_event(handle, event.get(), 0));
}

}  // namespace peerlane::cuda

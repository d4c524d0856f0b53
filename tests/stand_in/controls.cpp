// What tests can ask of the stand-in and do to it. __init__.py wraps and describes each function.
#include <utility>

#include "driver.hpp"

namespace stand_in {

// What belongs to a poisoned context is left out, because no call can free it.
Counts live_objects(const Context* only) {
  Counts counts = only ? Counts{} : driver->abandoned;
  auto add = [&](const char* kind, const auto& object, const Context* owner) {
    bool is_sound = !owner || owner->sticky_error == SUCCESS;
    if (object.is_leakable && (!only || owner == only) && is_sound) ++counts[kind];
  };
  for (const auto& [begin, region] : driver->regions)
    add(region.kind == Region::Kind::mapping        ? "mappings"
        : region.kind == Region::Kind::registration ? "host registrations"
                                                    : "allocations",
        region, region.context);
  for (const auto& [backing, handle] : driver->memory_handles) add("allocations", handle, nullptr);
  for (const auto& [start, range] : driver->reservations)
    if (range.use == Reservation::Use::address_range) add("address ranges", range, nullptr);
  for (const auto& [handle, stream] : driver->streams.live)
    add("streams", *stream, stream->context);
  for (const auto& [handle, event] : driver->events.live) add("events", *event, event->context);
  return counts;
}

EXPORTED uint64_t stand_in_calls(const char* name) {
  std::lock_guard lock(driver->mutex);
  return name ? driver->calls[name] : driver->all_calls;
}

EXPORTED void stand_in_fail_call(uint64_t nth) {
  std::lock_guard lock(driver->mutex);
  driver->failing_call = nth ? driver->all_calls + nth : 0;
  if (nth) driver->failed_function = nullptr;
}

EXPORTED const char* stand_in_failed_call() {
  std::lock_guard lock(driver->mutex);
  return driver->failed_function;
}

EXPORTED uint64_t stand_in_live(const char* kind) {
  std::lock_guard lock(driver->mutex);
  return live_objects()[kind];
}

EXPORTED uint64_t stand_in_context_bits() {
  std::lock_guard lock(driver->mutex);
  uint64_t bits = 0;
  for (const Context& context : driver->contexts) bits |= (context.retained > 0) << context.device;
  return bits;
}

EXPORTED uint64_t stand_in_initialized() {
  std::lock_guard lock(driver->mutex);
  return driver->phase == Driver::Phase::initialized;
}

EXPORTED void stand_in_set_p2p(const char* mode) {
  std::lock_guard lock(driver->mutex);
  driver->machine.p2p = p2p_named(mode);
}

EXPORTED void stand_in_break_link(uint64_t source, uint64_t target) {
  std::lock_guard lock(driver->mutex);
  if (source == target || source >= kMostGpus || target >= kMostGpus) die("there is no such link");
  driver->broken_links.emplace(source, target);
}

EXPORTED void stand_in_poison(uint64_t device, uint64_t error) {
  std::lock_guard lock(driver->mutex);
  if (device >= driver->contexts.size()) die("there is no such GPU to poison, or no cuInit yet");
  bool was_paused = std::exchange(driver->paused, true);
  wait_for_worker_to_rest();
  driver->contexts[device].sticky_error = static_cast<Result>(error);
  drop_work_of(driver->contexts[device]);
  driver->paused = was_paused;
  driver->work_arrived.notify_one();
}

EXPORTED void stand_in_pause() {
  std::lock_guard lock(driver->mutex);
  driver->paused = true;
  wait_for_worker_to_rest();
}

EXPORTED void stand_in_resume() {
  std::lock_guard lock(driver->mutex);
  driver->paused = false;
  driver->work_arrived.notify_one();
}

EXPORTED uint64_t stand_in_queued_bytes() {
  std::lock_guard lock(driver->mutex);
  uint64_t bytes = 0;
  for (const StreamPtr& stream : driver->busy_streams)
    for (const WorkPtr& work : stream->queue) bytes += work->bytes;
  return bytes;
}

EXPORTED uint64_t stand_in_pinned_bytes() {
  std::lock_guard lock(driver->mutex);
  uint64_t bytes = 0;
  for (const auto& [begin, region] : driver->regions)
    if (!region.on_device()) bytes += region.end - begin;
  return bytes;
}

EXPORTED uint64_t stand_in_busy_waits() {
  std::lock_guard lock(driver->mutex);
  return driver->busy_waits;
}

EXPORTED uint64_t stand_in_copy_entries() {
  std::lock_guard lock(driver->mutex);
  return driver->copy_entries;
}

EXPORTED uint64_t stand_in_pageable_copies() {
  std::lock_guard lock(driver->mutex);
  return driver->pageable_copies;
}

EXPORTED uint64_t stand_in_urgent_copies() {
  std::lock_guard lock(driver->mutex);
  return driver->urgent_copies;
}

EXPORTED Context* stand_in_green_context(uint64_t device) {
  std::lock_guard lock(driver->mutex);
  if (device >= driver->contexts.size()) die("there is no such GPU, or no cuInit yet");
  return driver->contexts[device].green_handle();
}

EXPORTED uint64_t stand_in_peer_copies() {
  std::lock_guard lock(driver->mutex);
  return driver->peer_copies;
}

}  // namespace stand_in

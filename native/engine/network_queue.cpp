#include "engine/network_queue.hpp"

#include <sys/eventfd.h>

#include "engine/engine.hpp"

namespace peerlane {
namespace {

// A write always comes from a slot. Remote to remote is two hops.
bool writes(const Step& step) { return step.from_slot; }

bool is_staged(const Step& step) { return step.from_slot || step.to_slot; }

}  // namespace

void NetworkQueue::push(Step step) {
  lanes_.push(std::move(step));
  wake();
}

void NetworkQueue::wake() const { eventfd_write(event_fd_, 1); }

std::optional<NetworkRequest> NetworkQueue::take() {
  std::optional<Step> step;
  do {
    if (!(step = lanes_.pop())) return {};
  } while (!engine_.begin(*step));
  NetworkRequest network_request{++last_number_, writes(*step), is_staged(*step)};
  auto add = [&](Address to, Address from, size_t size) {
    auto [local, remote] = network_request.writes ? std::pair(from, to) : std::pair(to, from);
    auto& runs = network_request.runs;
    if (!runs.empty() && runs.back()[0] + runs.back()[2] == local &&
        runs.back()[1] + runs.back()[2] == remote)
      runs.back()[2] += size;
    else
      runs.push_back({local, remote, size});
  };
  step->with_places([&](Place target, Place source) {
    for_each_row(target, source, step->size, [&](Row to, Row from, size_t count) {
      for (size_t i = 0; i < count; ++i)
        add(to.address + i * to.stride, from.address + i * from.stride, to.width);
    });
  });
  under_way_.emplace(network_request.number, std::move(*step));
  return network_request;
}

void NetworkQueue::end(uint64_t number, Failure failure, bool abandoned) {
  Step step = std::move(under_way_.extract(number).mapped());
  if (abandoned && is_staged(step)) {
    const Hop& hop = step.current_hop();
    Staging* staging = writes(step) ? step.route().hops[hop.position.parent].staging : hop.staging;
    quarantined_[number] = {staging,
                            std::exchange(writes(step) ? step.from_slot : step.to_slot, 0)};
  }
  engine_.end(std::move(step), failure);
}

void NetworkQueue::release(uint64_t number) {
  if (auto found = quarantined_.extract(number))
    engine_.free_slot(*found.mapped().first, found.mapped().second);
}

}  // namespace peerlane

#include "engine/multipath.hpp"

namespace peerlane {

Multipath::Multipath(const std::vector<Route*>& routes) {
  for (const Route* route : routes) ways_.push_back({route});
}

Way* Multipath::choose(size_t left) {
  constexpr size_t kLastWindow = 8;
  auto is_spent = [](const Way& way) { return way.failed || way.route->window == 0; };
  if (Way& last = ways_.back(); std::ranges::all_of(ways_, is_spent))
    return !last.failed && last.in_flight < kLastWindow ? &last : nullptr;
  Way* emptiest = nullptr;
  for (Way& way : ways_) {
    if (way.failed || way.in_flight >= way.route->window || would_come_last(way, left)) continue;
    if (!emptiest ||
        way.in_flight * emptiest->route->window < emptiest->in_flight * way.route->window)
      emptiest = &way;
  }
  return emptiest;
}

bool Multipath::give_up(Way& way) {
  way.failed = true;
  return std::ranges::any_of(ways_, [](const Way& each) { return !each.failed; });
}

// Near the end, a slow way would still be busy with a chunk when the others had moved all the rest.
// All have run for the same time, so their arrivals stand for their rates.
bool Multipath::would_come_last(const Way& way, size_t left) const {
  size_t others_arrived = 0, others_in_flight = 0;
  for (const Way& other : ways_)
    if (&other != &way && !other.failed)
      others_arrived += other.arrived, others_in_flight += other.in_flight;
  return others_in_flight > 0 &&
         (way.in_flight + 1) * others_arrived > (left + others_in_flight) * (way.arrived + 1);
}

}  // namespace peerlane

#include "engine/multipath.hpp"

namespace peerlane {

Multipath::Multipath(const std::vector<Route*>& routes) {
  for (const Route* route : routes) paths_.push_back({route});
}

Path* Multipath::choose(size_t left) {
  constexpr size_t kLastWindow = 8;
  auto is_spent = [](const Path& path) { return path.failed || path.route->window == 0; };
  if (Path& last = paths_.back(); std::ranges::all_of(paths_, is_spent))
    return !last.failed && last.in_flight < kLastWindow ? &last : nullptr;
  Path* emptiest = nullptr;
  for (Path& path : paths_) {
    if (path.failed || path.in_flight >= path.route->window || would_come_last(path, left))
      continue;
    if (!emptiest ||
        path.in_flight * emptiest->route->window < emptiest->in_flight * path.route->window)
      emptiest = &path;
  }
  return emptiest;
}

bool Multipath::give_up(Path& path) {
  path.failed = true;
  return std::ranges::any_of(paths_, [](const Path& each) { return !each.failed; });
}

// Near the end, a slow way would still be busy with a chunk when the others had moved all the rest.
// All have run for the same time, so their arrivals stand for their rates.
bool Multipath::would_come_last(const Path& path, size_t left) const {
  size_t others_arrived = 0, others_in_flight = 0;
  for (const Path& other : paths_)
    if (&other != &path && !other.failed)
      others_arrived += other.arrived, others_in_flight += other.in_flight;
  return others_in_flight > 0 &&
         (path.in_flight + 1) * others_arrived > (left + others_in_flight) * (path.arrived + 1);
}

}  // namespace peerlane

// Deals the chunks of one part out to several routes. The engine's mutex guards it.
//
// A route has a few chunks in flight, and gets the next when one arrives. So each carries what it
// can, whatever the plan has promised.
#pragma once

#include <optional>

#include "copy/copy.hpp"
#include "engine/route.hpp"

namespace peerlane {

struct Path {
  const Route* route;
  size_t in_flight = 0, arrived = 0;  // chunks
  bool failed = false;
};

// One chunk on one way. In a tree, several of its hops are under way at once.
struct ChunkState {
  Path* path;
  size_t hops_under_way;
  Failure failure;
  // By hop: it went on its stream behind the event of the hop before it, without waiting for the
  // host to see that end.
  std::vector<bool> is_chained;
};

class Multipath {
 public:
  explicit Multipath(const std::vector<Route*>& routes);

  // The way for one more chunk, if any should have it now. `left` counts those yet to be dealt.
  Path* choose(size_t left);
  // False if it was the last one.
  bool give_up(Path& path);

  std::vector<Range> returned;  // the offsets of chunks whose way has failed, or was too narrow

 private:
  bool would_come_last(const Path& path, size_t left) const;

  std::vector<Path> paths_;
};

}  // namespace peerlane

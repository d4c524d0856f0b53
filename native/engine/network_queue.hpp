// Chunks that cross the network. The transport takes each as a request, moves it between registered
// memory and the other host, and reports its end. The engine's mutex guards it.
#pragma once

#include <array>
#include <map>

#include "engine/lanes.hpp"

namespace peerlane {

class Engine;

struct NetworkRequest {
  uint64_t number;
  bool writes;                                // to the other host
  bool is_staged;                             // its bytes here lie in a staging slot
  std::vector<std::array<uint64_t, 3>> runs;  // a local address, a remote one, and a size
};

// For one process on another host.
class NetworkQueue {
 public:
  // It adds to the eventfd `event_fd` whenever there may be a new request.
  NetworkQueue(Engine& engine, int event_fd) : engine_(engine), event_fd_(event_fd) {}

  Lane& lane(const std::string& name) { return lanes_.named(name); }
  void push(Step step);
  void wake() const;

  // The most urgent one that has a slot.
  std::optional<NetworkRequest> take();
  // The network may still touch the slot of a request that is `abandoned`, until its `release`.
  void end(uint64_t number, Failure failure, bool abandoned);
  void release(uint64_t number);

  bool is_closed = false;  // new jobs fail at once

 private:
  Engine& engine_;
  int event_fd_;
  Lanes lanes_;
  uint64_t last_number_ = 0;
  std::map<uint64_t, Step> under_way_;
  std::map<uint64_t, std::pair<Staging*, Address>> quarantined_;
};

}  // namespace peerlane

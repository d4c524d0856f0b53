// The engine's thread for rehearsals. It copies a chunk at once, and reports it when the wires
// that its hop stands for would have carried it. The engine's mutex guards it.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/lanes.hpp"

namespace peerlane {

class Engine;

class LinkSimulator {
 public:
  using Lock = std::unique_lock<std::mutex>;

  explicit LinkSimulator(Engine& engine) : engine_(engine) {}

  void start();
  // Requires that no job is pending, and that the routes so far are used no more.
  void stop(Lock& lock);

  Lane& lane(const std::string& name);
  void push(Step step);
  // Has the chunks of a job that has failed arrive now.
  void hasten(const Job& job);
  void wake() { changed_.notify_one(); }

 private:
  struct Link {
    Lanes lanes;
    size_t in_flight = 0;
  };
  struct Flight {
    Step step;
    Failure failure;
  };

  void run();
  bool feed(Lock& lock);
  Link& link_of(const Step& step) { return *links_by_lane_.at(step.current_hop().lane); }

  Engine& engine_;
  std::map<std::string, Link> links_;
  std::map<const Lane*, Link*> links_by_lane_;
  std::multimap<Clock::time_point, Flight> flights_;  // by their arrival
  std::thread thread_;
  std::condition_variable changed_;
  bool stopping_ = false;
};

}  // namespace peerlane

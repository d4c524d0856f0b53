// The engine's one thread for all GPUs. It launches chunks on streams, and polls for their events
// and for the fences that jobs wait for. The engine's mutex guards it, and is never held while
// waiting for a GPU.
#pragma once

#include <mutex>
#include <set>
#include <thread>

#include "engine/lanes.hpp"

namespace peerlane {

class Engine;

class ProgressThread {
 public:
  using Lock = std::unique_lock<std::mutex>;

  explicit ProgressThread(Engine& engine) : engine_(engine) {}

  void start();
  // Requires that no job is pending.
  void stop(Lock& lock);

  Lane& lane(const Hop& hop);
  void push(Step step);
  void watch_fences(const JobPtr& job);
  // Tells the thread that there may be something to do.
  void wake();

  // Whether a job of one chunk, which is ready, would be the next on its link and find room there.
  bool would_launch(const Job& job) const;
  // Launches a chunk at once. Any other thread has to `wake` this one afterwards.
  void launch(Lock& lock, Step step);
  // Launches a chunk at once, behind `fences`, on a stream that only `waiter` depends on.
  // A kernel's table is taken from `tables`, if there are any.
  void launch_for(Lock& lock, Address waiter, Step step, std::span<const cuda::Fence> fences,
                  const std::shared_ptr<cuda::TableMemory>& tables = {});

 private:
  // A chunk on a stream of ours, or else a job's fence.
  struct Flight {
    Step step;
    cuda::Gpu* gpu;
    cuda::Resource event, stream;
    std::vector<Step> others;  // the chunks of later parts that share its kernel's table
    Failure failure;  // of a chained launch, whose `event` is then that of the hop before it

    size_t size() const;
  };
  // Flights that end in order: a link's ordinary or urgent ones, those of a link that a foreign
  // stream waits for, the chained ones of a route's hop, or the fences on a foreign stream.
  using Track = std::pair<cuda::Link, Address>;
  struct Head {
    Track track;
    cuda::Resource event;
    Clock::duration slack;  // for how long its end may go unnoticed, at no cost
    cuda::Result state = cuda::kNotReady;
  };

  void run();
  void feed(Lock& lock);
  Track own_track(cuda::Link link, bool is_urgent) const;
  bool has_room(Track own) const;
  void fill_table(Flight& flight);
  void chain(Lock& lock, const Step& launched, const cuda::Fence& arrival);
  static Clock::duration slack_of(const std::deque<Flight>& track);
  void end(Flight& flight, Failure failure);
  std::vector<Head> heads();
  void await(std::vector<Head>& heads);
  void settle(const Head& head);

  Engine& engine_;
  std::map<cuda::Link, Lanes> lanes_;
  std::set<cuda::Link> links_with_kernels_;
  std::map<Track, std::deque<Flight>> flights_;
  std::thread thread_;
  bool stopping_ = false;
  enum : uint32_t { kAwake, kRung, kAsleep };
  std::atomic<uint32_t> bell_ = kAwake;
};

}  // namespace peerlane

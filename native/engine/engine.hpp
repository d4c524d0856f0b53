// Runs jobs: releases each when its blockers have retired, and has its chunks moved by worker
// threads on the host, and by the progress thread on GPUs. Nothing here knows Python, so no job
// needs the GIL to make progress.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/link_simulator.hpp"
#include "engine/network_queue.hpp"
#include "engine/progress_thread.hpp"

namespace peerlane {

class Engine {
 public:
  using Lock = std::unique_lock<std::mutex>;

  // The one engine of this process. It is never destroyed, so exit order cannot matter.
  static Engine& instance();

  // For reading meters, counters, the trace and a job's edges.
  Lock lock() { return Lock(mutex_); }
  Trace& trace() { return trace_; }
  Lane& lane_for(const Hop& hop, const std::string& name);

  // Brings the number of workers up to `count`; throws if not even one can be started.
  void start_workers(size_t count);
  void start_progress_thread();
  // Stops the progress thread and the link simulator too. Requires that no job is pending.
  void stop_workers();

  // True if the job is the caller's to run, with `run_in_caller`.
  bool submit(const JobPtr& job, const std::vector<Edge>& blockers);
  void run_in_caller(const JobPtr& job);
  // Counts a copy that the caller has just made without a job.
  void count_copy(Account& account, const Route& route, uint64_t serial, size_t size,
                  Clock::time_point start);
  void open_gate(const JobPtr& gate);
  // False if the job's outcome already stands.
  bool abort(const JobPtr& job, Failure failure);
  // Makes `stream` wait for the job. False if it cannot yet: try again when the job has changed.
  bool order_before(const JobPtr& job, const cuda::Stream& stream);

  // Sleeps until `job.changes` differs from `seen`, a signal arrives or the time is up.
  // With `may_help` it may first copy some of the job itself. The caller must then `take_retired`.
  void wait(const JobPtr& job, uint32_t seen, double seconds, bool may_help);
  // Has the job's next change reported by `wait_for_completions`; false if it has changed already.
  bool watch(Job& job, uint32_t seen);
  // Sleeps until `turn` is over, a watched job changes, or one retires that nobody waits for.
  // Returns the watched ones, and whether the turn lasts. The caller must then `take_retired`.
  std::pair<std::vector<JobPtr>, bool> wait_for_completions(uint64_t turn);
  // Ends the present turn, and returns the next.
  uint64_t next_listener();
  std::vector<JobPtr> take_retired();

  // In a forked child, which has none of the threads: fails the jobs that the parent had pending.
  void restart_after_fork(const std::vector<JobPtr>& pending);

 private:
  friend NetworkQueue;
  friend ProgressThread;
  friend LinkSimulator;

  Engine();

  void work();
  void help(Lock& lock, const JobPtr& job, uint32_t seen);
  void run(Lock& lock, Step step);

  // False, and the step is over, if its job has failed.
  bool begin(Step& step);
  void note_launch(const JobPtr& job, cuda::Resource event);
  void end(Step step, Failure failure);
  void pass_on(Step step, Failure failure, Clock::time_point now);
  size_t queue_hops_after(int parent, const Step& step);
  void deal(const JobPtr& job, Part& part);
  bool end_chunk_state(const Step& step, Failure failure);
  void queue(Step step);
  void free_slot(Staging& staging, Address slot);
  void land(const Step& step, Clock::time_point now);

  void depend_on(const JobPtr& job, const Edge& blocker);
  void pass_fence(const JobPtr& job, const cuda::Resource& event, Failure failure);
  void try_to_commit(Lock& lock, const JobPtr& job, Address waiter);
  void promote(const JobPtr& job);
  void advance(const JobPtr& job, Clock::time_point now);
  void release_phase(const JobPtr& job);
  void enqueue(const JobPtr& job, Part& part);
  void finish(const JobPtr& job, Clock::time_point now);
  void retire(const JobPtr& job);
  void announce(const JobPtr& job);
  void post_completions();

  std::mutex mutex_;
  Trace trace_;
  Lanes lanes_;
  ProgressThread progress_thread_{*this};
  LinkSimulator link_simulator_{*this};
  std::vector<std::thread> workers_;
  std::condition_variable work_posted_, completions_posted_;
  bool stopping_ = false, has_completions_ = false;
  size_t copiers_ = 0, most_copiers_ = 0;  // workers and helpers; more would only take turns
  uint64_t listener_ = 0;
  std::map<Address, size_t> queued_entries_;  // of committed jobs, by the stream that waits
  std::vector<JobPtr> to_advance_, completions_, retired_;
};

}  // namespace peerlane

// The pending reads and writes of the whole process, by address.
// The GIL guards it and workers never touch it, so recording a long block list stalls no copy.
#pragma once

#include <functional>

#include "engine/claims.hpp"

namespace peerlane {

class HazardTracker {
 public:
  // Starts a job that moves nothing, and retires when all its blockers have.
  using StartBarrier = std::function<JobPtr(const std::vector<Edge>& blockers)>;

  // Claims the job's bytes, and returns the earlier jobs that it has to wait for.
  // If the heap runs out, it throws and the job has no claim.
  std::vector<Edge> record(const JobPtr& job, const StartBarrier& start_barrier);
  // The jobs that stand between the caller and these bytes.
  std::vector<Edge> blockers(const Layout& layout, size_t size);
  // True if a copy between these ranges would wait for nothing.
  bool is_unclaimed(Range source, Range target) const;
  // Drops a retired job's claims. If it is `poisoned`, readers of managed memory still meet it.
  void erase(const JobPtr& job, bool poisoned);
  // Drops what failed jobs left in memory that is being freed.
  void forget(Range range);

 private:
  void add_writers(Range read, std::vector<Edge>& edges, const StartBarrier& start_barrier);
  void drop_summaries(const std::vector<Range>& written);
  void merge_reads(Range written, Address Range::* side, const Job& writer,
                   const StartBarrier& start_barrier);
  void unfold(JobPtr job);
  void unfold_within(Range range);

  // A write takes over the claims on its bytes: whoever waits for it has waited for them too.
  Claims reads_, writes_;
  // Listing a scattered job's ranges can cost as much as copying them. Such a job claims just the
  // hulls of its arrays, here, until something else comes near them.
  Claims folded_;
  // Barriers that wait for all the writers of a range, until another write comes there.
  Claims summaries_;
};

}  // namespace peerlane

#include "engine/hazards.hpp"

#include <bit>
#include <utility>

namespace peerlane {
namespace {

using ClaimList = std::vector<Range> Job::*;

constexpr size_t kMany = 16;  // jobs, for which a barrier stands in

Range intersection(Range a, Range b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

bool is_scattered(const Job& job) {
  return std::ranges::any_of(job.parts, [](const Part& part) {
    return !part.source.contiguous() || !part.target.contiguous();
  });
}

struct Ranges {
  std::vector<Range> reads, writes;
};

Ranges ranges_of(const Job& job) {
  Ranges ranges;
  for (const Part& part : job.parts) {
    part.source.append_ranges(part.size, ranges.reads);
    part.target.append_ranges(part.size, ranges.writes);
  }
  // In this order, each search among the claims finds its way in the cache.
  for (auto* list : {&ranges.reads, &ranges.writes}) std::ranges::sort(*list, {}, &Range::begin);
  return ranges;
}

Ranges hulls_of(const Job& job) {
  Ranges hulls;
  for (const Part& part : job.parts) {
    hulls.reads.push_back(part.source.hull(part.size));
    hulls.writes.push_back(part.target.hull(part.size));
  }
  return hulls;
}

void unclaim(Claims& reads, Claims& writes, const Ranges& ranges, const Job& job) {
  for (Range range : ranges.reads) reads.remove(range, job);
  for (Range range : ranges.writes) writes.remove(range, job);
}

// All of them, or none. Returns the ranges that the job had before.
Ranges claim(Claims& reads, Claims& writes, Ranges ranges, const JobPtr& job) try {
  for (Range range : ranges.reads) reads.add(range, job);
  for (Range range : ranges.writes) writes.add(range, job);
  job->reads.swap(ranges.reads), job->writes.swap(ranges.writes);
  return ranges;
} catch (std::bad_alloc&) {
  unclaim(reads, writes, ranges, *job);
  throw;
}

// Adds an edge for each claim on `range` whose job has yet to finish with those bytes.
// If those are more than `most`, it adds none and returns false.
bool add_edges(const Claims& claims, Range range, Dependency dependency, std::vector<Edge>& edges,
               size_t most = SIZE_MAX) {
  size_t before = edges.size();
  bool too_many = claims.find(range, [&](Range claimed, const JobPtr& job) {
    bool landed =
        dependency != Dependency::clobbers && job->has_landed(intersection(claimed, range));
    // A few block lists that take turns in the range must not count as many jobs.
    auto is_same = [&](Edge& each) { return each.job == job && each.dependency == dependency; };
    auto latest = edges.rbegin(), oldest = latest + std::min(edges.size(), kMany);
    if (!landed && std::none_of(latest, oldest, is_same)) edges.push_back({job, dependency});
    return edges.size() - before > most;
  });
  if (too_many) edges.resize(before);
  return !too_many;
}

// A write that is known only by its hull takes over the claims in its gaps without writing them,
// so it needs those jobs to succeed; but not one that wrote just the same bytes. True if any.
bool add_edges_gaps(const Claims& writes, const Part& part, std::vector<Edge>& edges) {
  size_t before = edges.size();
  writes.find(part.target.hull(part.size), [&](Range, const JobPtr& job) {
    bool rewritten = job->parts.size() == 1 && !job->straddles && job->size == part.size &&
                     job->parts[0].target == part.target;
    if (!rewritten) edges.push_back({job, Dependency::reads});
    return false;
  });
  return edges.size() > before;
}

// Takes `range` out of every claim but the `heir`'s. What remains of one is noted in its job's
// `list`. If the heap runs out, claims stay larger than need be, which keeps every order.
void cut(Claims& claims, ClaimList list, Range range, const Job* heir = nullptr) try {
  for (auto& [claimed, job] : claims.overlapping(range, heir)) {
    for (Range rest : {Range{claimed.begin, range.begin}, Range{range.end, claimed.end}}) {
      if (rest.begin >= rest.end) continue;
      ((*job).*list).push_back(rest);
      claims.add(rest, job);
    }
    claims.remove(claimed, *job);
  }
} catch (std::bad_alloc&) {
}

std::vector<Edge> distinct(std::vector<Edge> edges) {
  std::ranges::sort(edges);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  return edges;
}

}  // namespace

std::vector<Edge> HazardTracker::record(const JobPtr& job, const StartBarrier& start_barrier) {
  for (const Part& part : job->parts) {
    unfold_within(part.source.hull(part.size));
    unfold_within(part.target.hull(part.size));
  }
  auto unclaimed = [&](const Part& part) {
    return is_unclaimed(part.source.hull(part.size), part.target.hull(part.size));
  };
  if (is_scattered(*job) && std::ranges::all_of(job->parts, unclaimed)) {
    claim(folded_, folded_, hulls_of(*job), job);
    job->folded = true;
    return {};
  }
  Ranges ranges = ranges_of(*job);
  std::vector<Range> contested;
  std::vector<Edge> edges;
  for (Range range : ranges.reads) add_writers(range, edges, start_barrier);
  for (const Part& part : job->parts)
    if (!part.target.exact(part.size)) job->straddles |= add_edges_gaps(writes_, part, edges);
  for (Range range : ranges.writes) {
    if (!writes_.touches(range) && !reads_.touches(range)) continue;
    contested.push_back(range);
    add_edges(writes_, range, Dependency::overwrites, edges);
    add_edges(reads_, range, Dependency::clobbers, edges);
  }
  drop_summaries(ranges.writes);
  claim(reads_, writes_, std::move(ranges), job);
  for (Range range : contested) {
    cut(writes_, &Job::writes, range, job.get());
    cut(reads_, &Job::reads, range, job.get());
    merge_reads(range, &Range::end, *job, start_barrier);
    merge_reads(range, &Range::begin, *job, start_barrier);
  }
  return distinct(std::move(edges));
}

std::vector<Edge> HazardTracker::blockers(const Layout& layout, size_t size) {
  if (size == 0) return {};
  Range hull = layout.hull(size);
  unfold_within(hull);
  if (!writes_.touches(hull) && !reads_.touches(hull)) return {};
  std::vector<Range> ranges;
  layout.append_ranges(size, ranges);
  std::vector<Edge> edges;
  for (Range range : ranges) {
    add_edges(writes_, range, Dependency::reads, edges);
    add_edges(reads_, range, Dependency::clobbers, edges);
  }
  return distinct(std::move(edges));
}

bool HazardTracker::is_unclaimed(Range source, Range target) const {
  return !writes_.touches(source) && !writes_.touches(target) && !reads_.touches(target) &&
         !folded_.touches(source) && !folded_.touches(target);
}

void HazardTracker::erase(const JobPtr& job, bool poisoned) {
  if (job->folded && poisoned) unfold(job);
  if (job->summarized.size() > 0) summaries_.remove(job->summarized, *job);
  for (Range range : std::exchange(job->reads, {}))
    (job->folded ? folded_ : reads_).remove(range, *job);
  for (Range range : std::exchange(job->writes, {})) {
    auto keeps = [&](const Part& part) {
      return part.managed && overlap(part.target.hull(part.size), range);
    };
    if (poisoned && std::ranges::any_of(job->parts, keeps))
      job->writes.push_back(range);
    else
      (job->folded ? folded_ : writes_).remove(range, *job);
  }
}

void HazardTracker::forget(Range range) { cut(writes_, &Job::writes, range); }

// Each read would wait for each of the writers in its range. Where those are many, the range is
// halved into aligned powers of two, and all readers of such a half share one barrier.
void HazardTracker::add_writers(Range read, std::vector<Edge>& edges,
                                const StartBarrier& start_barrier) {
  if (add_edges(writes_, read, Dependency::reads, edges, read.size() > 1 ? kMany : SIZE_MAX))
    return;
  auto add_halves = [&](std::vector<Edge>& into) {
    Address last = read.end - 1, middle = last & -std::bit_floor(read.begin ^ last);
    add_writers({read.begin, middle}, into, start_barrier);
    add_writers({middle, read.end}, into, start_barrier);
  };
  if (!std::has_single_bit(read.size()) || read.begin % read.size() != 0) return add_halves(edges);
  JobPtr barrier = summaries_.holder(read);
  // One that has failed may speak of a failure that no longer counts.
  if (!barrier || barrier->stage >= Stage::done) {
    if (barrier) summaries_.remove(read, *barrier);
    std::vector<Edge> writers;
    add_halves(writers);
    barrier = start_barrier(writers);
    barrier->summarized = read;
    summaries_.add(read, barrier);
  }
  edges.push_back({barrier, Dependency::reads});
}

void HazardTracker::drop_summaries(const std::vector<Range>& written) {
  for (Range range : written)
    for (auto& [summarized, barrier] : summaries_.overlapping(range))
      summaries_.remove(summarized, *barrier);
}

// What a write leaves of many reads on one `side` of it are claims that lie within each other, and
// each later write would wait for all of them. A chain of barriers takes them over, side by side:
// each waits for the readers that reach as far as it does, and for the barrier beyond it.
void HazardTracker::merge_reads(Range written, Address Range::* side, const Job& writer,
                                const StartBarrier& start_barrier) try {
  auto other_side = side == &Range::end ? &Range::begin : &Range::end;
  Address border = written.*side, beside = side == &Range::end ? border : border - 1;
  auto claims = reads_.overlapping({beside, beside + 1}, &writer);
  std::erase_if(claims, [&](auto& each) { return each.first.*other_side != border; });
  if (claims.size() < kMany) return;
  std::ranges::sort(claims, std::greater{}, [](auto& each) { return each.first.size(); });
  std::vector<Edge> blockers;
  for (size_t i = 0; i < claims.size(); ++i) {
    Range own = claims[i].first;
    blockers.push_back({claims[i].second, Dependency::clobbers});
    if (i + 1 < claims.size()) own.*other_side = claims[i + 1].first.*side;
    if (own.size() == 0) continue;
    JobPtr barrier = start_barrier(blockers);
    claim(reads_, writes_, {.reads = {own}}, barrier);
    blockers = {{barrier, Dependency::clobbers}};
  }
  for (auto& [claimed, reader] : claims) reads_.remove(claimed, *reader);
} catch (std::bad_alloc&) {  // the readers keep their claims
}

void HazardTracker::unfold(JobPtr job) {
  Ranges ranges = ranges_of(*job);
  drop_summaries(ranges.writes);
  Ranges hulls = claim(reads_, writes_, std::move(ranges), job);
  unclaim(folded_, folded_, hulls, *job);
  job->folded = false;
}

void HazardTracker::unfold_within(Range range) {
  for (auto& [hull, job] : folded_.overlapping(range))
    if (job->folded) unfold(job);
}

}  // namespace peerlane

#include "engine/hazards.hpp"

#include <utility>

namespace peerlane {
namespace {

using ClaimList = std::vector<Range> Job::*;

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
void add_edges(const Claims& claims, Range range, Dependency dependency, std::vector<Edge>& edges) {
  claims.find(range, [&](Range claimed, const JobPtr& job) {
    bool landed =
        dependency != Dependency::clobbers && job->has_landed(intersection(claimed, range));
    if (!landed && (edges.empty() || edges.back() != Edge{job, dependency}))
      edges.push_back({job, dependency});
    return false;
  });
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
  for (Range range : ranges.reads) add_edges(writes_, range, Dependency::reads, edges);
  for (const Part& part : job->parts)
    if (!part.target.exact(part.size)) job->straddles |= add_edges_gaps(writes_, part, edges);
  for (Range range : ranges.writes) {
    if (!writes_.touches(range) && !reads_.touches(range)) continue;
    contested.push_back(range);
    merge_reads(range, start_barrier);
    add_edges(writes_, range, Dependency::overwrites, edges);
    add_edges(reads_, range, Dependency::clobbers, edges);
  }
  claim(reads_, writes_, std::move(ranges), job);
  for (Range range : contested) {
    cut(writes_, &Job::writes, range, job.get());
    cut(reads_, &Job::reads, range, job.get());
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

// Each write to a part of a range would wait for each of its readers. Where those are many, one
// barrier takes over their claims.
void HazardTracker::merge_reads(Range written, const StartBarrier& start_barrier) {
  constexpr size_t kMany = 16;
  auto claims = reads_.overlapping(written);  // equal ranges follow each other
  for (size_t first = 0, end = 0; first < claims.size(); first = end) {
    Range range = claims[first].first;
    auto is_same = [&](Range other) {
      return other.begin == range.begin && other.end == range.end;
    };
    while (end < claims.size() && is_same(claims[end].first)) ++end;
    if (end - first < kMany || is_same(intersection(range, written))) continue;
    std::vector<Edge> readers;
    for (size_t i = first; i < end; ++i)
      readers.push_back({claims[i].second, Dependency::clobbers});
    claim(reads_, writes_, {.reads = {range}}, start_barrier(readers));
    for (Edge& reader : readers) reads_.remove(range, *reader.job);
  }
}

void HazardTracker::unfold(JobPtr job) {
  Ranges hulls = claim(reads_, writes_, ranges_of(*job), job);
  unclaim(folded_, folded_, hulls, *job);
  job->folded = false;
}

void HazardTracker::unfold_within(Range range) {
  for (auto& [hull, job] : folded_.overlapping(range))
    if (job->folded) unfold(job);
}

}  // namespace peerlane

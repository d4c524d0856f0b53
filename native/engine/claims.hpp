// Address ranges, each claimed by a job, that can be searched by overlap.
#pragma once

#include <algorithm>
#include <memory>
#include <random>
#include <tuple>

#include "engine/job.hpp"

namespace peerlane {

// An interval tree, which random ranks keep balanced (a treap). A search costs in proportion to
// what it finds, however many claims lie nearby.
class Claims {
 public:
  void add(Range range, const JobPtr& job) {
    insert(root_, Link(new Node{{range.begin, range.end, job->serial}, range.end, ranks_(), job}));
  }

  void remove(Range range, const Job& job) { erase(root_, {range.begin, range.end, job.serial}); }

  // True as soon as `accept(claimed, job)` is, for some claim that overlaps `range`.
  template <class Accept>
  bool find(Range range, Accept accept) const {
    return find(root_.get(), range, accept);
  }

  // A job that claims just this range, if any does.
  JobPtr holder(Range range) const {
    const Node* node = root_.get();
    while (node && (node->key.begin != range.begin || node->key.end != range.end))
      node = node->child[node->key < Key{range.begin, range.end, 0}].get();
    return node ? node->job : nullptr;
  }

  bool touches(Range range) const {
    return find(range, [](Range, const JobPtr&) { return true; });
  }

  // The claims that overlap `range`, as a copy that stays valid while they are changed.
  std::vector<std::pair<Range, JobPtr>> overlapping(Range range,
                                                    const Job* except = nullptr) const {
    std::vector<std::pair<Range, JobPtr>> found;
    find(range, [&](Range claimed, const JobPtr& job) {
      if (job.get() != except) found.emplace_back(claimed, job);
      return false;
    });
    return found;
  }

 private:
  struct Key {
    Address begin, end;
    uint64_t serial;
    auto operator<=>(const Key&) const = default;
  };
  struct Node;
  using Link = std::unique_ptr<Node>;
  struct Node {
    Key key;
    Address reach;  // the highest end in its subtree
    uint64_t rank;  // no lower than its children's
    JobPtr job;
    Link child[2];

    void measure() {
      reach = key.end;
      for (Link& each : child) reach = each ? std::max(reach, each->reach) : reach;
    }
  };

  // Has a child take its parent's place.
  static void lift(Link& at, bool side) {
    Link lifted = std::move(at->child[side]);
    at->child[side] = std::move(lifted->child[!side]);
    lifted->reach = at->reach;
    at->measure();
    lifted->child[!side] = std::move(at);
    at = std::move(lifted);
  }

  static void insert(Link& at, Link&& node) {
    if (!at) return void(at = std::move(node));
    if (at->key == node->key) return;
    bool side = at->key < node->key;
    at->reach = std::max(at->reach, node->reach);
    insert(at->child[side], std::move(node));
    if (at->child[side]->rank > at->rank) lift(at, side);
  }

  static void erase(Link& at, const Key& key) {
    if (!at) return;
    if (at->key == key) {
      auto& [left, right] = at->child;
      if (!left || !right) return void(at = std::move(left ? left : right));
      lift(at, right->rank > left->rank);
    }
    erase(at->child[at->key < key], key);
    if (at->reach == key.end) at->measure();
  }

  template <class Accept>
  static bool find(const Node* node, Range range, Accept& accept) {
    for (; node && node->reach > range.begin; node = node->child[1].get()) {
      if (find(node->child[0].get(), range, accept)) return true;
      Range claimed{node->key.begin, node->key.end};
      if (claimed.begin >= range.end) break;
      if (claimed.end > range.begin && accept(claimed, node->job)) return true;
    }
    return false;
  }

  Link root_;
  std::minstd_rand ranks_;
};

}  // namespace peerlane

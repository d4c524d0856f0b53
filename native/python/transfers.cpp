// Joins the engine, the ledger and the Python objects that pending jobs keep alive.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unordered_set>

#include "bindings.hpp"
#include "engine.hpp"

namespace peerlane {

Ledger& ledger() {
  static Ledger* ledger = new Ledger;
  return *ledger;
}

namespace {

// Taking the GIL back can cost 5 ms in a busy program: more than holding it for such a copy.
constexpr size_t kTinyCopy = 64 << 10;

Engine& engine() { return Engine::instance(); }

struct Submitter : Account {
  bool closed = false;
};

// A part, with the Python objects behind its pointers.
struct PinnedPart {
  Part part;
  bool managed;
  nb::object route, source, target;
};

struct Blocks {
  BlockList list;
};

struct JobHandle {
  JobPtr job;
  Job* operator->() const { return job.get(); }
};

// A job that is yet to be reaped.
struct Entry {
  JobPtr job;
  nb::object submitter, parts;
  bool managed;  // every target is, so the ledger may remember a failure
};

auto& entries = *new std::map<uint64_t, Entry>;
uint64_t last_serial = 0;

// Lets go of what retired jobs held. Whoever has the GIL does this, never a worker.
void reap() {
  auto retired = engine().take_retired();
  // Dropping a reference can run any code, so the books are put in order first.
  std::vector<Entry> reaped;
  for (const JobPtr& job : retired) {
    Entry& entry = reaped.emplace_back(std::move(entries.extract(job->serial).mapped()));
    ledger().erase(job, job->spoiled && entry.managed);
  }
  for (Entry& entry : reaped) drop(entry.parts);
}

template <class T>
using Pinned = nb::pointer_and_handle<T>;

PinnedPart pin(Part part, Pinned<Route> route, Pinned<View> source, Pinned<View> target) {
  return {std::move(part), target.p->managed, nb::borrow(route.h), nb::borrow(source.h),
          nb::borrow(target.h)};
}

PinnedPart range_part(Pinned<Route> route, Pinned<View> source, Pinned<View> target,
                      size_t source_offset, size_t target_offset, size_t count) {
  Part part{route.p, source.p->layout(source_offset), target.p->layout(target_offset),
            count * source.p->itemsize};
  return pin(std::move(part), route, source, target);
}

PinnedPart block_part(Pinned<Route> route, Pinned<View> source, Pinned<View> target,
                      size_t source_axis, size_t target_axis, const Blocks& source_blocks,
                      const Blocks& target_blocks, size_t count) {
  auto layout = [](const View& view, size_t axis, const Blocks& blocks) {
    return Layout(view.address, view.itemsize, view.axes, view.file, axis, blocks.list);
  };
  Part part{route.p, layout(*source.p, source_axis, source_blocks),
            layout(*target.p, target_axis, target_blocks), count * source.p->itemsize};
  return pin(std::move(part), route, source, target);
}

JobPtr new_job() {
  auto job = std::make_shared<Job>();
  job->serial = ++last_serial;
  return job;
}

std::optional<JobHandle> submit(Pinned<Submitter> submitter, nb::list parts, int priority,
                                const std::vector<JobHandle>& after, bool fills) {
  if (submitter.p->closed) return {};
  JobPtr job = new_job();
  job->account = submitter.p, job->priority = priority, job->fills = fills;
  bool managed = true;
  for (nb::handle item : parts) {
    auto& pinned = nb::cast<PinnedPart&>(item);
    if (pinned.part.size == 0) continue;
    managed &= pinned.managed;
    job->size += pinned.part.size;
    if (pinned.part.delivers) job->delivered_size += pinned.part.size;
    job->streams |= pinned.part.route->streams;
    job->parts.push_back(pinned.part);
  }
  entries.emplace_hint(entries.end(), job->serial,
                       Entry{job, nb::borrow(submitter.h), std::move(parts), managed});
  auto blockers = ledger().record(job);
  for (const JobHandle& earlier : after) blockers.push_back({earlier.job, Tie::after});
  if (engine().submit(job, blockers)) {
    if (job->size <= kTinyCopy)
      engine().run_in_caller(job);
    else
      without_gil([&] { engine().run_in_caller(job); });
  }
  reap();
  return JobHandle{job};
}

std::optional<JobHandle> new_gate(Pinned<Submitter> submitter) {
  if (submitter.p->closed) return {};
  JobPtr gate = new_job();
  gate->needs = 1;
  entries.emplace(gate->serial, Entry{gate, nb::borrow(submitter.h), {}, false});
  return JobHandle{gate};
}

bool touches(const Job& job, const std::string& device) {
  return std::ranges::any_of(job.parts, [&](const Part& part) {
    return part.route->connection->source == device || part.route->connection->target == device;
  });
}

std::vector<JobHandle> pending(nb::handle submitter, std::optional<std::string> device,
                               std::optional<bool> gated) {
  auto lock = engine().lock();
  std::vector<JobHandle> found;
  std::unordered_set<const Job*> behind_gate;
  for (auto& [serial, entry] : entries) {
    const Job& job = *entry.job;
    if (job.stage == Stage::retired) continue;
    auto holds = [&](const Edge& edge) {
      return behind_gate.contains(edge.job.get()) && !(job.failure && is_need(edge.tie));
    };
    bool is_gated = gated && (!job.account || std::ranges::any_of(job.blockers, holds));
    if (is_gated) behind_gate.insert(&job);
    if (job.stage < Stage::done && (submitter.is_none() || submitter.is(entry.submitter)) &&
        (!device || touches(job, *device)) && (!gated || *gated == is_gated))
      found.push_back({entry.job});
  }
  return found;
}

std::vector<std::tuple<JobHandle, bool>> blockers(const View& view) {
  std::vector<std::tuple<JobHandle, bool>> found;
  for (auto& [job, tie] : ledger().blockers(view.layout(), view.nbytes()))
    found.emplace_back(JobHandle{job}, tie == Tie::reads);
  return found;
}

void acknowledge(JobHandle& handle) {
  if (handle->fills) return;
  handle->spoiled = false;
  if (!entries.contains(handle->serial)) ledger().erase(handle.job, false);
}

void restart_after_fork() {
  std::vector<JobPtr> jobs;
  for (auto& [serial, entry] : entries) jobs.push_back(entry.job);
  engine().restart_after_fork(jobs);
}

// Workers change counters and meters, so they are read from a copy made under the mutex.
template <class T>
T snapshot(const T& live) {
  auto lock = engine().lock();
  return live;
}

void bind_routes(nb::module_& module) {
  nb::class_<Meter>(module, "Meter")
      .def(nb::init<>())
      .def("snapshot", snapshot<Meter>)
      .def_prop_ro("bytes", &Meter::bytes)
      .def_prop_ro("peak_rate", &Meter::peak_rate)
      .def_prop_ro("busy_seconds", [](Meter& meter) { return meter.busy_seconds(Clock::now()); });
  nb::class_<Connection>(module, "Connection")
      .def(nb::init<std::string, std::string>())
      .def("snapshot", snapshot<Connection>)
      .def_ro("transfers", &Connection::transfers)
      .def_ro("bytes", &Connection::bytes);
  nb::class_<Staging>(module, "Staging")
      .def(
          "__init__",
          [](Staging* staging, const View& memory, size_t slot_size) {
            new (staging) Staging;
            for (size_t slot = 0; slot < memory.nbytes() / slot_size; ++slot)
              staging->free_slots.push_back(memory.address + slot * slot_size);
          },
          nb::keep_alive<1, 2>());
  nb::class_<Hop>(module, "Hop")
      .def(
          "__init__",
          [](Hop* hop, const std::string& link, Meter* meter, Staging* staging) {
            new (hop) Hop{&engine().lane(link), meter, staging};
          },
          "link"_a, "meter"_a, "staging"_a.none(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>());
  nb::class_<Route>(module, "Route")
      .def(nb::init<Connection*, std::vector<Hop>, size_t, size_t, size_t, bool, bool>(),
           "connection"_a, "hops"_a, "chunk_size"_a, "caller_limit"_a, "bypass_cache_from"_a,
           "verify"_a, "streams"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

void bind_parts(nb::module_& module) {
  using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig>;
  nb::class_<Blocks>(module, "Blocks").def("__init__", [](Blocks* blocks, Indices indices) {
    const int64_t* first = indices.data();
    new (blocks) Blocks{std::make_shared<std::vector<int64_t>>(first, first + indices.size())};
  });
  nb::class_<PinnedPart>(module, "Part")
      .def_ro("route", &PinnedPart::route)
      .def("sequence", [](PinnedPart& pinned, int phase, bool delivers) {
        pinned.part.phase = phase, pinned.part.delivers = delivers;
      });
  module.def("range_part", range_part);
  module.def("block_part", block_part);
}

void bind_jobs(nb::module_& module) {
  nb::class_<JobHandle>(module, "Job")
      .def_prop_ro("serial", [](JobHandle& job) { return job->serial; })
      .def_prop_ro("changes", [](JobHandle& job) { return job->changes.load(); })
      .def_prop_ro("size", [](JobHandle& job) { return job->size; })
      .def_prop_ro("nbytes", [](JobHandle& job) { return job->delivered_size; })
      .def_prop_ro("moved", [](JobHandle& job) { return job->moved.load(); })
      .def_prop_ro("done", [](JobHandle& job) { return job->stage >= Stage::done; })
      .def_prop_ro("retired", [](JobHandle& job) { return job->stage == Stage::retired; })
      .def_prop_ro("spoiled", [](JobHandle& job) { return job->spoiled.load(); })
      .def_prop_ro("failure",
                   [](JobHandle& job) -> nb::object {
                     constexpr const char* kNames[] = {"",   "cancelled", "mismatch",
                                                       "io", "refused",   "forked"};
                     if (job->stage < Stage::done || !job->failure) return nb::none();
                     auto [cause, error_number, offset, upstream] = job->failure;
                     return nb::make_tuple(kNames[static_cast<int>(cause)], error_number, offset,
                                           upstream);
                   })
      .def("settle",
           [](JobHandle& job) {
             bool succeeded = job->succeeded();
             reap();
             return succeeded;
           })
      .def("has_landed",
           [](JobHandle& job, const View& view) {
             return job->has_landed(view.layout().hull(view.nbytes()));
           })
      .def("wait",
           [](JobHandle& job, uint32_t seen, double seconds) {
             without_gil([&] { engine().wait(*job.job, seen, seconds); });
             reap();
           })
      .def("watch", [](JobHandle& job, uint32_t seen) { return engine().watch(*job.job, seen); })
      .def("cancel", [](JobHandle& job) { return engine().abort(job.job, {Cause::cancelled}); })
      .def("refuse", [](JobHandle& gate) { engine().abort(gate.job, {Cause::refused}); })
      .def("open", [](JobHandle& gate) { engine().open_gate(gate.job); })
      .def("acknowledge", acknowledge);

  nb::class_<Submitter>(module, "Account")
      .def(nb::init<>())
      .def("snapshot", snapshot<Submitter>)
      .def("submit", submit)
      .def("new_gate", new_gate)
      .def_rw("closed", &Submitter::closed)
      .def_ro("succeeded", &Submitter::succeeded)
      .def_ro("failed", &Submitter::failed)
      .def_ro("cancelled", &Submitter::cancelled)
      .def_ro("queued", &Submitter::queued)
      .def_ro("active", &Submitter::active)
      .def_ro("meter", &Submitter::meter);
}

}  // namespace

void bind_transfers(nb::module_& module) {
  bind_routes(module);
  bind_parts(module);
  bind_jobs(module);
  module.def("pending", pending, "account"_a = nb::none(), "device"_a = nb::none(),
             "gated"_a = nb::none());
  module.def("blockers", blockers);
  module.def("forget", [](Address begin, size_t size) { ledger().forget({begin, begin + size}); });
  module.def("reap", reap);
  module.def("start_workers", [](size_t count) { engine().start_workers(count); });
  module.def("stop_workers", [] { engine().stop_workers(); });
  module.def("next_listener", [] { return engine().next_listener(); });
  module.def("wait_for_news", [](uint64_t turn) {
    auto [news, listening] = without_gil([&] { return engine().wait_for_news(turn); });
    std::vector<JobHandle> jobs;
    for (JobPtr& job : news) jobs.push_back({job});
    reap();
    return std::tuple(jobs, listening);
  });
  module.def("restart_after_fork", restart_after_fork);
  module.def("stream_copy", [](Address target, Address source, size_t size) {
    Layout to(target, size), from(source, size);
    copy({to, 0}, {from, 0}, size, true);
  });
}

}  // namespace peerlane

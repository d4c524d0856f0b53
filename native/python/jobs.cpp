// Joins the engine, the hazard tracker and the Python objects that pending jobs keep alive.
#include "jobs.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <unordered_set>

namespace peerlane {

HazardTracker& hazard_tracker() {
  static HazardTracker* hazard_tracker = new HazardTracker;
  return *hazard_tracker;
}

JobPtr new_job() {
  static uint64_t last_serial = 0;
  auto job = std::make_shared<Job>();
  job->serial = ++last_serial;
  return job;
}

namespace {

using namespace std::chrono_literals;

// A job that is yet to be reaped.
struct Entry {
  JobPtr job;
  nb::object submitter;
  std::vector<nb::object> pins;  // the routes, and the owners of the memory
};

auto& entries = *new std::map<uint64_t, Entry>;

// Lets go of what retired jobs held. Whoever has the GIL does this, never a worker.
void reap() {
  auto retired = engine().take_retired();
  // Dropping a reference can run any code, so the books are put in order first.
  std::vector<Entry> reaped;
  for (const JobPtr& job : retired) {
    reaped.push_back(std::move(entries.extract(job->serial).mapped()));
    hazard_tracker().erase(job, job->poisoned);
  }
  for (Entry& entry : reaped) std::ranges::for_each(entry.pins, drop);
}

JobPtr start_barrier_for(Job& job, const std::vector<Edge>& blockers) {
  static Account* unreported = new Account;
  JobPtr barrier = new_job();
  barrier->account = unreported;
  // `pending` must meet a job after its blockers. One that has made its claims has them all.
  if (job.writes.empty()) std::swap(barrier->serial, job.serial);
  entries.emplace(barrier->serial, Entry{barrier, nb::none(), {}});
  engine().submit(barrier, blockers);
  return barrier;
}

std::optional<JobHandle> submit(WithObject<Submitter> submitter, nb::list parts, int priority,
                                const std::vector<JobHandle>& after,
                                std::vector<cuda::Fence> fences, bool fills) {
  if (submitter.p->closed) return {};
  JobPtr job = new_job();
  job->account = submitter.p, job->priority = priority, job->fills = fills;
  Entry entry{job, nb::borrow(submitter.h), {}};
  entry.pins.reserve(3 * parts.size());
  job->parts.reserve(parts.size());
  for (nb::handle item : parts) {
    auto& pinned = nb::cast<OwnedPart&>(item);
    if (pinned.part.size == 0) continue;
    entry.pins.insert(entry.pins.end(), {pinned.route, pinned.source_owner, pinned.target_owner});
    job->size += pinned.part.size;
    if (pinned.part.delivers) job->delivered_size += pinned.part.size;
    job->incremental |= pinned.part.route->incremental;
    job->parts.push_back(pinned.part);
  }
  if (job->size > 0) job->fences = std::move(fences);
  // First: a long block list may exhaust the heap.
  auto blockers = hazard_tracker().record(job, std::bind_front(start_barrier_for, std::ref(*job)));
  entries.emplace_hint(entries.end(), job->serial, std::move(entry));
  for (const JobHandle& earlier : after) blockers.push_back({earlier.job, Dependency::after});
  if (engine().submit(job, blockers)) {
    if (job->size <= kTinyCopy)
      engine().run_in_caller(job);
    else
      without_gil([&] { engine().run_in_caller(job); });
  }
  reap();
  return JobHandle{job};
}

std::optional<JobHandle> new_gate(WithObject<Submitter> submitter) {
  if (submitter.p->closed) return {};
  JobPtr gate = new_job();
  gate->needs = 1;
  entries.emplace(gate->serial, Entry{gate, nb::borrow(submitter.h), {}});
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
      return behind_gate.contains(edge.job.get()) && !(job.failure && is_need(edge.dependency));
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
  for (auto& [job, dependency] : hazard_tracker().blockers(view.layout(), view.nbytes()))
    found.emplace_back(JobHandle{job}, dependency == Dependency::reads);
  return found;
}

void acknowledge(JobHandle& handle) {
  if (handle->fills) return;
  handle->poisoned = false;
  if (!entries.contains(handle->serial)) hazard_tracker().erase(handle.job, false);
}

void restart_after_fork() {
  std::vector<JobPtr> jobs;
  for (auto& [serial, entry] : entries) jobs.push_back(entry.job);
  engine().restart_after_fork(jobs);
}

nb::list trace_spans() {
  auto seconds = [](Clock::time_point time) { return time.time_since_epoch() / 1.0s; };
  Trace trace = snapshot(engine().trace());
  nb::list rows;
  for (auto& [track, begin, end, bytes, job, priority, failed] : trace.trace_spans())
    rows.append(nb::make_tuple(track, seconds(begin), seconds(end), bytes, job, priority, failed));
  return rows;
}

void bind_job_and_account(nb::module_& module) {
  nb::enum_<Cause>(module, "Cause")
      .value("CANCELLED", Cause::cancelled)
      .value("MISMATCH", Cause::mismatch)
      .value("IO", Cause::io)
      .value("DRIVER", Cause::driver)
      .value("REFUSED", Cause::refused)
      .value("FORKED", Cause::forked)
      .value("LOST", Cause::lost);
  nb::class_<JobHandle>(module, "Job", nb::pooled())
      .def_prop_ro("serial", [](JobHandle& job) { return job->serial; })
      .def_prop_ro("changes", [](JobHandle& job) { return job->changes.load(); })
      .def_prop_ro("size", [](JobHandle& job) { return job->size; })
      .def_prop_ro("nbytes", [](JobHandle& job) { return job->delivered_size; })
      .def_prop_ro("moved", [](JobHandle& job) { return job->moved.load(); })
      .def_prop_ro("waiting", [](JobHandle& job) { return job->stage == Stage::waiting; })
      .def_prop_ro("done", [](JobHandle& job) { return job->stage >= Stage::done; })
      .def_prop_ro("retired", [](JobHandle& job) { return job->stage == Stage::retired; })
      .def_prop_ro("committed", [](JobHandle& job) { return job->committed.load(); })
      .def_prop_ro("failed_paths", [](JobHandle& job) { return job->failed_paths.load(); })
      .def_prop_ro("poisoned", [](JobHandle& job) { return job->poisoned.load(); })
      .def_prop_ro("failure",
                   [](JobHandle& job) -> nb::object {
                     if (job->stage < Stage::done || !job->failure) return nb::none();
                     auto [cause, error_number, offset, upstream] = job->failure;
                     return nb::make_tuple(cause, error_number, offset, upstream);
                   })
      .def("settle",
           [](JobHandle& job) {
             bool succeeded = job->succeeded();
             has_asked_for_a_result = true;
             reap();
             return succeeded;
           })
      .def("has_landed",
           [](JobHandle& job, const View& view) {
             return job->has_landed(view.layout().hull(view.nbytes()));
           })
      .def("wait",
           [](JobHandle& job, uint32_t seen, double seconds, bool may_help) {
             without_gil([&] { engine().wait(job.job, seen, seconds, may_help); });
             reap();
           })
      .def("watch", [](JobHandle& job, uint32_t seen) { return engine().watch(*job.job, seen); })
      .def("cancel", [](JobHandle& job) { return engine().abort(job.job, {Cause::cancelled}); })
      .def("lose", [](JobHandle& job) { engine().abort(job.job, {Cause::lost}); })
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

void bind_jobs(nb::module_& module) {
  bind_job_and_account(module);
  module.def("pending", pending, "account"_a = nb::none(), "device"_a = nb::none(),
             "gated"_a = nb::none());
  module.def("blockers", blockers);
  module.def("forget",
             [](Address begin, size_t size) { hazard_tracker().forget({begin, begin + size}); });
  module.def("reap", reap);
  module.def("trace_spans", trace_spans);
  module.def("keep_trace_spans", [](size_t most) {
    auto lock = engine().lock();
    engine().trace().keep(most);
  });
  module.def("start_workers", [](size_t count) { engine().start_workers(count); });
  module.def("start_progress_thread", [] { engine().start_progress_thread(); });
  module.def("stop_workers", [] { engine().stop_workers(); });
  module.def("next_listener", [] { return engine().next_listener(); });
  module.def("wait_for_completions", [](uint64_t turn) {
    auto [completions, listening] =
        without_gil([&] { return engine().wait_for_completions(turn); });
    std::vector<JobHandle> jobs;
    for (JobPtr& job : completions) jobs.push_back({job});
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

// What Python builds to describe a job: routes and parts.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "jobs.hpp"

namespace peerlane {
namespace {

struct Blocks {
  BlockList list;
};

OwnedPart owning(Part part, WithObject<Route> route, const View& source, const View& target) {
  for (const Hop& hop : route.p->hops) {
    // A GPU or a network spends its time on runs as much as on bytes, unless it computes them.
    if (hop.kernel ? !hop.kernel.tables : !hop.on_stream() && !hop.network_queue) continue;
    size_t most_runs = hop.kernel ? 8192 : 4096;
    if (&hop == &route.p->hops.front() && !part.source.contiguous())
      part.chunk_size = std::min(part.chunk_size, most_runs * part.source.run());
    if (!hop.staging && !part.target.contiguous())
      part.chunk_size = std::min(part.chunk_size, most_runs * part.target.run());
  }
  return {std::move(part), nb::borrow(route.h), source.owner, target.owner};
}

OwnedPart block_part(WithObject<Route> route, const View& source, const View& target,
                     size_t source_axis, size_t target_axis, const Blocks& source_blocks,
                     const Blocks& target_blocks, size_t count) {
  auto layout = [](const View& view, size_t axis, const Blocks& blocks) {
    return Layout(view.address, view.itemsize, view.axes, view.file, axis, blocks.list);
  };
  Part part{route.p,
            layout(source, source_axis, source_blocks),
            layout(target, target_axis, target_blocks),
            count * source.itemsize,
            route.p->chunk_size,
            target.managed};
  return owning(std::move(part), route, source, target);
}

using Numbers = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig>;

OwnedPart runs_part(WithObject<Route> route, const View& like_sources, const View& like_targets,
                    Numbers from, Numbers to, Numbers sizes) {
  auto layout = [&](const Numbers& addresses, File file = {}) {
    auto runs = std::make_shared<std::vector<Run>>(sizes.size());
    for (size_t i = 0, end = 0; i < sizes.size(); ++i)
      (*runs)[i] = {static_cast<Address>(addresses(i)), end += sizes(i)};
    return Layout(std::move(runs), file);
  };
  size_t size = std::accumulate(sizes.data(), sizes.data() + sizes.size(), size_t{0});
  Part part{route.p,
            layout(from, like_sources.file),
            layout(to),
            size,
            route.p->chunk_size,
            like_targets.managed};
  return owning(std::move(part), route, like_sources, like_targets);
}

// Makes one part of several that have the same route, and no files.
OwnedPart joined_part(const std::vector<const OwnedPart*>& parts, nb::object source_owner,
                      nb::object target_owner) {
  auto sources = std::make_shared<std::vector<Run>>(),
       targets = std::make_shared<std::vector<Run>>();
  size_t size = 0;
  for (const OwnedPart* each : parts) {
    const Part& part = each->part;
    for_each_row({part.target, 0}, {part.source, 0}, part.size,
                 [&](Row to, Row from, size_t count) {
                   for (size_t i = 0; i < count; ++i) {
                     sources->push_back({from.address + i * from.stride, size += to.width});
                     targets->push_back({to.address + i * to.stride, size});
                   }
                 });
  }
  const Part& first = parts.at(0)->part;
  Part joined{first.route, Layout(sources), Layout(targets), size, first.chunk_size, first.managed};
  return {std::move(joined), parts[0]->route, source_owner, target_owner};
}

void bind_parts(nb::module_& module) {
  nb::class_<Blocks>(module, "Blocks").def("__init__", [](Blocks* blocks, Numbers indices) {
    const int64_t* first = indices.data();
    new (blocks) Blocks{std::make_shared<std::vector<int64_t>>(first, first + indices.size())};
  });
  nb::class_<OwnedPart>(module, "Part", nb::pooled())
      .def_ro("route", &OwnedPart::route)
      .def_ro("source_owner", &OwnedPart::source_owner)
      .def_ro("target_owner", &OwnedPart::target_owner)
      .def("sequence", [](OwnedPart& pinned, int phase, bool delivers) {
        pinned.part.phase = phase, pinned.part.delivers = delivers;
      });
  module.def("range_part", range_part);
  module.def("block_part", block_part);
  module.def("runs_part", runs_part);
  module.def("joined_part", joined_part);
}

}  // namespace

OwnedPart range_part(WithObject<Route> route, const View& source, const View& target,
                     size_t source_offset, size_t target_offset, size_t count) {
  Part part{route.p,
            source.layout(source_offset),
            target.layout(target_offset),
            count * source.itemsize,
            route.p->chunk_size,
            target.managed};
  return owning(std::move(part), route, source, target);
}

void bind_routes(nb::module_& module) {
  nb::class_<Meter>(module, "Meter")
      .def(nb::init<>())
      .def("snapshot", snapshot<Meter>)
      .def_rw("track", &Meter::track)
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
  nb::class_<Wire>(module, "Wire")
      .def(nb::init<double>())
      .def("set_rate", [](Wire& wire, double bytes_per_second) {
        auto lock = engine().lock();
        wire.bytes_per_second = bytes_per_second;
      });
  nb::class_<Hop>(module, "Hop")
      .def(
          "__init__",
          [](Hop* hop, const std::string& name, Meter* meter, Staging* staging, cuda::Gpu* source,
             cuda::Gpu* target, std::tuple<int, int, int> position, std::vector<Wire*> wires,
             bool verifies, NetworkQueue* network_queue, const cuda::Kernel* kernel) {
            auto [parent, from, to] = position;
            new (hop) Hop{nullptr,          meter,         staging,
                          {source, target}, verifies,      {parent, from, to},
                          std::move(wires), network_queue, kernel ? *kernel : cuda::Kernel{}};
            if (network_queue && staging) staging->filler = network_queue;
            hop->lane = &engine().lane_for(*hop, name);
          },
          "lane"_a, "meter"_a, "staging"_a.none(), "source"_a.none(), "target"_a.none(),
          "position"_a, "wires"_a, "verifies"_a = false, "network_queue"_a = nb::none(),
          "kernel"_a = nb::none(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(),
          nb::keep_alive<1, 8>(), nb::keep_alive<1, 10>(), nb::keep_alive<1, 11>());
  nb::class_<Route>(module, "Route")
      .def(nb::init<Connection*, std::vector<Hop>, size_t, size_t, size_t, bool, bool, bool>(),
           "connection"_a, "hops"_a, "chunk_size"_a, "caller_limit"_a, "bypass_cache_from"_a,
           "incremental"_a, "unattended"_a, "shut_to_peers"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def_rw("bytes_per_second", &Route::bytes_per_second)
      .def_rw("window", &Route::window)
      .def_prop_ro("failed_hop", [](const Route& route) { return snapshot(route.failed_hop); })
      .def(
          "commit_by", [](Route& route, const Route& direct) { route.when_committed = &direct; },
          nb::keep_alive<1, 2>())
      .def(
          "multipath",
          [](Route& route, std::vector<Route*> paths, size_t targets) {
            route.paths = std::move(paths), route.targets = targets;
          },
          nb::keep_alive<1, 2>());
  bind_parts(module);
}

}  // namespace peerlane

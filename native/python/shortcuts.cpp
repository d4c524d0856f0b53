// A tiny contiguous copy with nothing in its way is over before anything else can be scheduled,
// since it keeps the GIL. So it needs no claim in the hazard tracker and no queue: it is done, and
// counted. Between GPUs such a copy is a job like any other, but it skips the checks and the choice
// of route. Whatever does not qualify, wrong arguments included, is left to the general path.
#include <cstring>
#include <utility>

#include "jobs.hpp"

namespace peerlane {
namespace {

// Up to this size, planning a copy and waking a thread cost more than the thread gains, for a
// caller that waits for each copy. One that schedules several in a row still gets the threads.
constexpr size_t kMediumCopy = 4 << 20;

class Shortcuts {
 public:
  Shortcuts(Submitter& account, nb::object host) : account_(account), host_(std::move(host)) {}

  void add(nb::handle source, nb::handle target, WithObject<Route> route, nb::object tag) {
    routes_.try_emplace({source.ptr(), target.ptr()}, route.p, nb::borrow(route.h), std::move(tag));
  }

  nb::object copy(nb::handle source_array, nb::handle target_array, nb::handle source_offset,
                  nb::handle target_offset, nb::handle count) {
    std::optional<View> imported[2];
    auto found = find(plain_view(source_array, imported[0]), plain_view(target_array, imported[1]),
                      source_offset, target_offset, count);
    if (!found) return nb::none();
    auto [known, from, to] = *found;
    if (known->route->unattended || !hazard_tracker().is_unclaimed(from, to)) return nb::none();
    if (from.size() > kTinyCopy && !std::exchange(has_asked_for_a_result, false)) return nb::none();

    auto start = Clock::now();
    size_t size = from.size();
    std::memcpy(reinterpret_cast<void*>(to.begin), reinterpret_cast<void*>(from.begin), size);
    JobPtr job = new_job();
    engine().count_copy(account_, *known->route, job->serial, size, start);
    job->size = job->delivered_size = size;
    job->moved.store(size, std::memory_order_relaxed);
    job->stage.store(Stage::retired, std::memory_order_relaxed);
    return nb::make_tuple(JobHandle{std::move(job)}, known->tag);
  }

  nb::object part(nb::handle source_array, nb::handle target_array, nb::handle source_offset,
                  nb::handle target_offset, nb::handle count) {
    std::optional<View> imported[2];
    const View* source = plain_view(source_array, imported[0]);
    const View* target = plain_view(target_array, imported[1]);
    auto found = find(source, target, source_offset, target_offset, count);
    if (!found || !found->known->route->unattended || found->from.size() > kTinyCopy)
      return nb::none();
    auto [known, from, to] = *found;
    auto elements = [&](size_t bytes) { return bytes / source->itemsize; };
    return nb::cast(range_part({known->route, known->owner}, *source, *target,
                               elements(from.begin - source->address),
                               elements(to.begin - target->address), elements(from.size())));
  }

 private:
  struct Known {
    Route* route;
    nb::object owner, tag;
  };

  struct Found {
    const Known* known;
    Range from, to;
  };

  // The route and the bytes of a copy that qualifies.
  std::optional<Found> find(const View* source, const View* target, nb::handle source_offset,
                            nb::handle target_offset, nb::handle count) const {
    if (account_.closed || !source || !target || !target->writable ||
        !source->dtype.is(target->dtype))
      return {};
    auto known = routes_.find({source->device.ptr(), target->device.ptr()});
    auto from = range_of(*source, source_offset, count);
    auto room = range_of(*target, target_offset, nb::none());
    if (known == routes_.end() || !from || !room) return {};
    size_t size = from->size();
    Range to{room->begin, room->begin + size};
    if (size == 0 || size > std::min(kMediumCopy, room->size()) || overlap(*from, to)) return {};
    return Found{&known->second, *from, to};
  }

  // `array` is a View or a NumPy array.
  const View* plain_view(nb::handle array, std::optional<View>& imported) const {
    const View* view;
    if (!nb::try_cast(array, view, false)) {
      nb::object dtype = array.attr("dtype");
      if (dtype.attr("hasobject").is(Py_True)) return nullptr;
      view = &imported.emplace(from_numpy(nb::borrow(array), host_, std::move(dtype)));
    }
    return !view->file && view->layout().contiguous() ? view : nullptr;
  }

  // `count` elements from `offset` on, or all from there if it is None.
  static std::optional<Range> range_of(const View& view, nb::handle offset, nb::handle count) {
    size_t size = view.size(), first, length;
    if (!nb::try_cast(offset, first, false) || first > size) return {};
    length = size - first;
    if (!count.is_none() && (!nb::try_cast(count, length, false) || length > size - first))
      return {};
    return view.layout(first).hull(length * view.itemsize);
  }

  Submitter& account_;
  nb::object host_;
  // By device. Devices live as long as the process.
  std::map<std::pair<PyObject*, PyObject*>, Known> routes_;
};

}  // namespace

void bind_shortcuts(nb::module_& module) {
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<Submitter&, nb::object>(), nb::keep_alive<1, 2>())
      .def("add", &Shortcuts::add)
      .def("copy", &Shortcuts::copy, "source"_a, "target"_a, "source_offset"_a.none(),
           "target_offset"_a.none(), "count"_a.none())
      .def("part", &Shortcuts::part, "source"_a, "target"_a, "source_offset"_a.none(),
           "target_offset"_a.none(), "count"_a.none());
}

}  // namespace peerlane

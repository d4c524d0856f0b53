// Couriers, as the network's thread drives them.
#include "jobs.hpp"

namespace peerlane {
namespace {

nb::object take(Courier& courier) {
  auto errand = [&] {
    auto lock = engine().lock();
    return courier.take();
  }();
  if (!errand) return nb::none();
  nb::bytes runs(errand->runs.data(), errand->runs.size() * sizeof errand->runs[0]);
  return nb::make_tuple(errand->number, errand->writes, runs);
}

}  // namespace

void bind_couriers(nb::module_& module) {
  nb::class_<Courier>(module, "Courier")
      .def("__init__", [](Courier* courier, int bell) { new (courier) Courier(engine(), bell); })
      .def("take", take)
      .def("end",
           [](Courier& courier, uint64_t number, bool arrived, bool abandoned) {
             auto lock = engine().lock();
             courier.end(number, arrived ? Failure{} : Failure{Cause::lost}, abandoned);
           })
      .def("release",
           [](Courier& courier, uint64_t number) {
             auto lock = engine().lock();
             courier.release(number);
           })
      .def("close", [](Courier& courier) {
        auto lock = engine().lock();
        courier.is_closed = true;
      });
}

}  // namespace peerlane

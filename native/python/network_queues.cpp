// Network queues, as the network's thread drives them.
#include "jobs.hpp"

namespace peerlane {
namespace {

nb::object take(NetworkQueue& network_queue) {
  auto network_request = [&] {
    auto lock = engine().lock();
    return network_queue.take();
  }();
  if (!network_request) return nb::none();
  nb::bytes runs(network_request->runs.data(),
                 network_request->runs.size() * sizeof network_request->runs[0]);
  return nb::make_tuple(network_request->number, network_request->writes, runs);
}

}  // namespace

void bind_network_queues(nb::module_& module) {
  nb::class_<NetworkQueue>(module, "NetworkQueue")
      .def("__init__", [](NetworkQueue* network_queue,
                          int event_fd) { new (network_queue) NetworkQueue(engine(), event_fd); })
      .def("take", take)
      .def("end",
           [](NetworkQueue& network_queue, uint64_t number, bool arrived, bool abandoned) {
             auto lock = engine().lock();
             network_queue.end(number, arrived ? Failure{} : Failure{Cause::lost}, abandoned);
           })
      .def("release",
           [](NetworkQueue& network_queue, uint64_t number) {
             auto lock = engine().lock();
             network_queue.release(number);
           })
      .def("close", [](NetworkQueue& network_queue) {
        auto lock = engine().lock();
        network_queue.is_closed = true;
      });
}

}  // namespace peerlane

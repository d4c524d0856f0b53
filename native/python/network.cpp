// The transport, and the queues that it takes chunks from.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include "jobs.hpp"
#include "network/transport.hpp"

namespace peerlane {
namespace {

using network::Nixl;
using network::Region;
using network::Transport;
using Text = const std::string&;

nb::bytes bytes_of(Text text) { return nb::bytes(text.data(), text.size()); }
std::string text_of(nb::bytes bytes) { return {bytes.c_str(), bytes.size()}; }

// Most calls wait for the transport's thread, which may be in the middle of a chunk.
template <class Result, class... Arguments>
auto waiting(Result (Transport::*method)(Arguments...)) {
  return [method](Transport& transport, Arguments... arguments) {
    return without_gil([&] { return (transport.*method)(arguments...); });
  };
}

nb::tuple open_transport(Text library, Text name, std::map<std::string, std::string> parameters,
                         double timeout, int wake_fd, int news_fd) {
  auto nixl = std::make_unique<Nixl>(library, name, parameters);
  nb::bytes metadata = bytes_of(nixl->metadata());
  auto* made =
      new Transport(engine(), std::move(nixl), Transport::Seconds(timeout), wake_fd, news_fd);
  return nb::make_tuple(nb::cast(made, nb::rv_policy::take_ownership), metadata);
}

nb::tuple register_memory(Transport& transport, const View& view, bool on_gpu, bool is_staging) {
  Range memory{view.address, view.address + std::max<size_t>(view.nbytes(), 1)};
  Region made = without_gil([&] { return transport.register_memory(memory, on_gpu, is_staging); });
  return nb::make_tuple(made.key, made.address, made.size, on_gpu, bytes_of(made.metadata));
}

nb::list take_messages(Transport& transport) {
  nb::list messages;
  for (auto& [peer, message] : transport.take_messages())
    messages.append(nb::make_tuple(bytes_of(peer), bytes_of(message)));
  return messages;
}

}  // namespace

void bind_network(nb::module_& module) {
  module.attr("WINDOW_BITS") = network::kWindowBits;
  nb::class_<NetworkQueue>(module, "NetworkQueue")
      .def("__init__",
           [](NetworkQueue* queue, int wake_fd) { new (queue) NetworkQueue(engine(), wake_fd); })
      .def("close", [](NetworkQueue& queue) {
        auto lock = engine().lock();
        queue.is_closed = true;
        queue.wake();
      });
  module.def("open_transport", open_transport);
  nb::class_<Transport>(module, "Transport")
      .def("close", waiting(&Transport::close))
      .def("register_memory", register_memory)
      .def("deregister_memory", waiting(&Transport::deregister_memory))
      .def("is_registered", waiting(&Transport::is_registered))
      .def("open_window",
           [](Transport& transport, uint64_t window, uint64_t key, Address address, size_t size,
              bool on_gpu, nb::bytes metadata) {
             transport.open_window(window, {key, address, size, on_gpu, text_of(metadata)});
           })
      .def("close_window", &Transport::close_window)
      .def("connect",
           [](Transport& transport, Text peer, nb::bytes metadata) {
             waiting (&Transport::connect)(transport, peer, text_of(metadata));
           })
      .def("forget", waiting(&Transport::forget))
      .def("send",
           [](Transport& transport, Text peer, nb::bytes message) {
             waiting (&Transport::send)(transport, peer, {message.c_str(), message.size()});
           })
      .def("attach", waiting(&Transport::attach))
      .def("detach", waiting(&Transport::detach))
      .def("has_chunks_out", waiting(&Transport::has_chunks_out))
      .def("has_abandoned_chunks", waiting(&Transport::has_abandoned_chunks))
      .def("take_messages", take_messages)
      .def("broken_links", &Transport::broken_links)
      .def("last_heard", &Transport::last_heard);
}

}  // namespace peerlane

// Python's `signal.signal` also replaces the process's own action for the signal, which may be
// another library's.
#include <csignal>

#include "bindings.hpp"

namespace peerlane {

void bind_signals(nb::module_& module) {
  module.def("keeping_sigint_action", [](nb::handle set_handler, nb::handle handler) {
    struct Restore {
      struct sigaction action;
      Restore() { sigaction(SIGINT, nullptr, &action); }
      ~Restore() { sigaction(SIGINT, &action, nullptr); }
    } restore;
    surviving_shutdown([&] { set_handler(SIGINT, handler); });
  });
}

}  // namespace peerlane

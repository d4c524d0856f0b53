#include "bindings.hpp"

NB_MODULE(_native, module) {
  // Buffers that a program still holds at exit are no leak.
  nanobind::set_leak_warnings(false);
  peerlane::bind_view(module);
  peerlane::bind_heap(module);
  peerlane::bind_gpus(module);
  peerlane::bind_network(module);
  peerlane::bind_routes(module);
  peerlane::bind_jobs(module);
  peerlane::bind_queues(module);
  peerlane::bind_trees(module);
  peerlane::bind_shortcuts(module);
  peerlane::bind_deltas(module);
  peerlane::bind_casts(module);
  peerlane::bind_signals(module);
}

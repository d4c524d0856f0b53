// What the files of the extension module share. `src/peerlane/_native.pyi` documents the module.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engine/hazards.hpp"

namespace peerlane {

namespace nb = nanobind;
using namespace nb::literals;

// Before Python 3.14, a daemon thread that asks for the GIL during shutdown is ended by unwinding
// its stack, which aborts the process in C++ frames. Park the thread instead, as 3.14 does.
template <class Action>
void surviving_shutdown(Action action) {
  try {
    action();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Drops a reference, which may run any Python code.
inline void drop(nb::object& object) {
  surviving_shutdown([&] { Py_XDECREF(object.release().ptr()); });
}

template <class Action>
auto without_gil(Action action) {
  struct Released {
    PyThreadState* state = PyEval_SaveThread();
    ~Released() {
      surviving_shutdown([&] { PyEval_RestoreThread(state); });
    }
  } released;
  return action();
}

// A Python object that does nothing but own `object`. Unlike an instance of a bound class, it has
// no entry in nanobind's table, which would miss the cache once there are many.
template <class T>
nb::object owning(T* object, const char* name = nullptr) {
  auto destroy = [](PyObject* capsule) {
    delete static_cast<T*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
  };
  PyObject* capsule = PyCapsule_New(object, name, destroy);
  if (!capsule) {
    delete object;
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

template <class T>
using WithObject = nb::pointer_and_handle<T>;

// An array in some device's memory. It never changes, and keeps that memory alive.
struct View {
  nb::object owner, device, dtype;
  Address address;
  size_t itemsize;
  std::vector<Axis> axes;
  bool writable = true;
  bool managed = false;  // the owner tells the hazard tracker when the memory is freed
  File file;

  size_t size() const;
  size_t nbytes() const { return size() * itemsize; }
  Range hull() const { return hull_of(address, itemsize, axes); }
  Layout layout(size_t first = 0) const { return {address, itemsize, axes, file, first}; }
};

View from_numpy(nb::object array, nb::object device, nb::object dtype);

HazardTracker& hazard_tracker();

// Blocks of shared memory are numbered, so that those that a forked child can see can be told.
uint64_t new_block_serial();
bool was_live_at_a_fork(uint64_t serial);

void bind_view(nb::module_& module);
void bind_heap(nb::module_& module);
void bind_routes(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_gpus(nb::module_& module);
void bind_queues(nb::module_& module);
void bind_trees(nb::module_& module);
void bind_shortcuts(nb::module_& module);
void bind_network(nb::module_& module);
void bind_deltas(nb::module_& module);
void bind_casts(nb::module_& module);
void bind_signals(nb::module_& module);

}  // namespace peerlane

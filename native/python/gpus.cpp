// GPUs, and the streams on which other code works.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "jobs.hpp"

namespace peerlane {
namespace {

using namespace cuda;

PyObject* error_for_code = nullptr;

void raise_driver_error(const std::exception_ptr& thrown, void*) try {
  std::rethrow_exception(thrown);
} catch (Error& error) {
  nb::object raised = nb::handle(error_for_code)(error.code);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

std::tuple<unsigned, int, Address> locate(const Gpu& gpu, Address address) {
  constexpr int kAttributes[] = {2, 9, 11};  // memory type, device ordinal, start of the range
  std::tuple<unsigned, int, Address> found;
  auto& [memory, ordinal, start] = found;
  void* values[] = {&memory, &ordinal, &start};
  Gpu::Current current(gpu);  // any serves, but the driver may refuse a thread that has none
  check(driver.describe_pointer(3, kAttributes, values, address));
  return found;
}

// Whether the GPU's kernels can use arrays that lie elsewhere, by the addresses that they have
// there.
bool can_address(const Gpu& gpu, const std::vector<const View*>& arrays) {
  constexpr int kAttributes[] = {2, 3, 16};  // memory type, device pointer, access flags
  constexpr unsigned kReadWrite = 3;
  Gpu::Current current(gpu);
  for (const View* array : arrays)
    for (Range hull = array->hull(); Address address : {hull.begin, hull.end - 1}) {
      unsigned memory = 0, access = 0;
      Address on_device = 0;
      void* values[] = {&memory, &on_device, &access};
      if (driver.describe_pointer(3, kAttributes, values, address) != kSuccess) return false;
      if (on_device != address || (memory != kHostMemory && access != kReadWrite)) return false;
    }
  return true;
}

// For a trial: outside the engine, and with any layout at both ends.
void copy_view_now(Gpu* from, Gpu* to, const View& target, const View& source,
                   const Kernel* kernel) {
  Method method{{from, to}, false, kernel ? *kernel : Kernel{}};
  without_gil(
      [&] { copy_now(method, {{target.layout(), 0}, {source.layout(), 0}, source.nbytes()}); });
}

// Python's object keeps the memory alive. Its books are shared with the launches that use it.
struct Tables {
  std::shared_ptr<TableMemory> memory;
};

std::optional<Fence> mark_all_streams(Gpu& gpu) {
  if (!driver.record_context) return {};
  Gpu::Current current(gpu);
  return Fence{&gpu, gpu.record_all_streams(), reinterpret_cast<Address>(gpu.context)};
}

Stream new_stream(Gpu& gpu) {
  Gpu::Current current(gpu);
  Resource stream = gpu.new_stream();
  return {&gpu, stream.get(), stream};
}

nb::object run_in(const Gpu& gpu, nb::callable call, nb::args arguments) {
  Gpu::Current current(gpu);
  nb::object result;
  surviving_shutdown([&] { result = call(*arguments); });
  return result;
}

bool has_passed(const Fence& fence) {
  Gpu::Current current(*fence.gpu);
  Result state = insist(driver.query_event, fence.event.get());
  if (state != kNotReady) check(state);
  return state == kSuccess;
}

}  // namespace

void bind_gpus(nb::module_& module) {
  nb::register_exception_translator(raise_driver_error);
  module.def("load_driver", [](nb::callable find, nb::object make_error) {
    error_for_code = make_error.release().ptr();
    load_driver(
        [&](const char* name, int version) { return nb::cast<Address>(find(name, version)); });
  });
  module.def(
      "open_gpu",
      [](Address context, bool takes_batches) {
        pthread_atfork(nullptr, nullptr, abandon_resources);
        return new Gpu{reinterpret_cast<Handle>(context), takes_batches};
      },
      nb::rv_policy::reference);
  module.def(
      "copy_now",
      [](Gpu* from, Gpu* to, Address target, const View& source, size_t offset, size_t size) {
        without_gil([&] {
          copy_now({{from, to}}, {{Layout(target, size), 0}, {source.layout(), offset}, size});
        });
      },
      "source_gpu"_a.none(), "target_gpu"_a.none(), "target"_a, "source"_a, "offset"_a, "size"_a);
  module.def("copy_view_now", copy_view_now, "source_gpu"_a.none(), "target_gpu"_a.none(),
             "target"_a, "source"_a, "kernel"_a.none());

  nb::class_<Tables>(module, "Tables")
      .def(
          "__init__",
          [](Tables* tables, const View& memory) {
            new (tables) Tables{std::make_shared<TableMemory>(memory.hull())};
          },
          nb::keep_alive<1, 2>());
  nb::class_<Kernel>(module, "Kernel")
      .def(
          "__init__",
          [](Kernel* kernel, Address function, unsigned most_blocks, const Tables* tables) {
            new (kernel) Kernel{reinterpret_cast<Handle>(function), most_blocks,
                                tables ? tables->memory : nullptr};
          },
          "function"_a, "most_blocks"_a, "tables"_a.none(), nb::keep_alive<1, 4>())
      .def_ro_static("MOST_AXES", &kernels::kMostAxes);
  nb::class_<Gpu>(module, "Gpu")
      .def("can_address", can_address)
      .def("run", run_in)
      .def("locate", locate)
      .def("mark_all_streams", mark_all_streams)
      .def("new_stream", new_stream)
      .def("stream",
           [](Gpu& gpu, Address handle) { return Stream{&gpu, reinterpret_cast<Handle>(handle)}; });
  nb::class_<Fence>(module, "Fence").def("has_passed", has_passed);
  nb::class_<Stream>(module, "Stream")
      .def_prop_ro("handle",
                   [](Stream& stream) { return reinterpret_cast<Address>(stream.handle); })
      .def_ro("gpu", &Stream::gpu, nb::rv_policy::reference)
      .def_prop_ro("identity", &Stream::identity)
      .def("is_capturing", &Stream::is_capturing)
      .def("mark", &Stream::mark)
      .def("wait_for", [](Stream& stream, const Fence& fence) { stream.wait_for(fence.event); })
      .def("follow", [](Stream& stream, JobHandle& job) {
        if (stream.is_capturing()) throw Error{kCapturing};  // before the job is committed
        return without_gil([&] { return engine().order_before(job.job, stream); });
      });
}

}  // namespace peerlane

// Views, and their way in and out by the buffer protocol and DLPack.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace peerlane {

size_t View::size() const {
  size_t size = 1;
  for (Axis axis : axes) size *= axis.extent;
  return size;
}

namespace {

using Numbers = std::vector<int64_t>;

std::vector<Axis> zip_axes(const int64_t* shape, const int64_t* strides, size_t count) {
  std::vector<Axis> axes(count);
  for (size_t i = 0; i < count; ++i) axes[i] = {shape[i], strides[i]};
  return axes;
}

View make_view(nb::object owner, nb::object device, nb::object dtype, Address address,
               const Numbers& shape, const Numbers& strides, bool writable, int fd) {
  if (shape.size() != strides.size()) throw nb::value_error("one stride for each axis is needed");
  auto itemsize = nb::cast<size_t>(dtype.attr("itemsize"));
  auto axes = zip_axes(shape.data(), strides.data(), shape.size());
  return {owner, device, dtype, address, itemsize, axes, writable, fd >= 0, {fd, address}};
}

View derive(const View& view, nb::object dtype, int64_t offset, const Numbers& shape,
            const Numbers& strides) {
  View derived = make_view(view.owner, view.device, dtype, view.address + offset, shape, strides,
                           view.writable, -1);
  derived.managed = view.managed, derived.file = view.file;
  return derived;
}

nb::tuple column(const View& view, int64_t Axis::* field) {
  nb::list values;
  for (Axis axis : view.axes) values.append(axis.*field);
  return nb::tuple(values);
}

template <class... Access>
nb::tuple unpack_dlpack(nb::ndarray<Access...> array) {
  using Array = decltype(array);
  auto [code, bits, lanes] = array.dtype();
  return nb::make_tuple(owning(new Array(array)), nb::make_tuple(code, bits, lanes),
                        reinterpret_cast<Address>(array.data()),
                        Numbers(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                        Numbers(array.stride_ptr(), array.stride_ptr() + array.ndim()),
                        !Array::ReadOnly);
}

template <class... Access>
nb::object pack_dlpack(const View& view, nb::handle owner, uint8_t code,
                       std::pair<int, int> device) {
  std::vector<size_t> shape;
  Numbers strides;
  for (auto [extent, stride] : view.axes) {
    shape.push_back(extent);
    strides.push_back(stride / static_cast<int64_t>(view.itemsize));
  }
  nb::dlpack::dtype dtype{code, static_cast<uint8_t>(view.itemsize * 8), 1};
  return nb::ndarray<nb::array_api, Access...>(reinterpret_cast<void*>(view.address), shape.size(),
                                               shape.data(), owner, strides.data(), dtype,
                                               device.first, device.second)
      .cast();
}

// Python 3.11 lets no class written in Python export a buffer; this base class asks its subclass.
int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  PyObject* exporter = PyObject_CallMethod(self, "_buffer_exporter", "i", flags & PyBUF_FORMAT);
  buffer->obj = nullptr;
  int status = exporter ? PyObject_GetBuffer(exporter, buffer, flags) : -1;
  Py_XDECREF(exporter);
  return status;
}

// For classes with instances by the hundred thousand, which would slow every collection.
PyObject* new_untracked(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self && PyType_IS_GC(type)) PyObject_GC_UnTrack(self);
  return self;
}

nb::object base_class(const char* name, nb::handle parent, int slot, auto* function) {
  PyType_Slot slots[] = {{slot, reinterpret_cast<void*>(function)}, {}};
  PyType_Spec spec{name, sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return nb::steal(PyType_FromSpecWithBases(&spec, parent.ptr()));
}

}  // namespace

// NumPy exports every dtype when no format is asked for. The memory is the array's for its life.
View from_numpy(nb::object array, nb::object device, nb::object dtype) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  View view{std::move(array),
            std::move(device),
            std::move(dtype),
            reinterpret_cast<Address>(buffer.buf),
            static_cast<size_t>(buffer.itemsize),
            zip_axes(buffer.shape, buffer.strides, buffer.ndim),
            !buffer.readonly};
  PyBuffer_Release(&buffer);
  return view;
}

void bind_view(nb::module_& module) {
  nb::class_<View>(module, "View", nb::pooled())
      .def_ro("owner", &View::owner)
      .def_ro("device", &View::device)
      .def_ro("dtype", &View::dtype)
      .def_ro("address", &View::address)
      .def_ro("writable", &View::writable)
      .def_ro("managed", &View::managed)
      .def_prop_ro("size", &View::size)
      .def_prop_ro("nbytes", &View::nbytes)
      .def_prop_ro("run", [](const View& view) { return view.layout().run(); })
      .def_prop_ro("fd", [](const View& view) { return view.file.fd; })
      .def_prop_ro("shape", [](const View& view) { return column(view, &Axis::extent); })
      .def_prop_ro("strides", [](const View& view) { return column(view, &Axis::stride); })
      .def_prop_ro("contiguous",
                   [](const View& view) { return view.size() == 0 || view.layout().contiguous(); })
      .def_prop_ro(
          "hull",
          [](const View& view) { return nb::make_tuple(view.hull().begin, view.hull().end); })
      .def("near", [](const View& a, const View& b) { return overlap(a.hull(), b.hull()); })
      .def(
          "owned_by",
          [](View view, nb::object owner) {
            view.owner = std::move(owner);
            return view;
          },
          "owner"_a.none())
      .def("derive", derive)
      .def("to_dlpack", [](const View& view, nb::handle owner, uint8_t code,
                           std::pair<int, int> device) {
        return (view.writable ? pack_dlpack<> : pack_dlpack<nb::ro>)(view, owner, code, device);
      });
  module.def("make_view", make_view);
  module.def("from_numpy", from_numpy);
  module.def("unpack_dlpack", unpack_dlpack<>);
  module.def("unpack_dlpack", unpack_dlpack<nb::ro>);

  nb::object untracked = base_class("peerlane._native.Untracked", {}, Py_tp_new, new_untracked);
  module.attr("Untracked") = untracked;
  module.attr("BufferExporter") =
      base_class("peerlane._native.BufferExporter", untracked, Py_bf_getbuffer, get_buffer);
}

}  // namespace peerlane

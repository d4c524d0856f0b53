#include "trees.hpp"

#include <algorithm>
#include <cstring>

namespace peerlane {
namespace {

// A larger array gains more from a block of its own, which its receiver need not copy.
constexpr size_t kLargestArray = 128 << 10, kLargestTree = 512 << 10, kMostNodes = 16 << 10;
constexpr int kDeepest = 32, kMostAxes = 8;

enum class Tag : uint8_t {
  none,
  yes,
  no,
  integer,
  real,
  text,
  bytes,
  list,
  tuple,
  dict,
  scalar,
  array,
  tensor
};

// The start of NumPy's `PyArrayObject`, and the entries of its table of functions. They are part
// of its ABI, and the same in 1.x and 2.x.
struct NumpyArray {
  PyObject_HEAD char* data;
  int axes;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
  int flags;
};
constexpr int kArrayTypeEntry = 2, kScalarEntry = 60, kNewArrayEntry = 94, kContiguous = 1;
using NewArray = PyObject*(PyObject* type, PyObject* dtype, int axes, const Py_ssize_t* shape,
                           const Py_ssize_t* strides, void* data, int flags, PyObject* like);
using NewScalar = PyObject*(const void* data, PyObject* dtype, PyObject* base);

// What `_channels/trees.py` has said. It lives as long as the process.
struct Types {
  struct Element {
    PyObject *dtype, *scalar;
    size_t size;
  };
  std::vector<Element> elements;
  PyObject* array;
  NewArray* new_array;
  NewScalar* new_scalar;
  nb::handle module;
}* types;

nb::object checked(PyObject* made) {
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

template <class... Arguments>
nb::object call(const char* function, Arguments... arguments) {
  nb::object result;
  surviving_shutdown([&] { result = types->module.attr(function)(arguments...); });
  return result;
}

class Encoder {
 public:
  explicit Encoder(std::string& bytes) : bytes_(bytes) {}

  // Pickle keeps an object that is there twice as one, so such a message is left to it.
  bool encode(PyObject* message) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(message)) == types->array)
      return false;  // it has a way of its own
    if (!add(message, 0)) return false;
    std::ranges::sort(mutables_);
    return std::ranges::adjacent_find(mutables_) == mutables_.end();
  }

 private:
  bool add(PyObject* thing, int depth) {
    if (++nodes_ > kMostNodes) return false;
    PyTypeObject* type = Py_TYPE(thing);
    if (type == &PyUnicode_Type) {
      Py_ssize_t size;
      const char* text = PyUnicode_AsUTF8AndSize(thing, &size);
      if (!text) PyErr_Clear();  // it has a lone surrogate
      return text && add_sized(Tag::text, text, size);
    }
    if (type == &PyFloat_Type) return put(Tag::real, PyFloat_AsDouble(thing));
    if (type == &PyLong_Type) {
      int overflows;
      int64_t number = PyLong_AsLongLongAndOverflow(thing, &overflows);
      return !overflows && put(Tag::integer, number);
    }
    if (thing == Py_None) return put(Tag::none);
    if (type == &PyBool_Type) return put(thing == Py_True ? Tag::yes : Tag::no);
    if (type == &PyBytes_Type)
      return add_sized(Tag::bytes, PyBytes_AsString(thing), PyBytes_Size(thing));

    nb::object kept = nb::borrow(thing);  // a call into Python may let others change the message
    if (type == &PyTuple_Type)
      return add_items(Tag::tuple, thing, PyTuple_Size, PyTuple_GetItem, depth);
    bool is_array = reinterpret_cast<PyObject*>(type) == types->array;
    if (type == &PyList_Type || type == &PyDict_Type || is_array) mutables_.push_back(thing);
    if (type == &PyList_Type)
      return add_items(Tag::list, thing, PyList_Size, PyList_GetItem, depth);
    if (type == &PyDict_Type) return add_dict(thing, depth);
    if (is_array) return add_array(*reinterpret_cast<NumpyArray*>(thing));
    return add_other(thing);
  }

  bool add_items(Tag tag, PyObject* items, auto size_of, auto item_of, int depth) {
    Py_ssize_t size = size_of(items);
    if (!open(tag, size, depth)) return false;
    for (Py_ssize_t i = 0; i < size; ++i)
      if (size_of(items) != size || !add(item_of(items, i), depth + 1)) return false;
    return true;
  }

  bool add_dict(PyObject* dict, int depth) {
    Py_ssize_t left = PyDict_Size(dict), position = 0;
    if (!open(Tag::dict, left, depth)) return false;
    for (PyObject *key, *value; PyDict_Next(dict, &position, &key, &value); --left) {
      nb::object kept = nb::borrow(value);
      if (!add(key, depth + 1) || !add(value, depth + 1)) return false;
    }
    return left == 0;
  }

  bool add_array(NumpyArray& array) {
    auto found = std::ranges::find(types->elements, array.dtype, &Types::Element::dtype);
    size_t element = found - types->elements.begin();
    // An array that has been unpickled has a copy of its type.
    if (found == types->elements.end() &&
        !nb::try_cast(call("number_of", nb::handle(array.dtype)), element))
      return false;
    return (array.flags & kContiguous) &&
           add_elements(Tag::array, element, array.data, {array.shape, size_t(array.axes)});
  }

  bool add_other(PyObject* thing) {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(thing));
    auto found = std::ranges::find(types->elements, type, &Types::Element::scalar);
    if (found != types->elements.end()) {
      Py_buffer buffer;
      if (PyObject_GetBuffer(thing, &buffer, PyBUF_SIMPLE) != 0) throw nb::python_error();
      alignas(16) char value[16];
      std::memcpy(value, buffer.buf, found->size);
      PyBuffer_Release(&buffer);
      put(Tag::scalar, uint8_t(found - types->elements.begin()));
      return append(value, found->size);
    }
    nb::object described = call("describe_tensor", nb::handle(thing));
    if (described.is_none()) return false;
    mutables_.push_back(thing);
    auto sizes = nb::borrow<nb::tuple>(described[2]);
    Py_ssize_t shape[kMostAxes];
    if (sizes.size() > kMostAxes) return false;
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      shape[axis] = nb::cast<Py_ssize_t>(sizes[axis]);
    auto data = reinterpret_cast<const char*>(nb::cast<Address>(described[1]));
    return add_elements(Tag::tensor, nb::cast<size_t>(described[0]), data, {shape, sizes.size()});
  }

  // Memory that a transfer is writing, or that has replicas, is for the scheduler to read.
  bool add_elements(Tag tag, size_t element, const char* data, std::span<const Py_ssize_t> shape) {
    size_t size = types->elements[element].size;
    for (Py_ssize_t extent : shape) size *= extent;
    auto start = reinterpret_cast<Address>(data);
    if (shape.size() > kMostAxes || size > kLargestArray || is_tracking() ||
        !hazard_tracker().is_unclaimed({start, start + size}, {}))
      return false;
    put(tag, uint8_t(element), uint8_t(shape.size()));
    return append(shape.data(), shape.size_bytes()) && append(data, size);
  }

  bool is_tracking() {
    static PyObject* tracking = nb::object(types->module.attr("tracking")).release().ptr();
    static PyObject* observer = PyUnicode_InternFromString("observer");
    if (!has_asked_) is_tracking_ = !nb::getattr(tracking, observer).is_none(), has_asked_ = true;
    return is_tracking_;
  }

  bool open(Tag tag, size_t size, int depth) {
    return depth < kDeepest && nodes_ + size <= kMostNodes && put(tag, uint32_t(size));
  }

  bool add_sized(Tag tag, const char* data, size_t size) {
    return put(tag, uint32_t(size)) && append(data, size);
  }

  template <class... Values>
  bool put(Values... values) {
    char joined[(sizeof values + ...)], *next = joined;
    ((std::memcpy(next, &values, sizeof values), next += sizeof values), ...);
    bytes_.append(joined, sizeof joined);
    return true;
  }

  bool append(const void* data, size_t size) {
    if (bytes_.size() + size > kLargestTree) return false;
    if (size > 0) bytes_.append(static_cast<const char*>(data), size);
    return true;
  }

  std::string& bytes_;
  std::vector<PyObject*> mutables_;
  size_t nodes_ = 0;
  bool has_asked_ = false, is_tracking_ = false;
};

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  nb::object decode() {
    nb::object message = next(0);
    require(rest_.empty());
    return message;
  }

 private:
  nb::object next(int depth) {
    require(depth <= kDeepest);
    switch (Tag tag = read<Tag>()) {
      case Tag::none:
        return nb::none();
      case Tag::yes:
      case Tag::no:
        return nb::bool_(tag == Tag::yes);
      case Tag::integer:
        return checked(PyLong_FromLongLong(read<int64_t>()));
      case Tag::real:
        return checked(PyFloat_FromDouble(read<double>()));
      case Tag::text:
      case Tag::bytes: {
        size_t size = count();
        auto make = tag == Tag::text ? PyUnicode_FromStringAndSize : PyBytes_FromStringAndSize;
        return checked(make(take(size), size));
      }
      case Tag::list:
        return items(PyList_New, PyList_SetItem, depth);
      case Tag::tuple:
        return items(PyTuple_New, PyTuple_SetItem, depth);
      case Tag::dict:
        return dict(depth);
      case Tag::scalar: {
        const Types::Element& type = types->elements[element()];
        alignas(16) char value[16];
        std::memcpy(value, take(type.size), type.size);
        return checked(types->new_scalar(value, type.dtype, nullptr));
      }
      case Tag::array:
        return array(element());
      case Tag::tensor: {
        size_t number = element();
        return call("tensor_of", array(number), number);
      }
    }
    require(false);
    return {};
  }

  // The items come first: the garbage collector would show others a tuple that is not filled yet.
  nb::object items(auto make, auto set, int depth) {
    std::vector<nb::object> items(count());
    for (nb::object& item : items) item = next(depth + 1);
    nb::object made = checked(make(items.size()));
    for (size_t i = 0; i < items.size(); ++i) set(made.ptr(), i, items[i].release().ptr());
    return made;
  }

  nb::object dict(int depth) {
    nb::object made = checked(PyDict_New());
    for (size_t left = count(); left > 0; --left) {
      nb::object key = next(depth + 1), value = next(depth + 1);
      if (PyDict_SetItem(made.ptr(), key.ptr(), value.ptr()) != 0) throw nb::python_error();
    }
    return made;
  }

  nb::object array(size_t element) {
    const Types::Element& type = types->elements[element];
    Py_ssize_t shape[kMostAxes];
    size_t axes = read<uint8_t>(), size = type.size;
    require(axes <= kMostAxes);
    for (Py_ssize_t& extent : std::span(shape, axes))
      extent = read<Py_ssize_t>(), require(!__builtin_mul_overflow(size, extent, &size));
    const char* data = take(size);
    Py_INCREF(type.dtype);  // the array takes this reference
    nb::object made = checked(
        types->new_array(types->array, type.dtype, axes, shape, nullptr, nullptr, 0, nullptr));
    std::memcpy(reinterpret_cast<NumpyArray*>(made.ptr())->data, data, size);
    return made;
  }

  size_t element() {
    size_t number = read<uint8_t>();
    require(number < types->elements.size());
    return number;
  }

  size_t count() {
    size_t count = read<uint32_t>();
    require(count <= rest_.size());
    return count;
  }

  template <class Value>
  Value read() {
    Value value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }

  const char* take(size_t size) {
    require(size <= rest_.size());
    const char* start = rest_.data();
    rest_.remove_prefix(size);
    return start;
  }

  static void require(bool holds) {
    if (holds) [[likely]]
      return;
    PyErr_SetString(nb::module_::import_("peerlane._errors").attr("TransferError").ptr(),
                    "a message is damaged, and is dropped");
    throw nb::python_error();
  }

  std::string_view rest_;
};

}  // namespace

bool encode_tree(nb::handle message, std::string& bytes) {
  return Encoder(bytes).encode(message.ptr());
}

nb::object decode_tree(std::string_view bytes) { return Decoder(bytes).decode(); }

void bind_trees(nb::module_& module) {
  module.def("set_tree_types", [](nb::object helpers, nb::handle functions) {
    auto table = static_cast<void**>(PyCapsule_GetPointer(functions.ptr(), nullptr));
    if (!table) throw nb::python_error();
    types = new Types{{},
                      static_cast<PyObject*>(table[kArrayTypeEntry]),
                      reinterpret_cast<NewArray*>(table[kNewArrayEntry]),
                      reinterpret_cast<NewScalar*>(table[kScalarEntry]),
                      helpers.release()};
    for (nb::handle dtype : types->module.attr("DTYPES"))
      types->elements.push_back({dtype.inc_ref().ptr(),
                                 nb::object(dtype.attr("type")).release().ptr(),
                                 nb::cast<size_t>(dtype.attr("itemsize"))});
  });
  module.def(
      "encode_tree",
      [](nb::handle message) -> nb::object {
        std::string bytes;
        if (!encode_tree(message, bytes)) return nb::none();
        return nb::bytes(bytes.data(), bytes.size());
      },
      "message"_a.none());
  module.def("decode_tree",
             [](nb::bytes bytes) { return decode_tree({bytes.c_str(), bytes.size()}); });
}

}  // namespace peerlane

// Deltas of many stretches in one call, without the GIL.
#include <nanobind/ndarray.h>

#include "bindings.hpp"
#include "delta.hpp"

namespace peerlane {
namespace {

template <class Number>
using Table = nb::ndarray<Number, nb::shape<-1, 5>, nb::c_contig>;

char* pointer(int64_t address) { return reinterpret_cast<char*>(address); }

// Each row is an old and a new address, a size, a width, and the most that its code may take. That
// becomes the code's length, or -1 if it was too little. The codes follow each other.
void encode_deltas(Table<int64_t> rows, Address codes) {
  without_gil([&] {
    for (int64_t* row = rows.data(); row < rows.data() + rows.size(); row += 5) {
      std::span room(pointer(codes), row[4]);
      auto length = encode_delta(pointer(row[0]), pointer(row[1]), row[2], row[3], room);
      row[4] = length ? static_cast<int64_t>(*length) : -1;
      codes += length.value_or(0);
    }
  });
}

// Each row is a code's address, an array's address, its size, a width, and the code's length.
bool apply_deltas(Table<const int64_t> rows) {
  return without_gil([&] {
    for (const int64_t* row = rows.data(); row < rows.data() + rows.size(); row += 5)
      if (!apply_delta({pointer(row[0]), size_t(row[4])}, pointer(row[1]), row[2], row[3]))
        return false;
    return true;
  });
}

}  // namespace

void bind_deltas(nb::module_& module) {
  module.def("encode_deltas", encode_deltas, "rows"_a.noconvert(), "codes"_a);
  module.def("apply_deltas", apply_deltas);
}

}  // namespace peerlane

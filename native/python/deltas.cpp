// Deltas of many chunks in one call, without the GIL.
#include <nanobind/ndarray.h>

#include <cstring>

#include "bindings.hpp"
#include "copy/delta.hpp"
#include "runtime/threads.hpp"

namespace peerlane {
namespace {

template <class Number>
using Table = nb::ndarray<Number, nb::shape<-1, 5>, nb::c_contig>;

char* pointer(int64_t address) { return reinterpret_cast<char*>(address); }

// Each row is an old and a new address, a size, a width, and the most that its code may take. That
// becomes the code's length, or -1 if it was too little. The codes follow each other.
void encode_deltas(Table<int64_t> table, Address codes, size_t threads) {
  without_gil([&, rows = table.view()] {
    std::vector<char*> rooms{pointer(codes)};
    for (size_t i = 0; i < rows.shape(0); ++i) rooms.push_back(rooms.back() + rows(i, 4));
    share_out("peerlane-delta", rows.shape(0), threads, [&](size_t i) {
      int64_t* row = &rows(i, 0);
      std::span room(rooms[i], rooms[i + 1]);
      auto length = encode_delta(pointer(row[0]), pointer(row[1]), row[2], row[3], room);
      row[4] = length ? static_cast<int64_t>(*length) : -1;
    });
    char* end = pointer(codes);
    for (size_t i = 0; i < rows.shape(0); ++i)
      if (rows(i, 4) > 0) std::memmove(end, rooms[i], rows(i, 4)), end += rows(i, 4);
  });
}

// Each row is a code's address, an array's address, its size, a width, and the code's length.
bool apply_deltas(Table<const int64_t> table, size_t threads) {
  return without_gil([&, rows = table.view()] {
    std::atomic<bool> all_fit = true;
    share_out("peerlane-delta", rows.shape(0), threads, [&](size_t i) {
      const int64_t* row = &rows(i, 0);
      if (!apply_delta({pointer(row[0]), size_t(row[4])}, pointer(row[1]), row[2], row[3]))
        all_fit = false;
    });
    return all_fit.load();
  });
}

}  // namespace

void bind_deltas(nb::module_& module) {
  module.def("encode_deltas", encode_deltas, "rows"_a.noconvert(), "codes"_a, "threads"_a = 1);
  module.def("apply_deltas", apply_deltas, "rows"_a, "threads"_a = 1);
}

}  // namespace peerlane

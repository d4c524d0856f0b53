// Casts of many runs in one call, without the GIL.
#include <nanobind/ndarray.h>

#include "bindings.hpp"
#include "copy/cast.hpp"
#include "copy/nontemporal.hpp"
#include "runtime/threads.hpp"

namespace peerlane {
namespace {

using Column = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig>;

constexpr int64_t kChunk = 128 << 10;  // the elements that a thread takes at a time

// Threads share the elements and not the runs, which may be very long or very short.
void cast(Column sources, Column targets, Column counts, Floating source_type, Floating target_type,
          size_t threads, bool bypass_cache, bool portable) {
  Cast kernel = cast_between(source_type, target_type, portable);
  without_gil([&] {
    std::vector<int64_t> starts{0};
    for (size_t run = 0; run < counts.size(); ++run) starts.push_back(starts.back() + counts(run));
    share_out("peerlane-cast", (starts.back() + kChunk - 1) / kChunk, threads, [&](size_t nth) {
      int64_t next = nth * kChunk, end = std::min(next + kChunk, starts.back());
      size_t run = std::ranges::upper_bound(starts, next) - starts.begin() - 1;
      for (; next < end; next = starts[++run]) {
        int64_t skipped = next - starts[run];
        kernel(reinterpret_cast<char*>(targets(run) + skipped * size_of(target_type)),
               reinterpret_cast<char*>(sources(run) + skipped * size_of(source_type)),
               std::min(end, starts[run + 1]) - next, bypass_cache);
      }
      if (bypass_cache) stream_fence();
    });
  });
}

}  // namespace

void bind_casts(nb::module_& module) {
  nb::enum_<Floating>(module, "Floating")
      .value("FLOAT32", Floating::float32)
      .value("BFLOAT16", Floating::bfloat16)
      .value("FLOAT16", Floating::float16);
  module.def("cast", cast, "sources"_a, "targets"_a, "counts"_a, "source_type"_a, "target_type"_a,
             "threads"_a, "bypass_cache"_a, "portable"_a = false);
}

}  // namespace peerlane

// The two GPU kernels. `make ptx` compiles them into the package.
//
// The stand-in driver compiles this file for the host, and runs its threads one at a time. So they
// use no shared memory, barrier or warp call, and reach memory only by `load` and `store`.
#include "kernels/parameters.hpp"

namespace peerlane::kernels {

struct alignas(kWidest) Vector {
  unsigned words[kWidest / sizeof(unsigned)];
};

#ifdef __CUDACC__
template <class T>
T* in_global_memory(Number address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

template <class T>
T load(Number address) {
  return *in_global_memory<T>(address);
}

template <class T>
void store(Number address, T value) {
  *in_global_memory<T>(address) = value;
}
#endif

inline unsigned thread_number() { return blockIdx.x * kBlockThreads + threadIdx.x; }
inline unsigned thread_count() { return gridDim.x * kBlockThreads; }

// Calls `use` with a value of the type that has `width` bytes.
template <class Use>
void with_type_of_width(unsigned width, Use use) {
  if (width == 16) return use(Vector{});
  if (width == 8) return use(Number{});
  if (width == 4) return use(unsigned{});
  if (width == 2) return use(static_cast<unsigned short>(0));
  return use(static_cast<unsigned char>(0));
}

// --- A table of runs ---

// Neighbouring threads take neighbouring values, so that their accesses coalesce.
template <class T, unsigned kAtOnce>
void copy_values(Number to, Number from, unsigned count, unsigned lane, unsigned group) {
#pragma unroll 1
  for (unsigned first = lane; first < count; first += kAtOnce * group) {
    T values[kAtOnce];
    for (unsigned k = 0, i = first; k < kAtOnce; ++k, i += group)
      if (i < count) values[k] = load<T>(from + i * sizeof(T));
    for (unsigned k = 0, i = first; k < kAtOnce; ++k, i += group)
      if (i < count) store(to + i * sizeof(T), values[k]);
  }
}

// Copies single bytes up to the first address at which both ends are aligned, and after the last.
inline void copy_run(TableEntry run, unsigned lane, unsigned group) {
  unsigned size = run.size, distance = (run.target - run.source) | kWidest;
  unsigned width = distance & -distance, head = -run.target & (width - 1);
  if (head > size) head = size;
  unsigned body = (size - head) & -width, tail = head + body;
  copy_values<unsigned char, 1>(run.target, run.source, head, lane, group);
  copy_values<unsigned char, 1>(run.target + tail, run.source + tail, size - tail, lane, group);
  with_type_of_width(width, [&](auto value) {
    Number to = run.target + head, from = run.source + head;
    copy_values<decltype(value), kInFlight>(to, from, body / sizeof value, lane, group);
  });
}

// Past the table's end, it returns an empty run.
inline TableEntry entry_at(const RunsParameters& runs, unsigned index) {
  if (index >= runs.count) return {};
  Number at = runs.table + index * sizeof(TableEntry);
  return {load<Number>(at), load<Number>(at + 8), load<Number>(at + 16)};
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) copy_runs(const RunsParameters runs) {
  unsigned lane = thread_number() % runs.group, groups = thread_count() / runs.group;
  unsigned index = thread_number() / runs.group;
  for (TableEntry run = entry_at(runs, index); index < runs.count; index += groups) {
    TableEntry next = entry_at(runs, index + groups);  // early, since the table is on the host
    copy_run(run, lane, runs.group);
    run = next;
  }
}

// --- Two strided arrays ---

inline Number address_of(const StridedArray& array, Number index) {
  Number address = array.address, rest = array.first + index;
#pragma unroll 1
  for (unsigned axis = 0; axis + 1 < array.rank; ++axis) {
    Number outer = rest / array.axes[axis].extent;
    address += (rest - outer * array.axes[axis].extent) * array.axes[axis].stride;
    rest = outer;
  }
  return address + rest * array.axes[array.rank - 1].stride;
}

// Calls `use(k, address, value)` for each of the vectors that a thread moves at once, where the
// type of `value` has the array's width.
template <class Use>
void for_each_vector(const StridedArray& array, Number first, Number count, Use use) {
  Number addresses[kInFlight], threads = thread_count();
#pragma unroll
  for (unsigned k = 0; k < kInFlight; ++k) addresses[k] = address_of(array, first + k * threads);
  with_type_of_width(array.width, [&](auto value) {
#pragma unroll
    for (unsigned k = 0; k < kInFlight; ++k)
      if (first + k * threads < count) use(k, addresses[k], value);
  });
}

// Each end has its own width, so the dense end of a transpose gets wide, coalesced accesses.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    copy_strided(const StridedParameters copy) {
  for (Number first = thread_number(); first < copy.count; first += kInFlight * thread_count()) {
    Vector vectors[kInFlight];
    for_each_vector(copy.source, first, copy.count, [&](unsigned k, Number from, auto value) {
      decltype(value) values[kWidest / sizeof value];
      memset(values, 0, kWidest);  // GCC 12 crashes on an initializer here
      for (unsigned i = 0; i < kWidest / sizeof value; ++i, from += copy.source.step)
        if (i == 0 || i * sizeof value < copy.vector_size) values[i] = load<decltype(value)>(from);
      memcpy(&vectors[k], values, kWidest);
    });
    for_each_vector(copy.target, first, copy.count, [&](unsigned k, Number to, auto value) {
      decltype(value) values[kWidest / sizeof value];
      memcpy(values, &vectors[k], kWidest);
      for (unsigned i = 0; i < kWidest / sizeof value; ++i, to += copy.target.step)
        if (i == 0 || i * sizeof value < copy.vector_size) store(to, values[i]);
    });
  }
}

}  // namespace peerlane::kernels

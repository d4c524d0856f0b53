#include "cuda/kernels.hpp"

#include <bit>
#include <cstring>

namespace peerlane::cuda {
namespace {

using namespace kernels;

// A warp copies an entry alone, so a long run is cut into several.
constexpr size_t kLongestEntry = 8 << 10;

void launch_kernel(const Kernel& kernel, Handle stream, size_t threads, void* parameters) {
  size_t blocks = std::min<size_t>((threads - 1) / kBlockThreads + 1, kernel.most_blocks);
  check(driver.launch_kernel(kernel.function, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream,
                             &parameters, nullptr));
}

// The widest access whose size divides all the numbers that have been ORed into `bits`.
size_t alignment_of(size_t bits) { return size_t{1} << std::countr_zero(bits | kWidest); }

// One end of a strided copy of `size` bytes.
class StridedEnd {
 public:
  StridedEnd(Place place, size_t size)
      : strides_(place.layout.strides(place.offset, size)), bounds_(strides_.offset | size) {}

  size_t widest_access() const {
    size_t bits = strides_.address | strides_.run | bounds_;
    for (Axis axis : strides_.axes) bits |= axis.stride;
    return alignment_of(bits);
  }

  // A vector stays within the innermost axis, so that its accesses are evenly spaced.
  size_t longest_vector() const {
    size_t width = widest_access();
    return alignment_of(in_values_of(width).axes[0].extent * width | bounds_);
  }

  StridedArray in_vectors_of(size_t vector_size) const {
    StridedArray array = in_values_of(std::min(widest_access(), vector_size));
    unsigned values = vector_size / array.width;
    array.first = strides_.offset / vector_size, array.step = array.axes[0].stride;
    array.axes[0].extent /= values, array.axes[0].stride *= values;
    return array;
  }

 private:
  StridedArray in_values_of(unsigned width) const {
    StridedArray array{.address = strides_.address, .width = width};
    if (strides_.run > width || strides_.axes.empty())
      array.axes[array.rank++] = {strides_.run / width, width};
    for (auto [extent, stride] : strides_.axes)
      array.axes[array.rank++] = {static_cast<Number>(extent), stride};
    return array;
  }

  Strides strides_;
  size_t bounds_;  // where the copy starts and ends, which no access may straddle
};

}  // namespace

void RunTable::add(Place target, Place source, size_t size) {
  size_ += size;
  for_each_row(target, source, size, [&](Row to, Row from, size_t count) {
    for (size_t i = 0; i < count; ++i)
      add_run(to.address + i * to.stride, from.address + i * from.stride, to.width);
  });
}

void RunTable::add_run(Address to, Address from, size_t size) {
  if (!entries_.empty())
    if (TableEntry last = entries_.back();
        to == last.target + last.size && from == last.source + last.size) {
      to = last.target, from = last.source, size += last.size;
      entries_.pop_back();
    }
  for (size_t done = 0; done < size; done += kLongestEntry)
    entries_.push_back({to + done, from + done, std::min(kLongestEntry, size - done)});
}

void RunTable::launch(const Kernel& kernel, Handle stream, Address memory) const {
  std::memcpy(reinterpret_cast<void*>(memory), entries_.data(), nbytes());
  size_t count = entries_.size();
  size_t group = std::min<size_t>(std::bit_ceil(size_ / count / kWidest), kWarpThreads);
  RunsParameters runs{memory, static_cast<unsigned>(count), static_cast<unsigned>(group)};
  launch_kernel(kernel, stream, count * group, &runs);
}

void launch_strided(const Kernel& kernel, Handle stream, Place target, Place source, size_t size) {
  StridedEnd to(target, size), from(source, size);
  // A vector that neither end can move in one access would only keep accesses from coalescing.
  unsigned vector_size = std::min({std::max(to.widest_access(), from.widest_access()),
                                   to.longest_vector(), from.longest_vector()});
  StridedParameters copy{to.in_vectors_of(vector_size), from.in_vectors_of(vector_size),
                         size / vector_size, vector_size};
  launch_kernel(kernel, stream, (copy.count - 1) / kInFlight + 1, &copy);
}

}  // namespace peerlane::cuda

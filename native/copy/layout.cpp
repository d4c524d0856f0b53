#include "copy/layout.hpp"

#include <algorithm>

namespace peerlane {

Range hull_of(Address address, size_t itemsize, std::span<const Axis> axes) {
  Range hull{address, address + itemsize};
  for (auto [extent, stride] : axes) {
    if (extent == 0) return {address, address};
    (stride < 0 ? hull.begin : hull.end) += (extent - 1) * stride;
  }
  return hull;
}

Layout::Layout(Address address, size_t itemsize, std::span<const Axis> axes, File file,
               size_t first)
    : address_(address),
      run_(itemsize),
      hull_(hull_of(address, itemsize, axes)),
      skipped_(first * itemsize),
      file_(file) {
  for (size_t i = axes.size(); i-- > 0;) add_outer_axis(axes[i]);
}

Layout::Layout(Address address, size_t itemsize, std::span<const Axis> axes, File file, size_t axis,
               BlockList blocks)
    : address_(address),
      run_(itemsize),
      hull_(hull_of(address, itemsize, axes)),
      blocks_(std::move(blocks)),
      block_stride_(axes[axis].stride),
      file_(file) {
  for (size_t i = axes.size(); i-- > 0;)
    if (i != axis) add_outer_axis(axes[i]);
}

Layout::Layout(RunList runs, File file)
    : address_(runs->front().address),
      run_(runs->back().end / runs->size()),
      hull_{address_, address_},
      runs_(std::move(runs)),
      file_(file) {
  for (size_t start = 0; auto [address, end] : *runs_) {
    hull_ = {std::min(hull_.begin, address), std::max(hull_.end, address + end - start)};
    start = end;
  }
}

void Layout::add_outer_axis(Axis axis) {
  if (axis.extent == 1) return;
  if (axes_.empty() && axis.stride == static_cast<int64_t>(run_))
    run_ *= axis.extent;
  else if (!axes_.empty() && axis.stride == axes_.back().extent * axes_.back().stride)
    axes_.back().extent *= axis.extent;
  else
    axes_.push_back(axis);
}

Row Layout::at(size_t offset) const {
  offset += skipped_;
  if (contiguous()) return {address_ + offset, run_ - offset, 1, 0};
  if (runs_) {
    auto run = std::ranges::upper_bound(*runs_, offset, {}, &Run::end);
    size_t start = run == runs_->begin() ? 0 : run[-1].end;
    return {run->address + offset - start, run->end - offset, 1, 0};
  }
  size_t index = offset / run_, within = offset % run_;
  Row row{address_ + within, run_ - within, 1, 0};
  if (within == 0 && !axes_.empty()) {
    row.count = axes_[0].extent - index % axes_[0].extent;
    row.stride = axes_[0].stride;
  }
  for (auto [extent, stride] : axes_) {
    row.address += index % extent * stride;
    index /= extent;
  }
  if (blocks_) row.address += (*blocks_)[index] * block_stride_;
  return row;
}

Strides Layout::strides(size_t offset, size_t size) const {
  if (contiguous()) return {address_ + skipped_ + offset, size, {}, 0};
  return {address_, run_, axes_, skipped_ + offset};
}

Range Layout::hull(size_t size) const {
  return contiguous() ? Range{address_ + skipped_, address_ + skipped_ + size} : hull_;
}

bool Layout::exact(size_t size) const {
  // Otherwise listing the runs would cost far more than copying them.
  constexpr size_t kLongRun = 1024, kFewRuns = 1024;
  return axes_.empty() || run_ >= kLongRun || size / run_ <= kFewRuns;
}

void Layout::append_ranges(size_t size, std::vector<Range>& ranges) const {
  if (!exact(size)) return ranges.push_back(hull_);
  for (size_t offset = 0; offset < size;) {
    Row row = at(offset);
    size_t width = std::min(row.width, size - offset);
    if (offset > 0 && ranges.back().end == row.address)
      ranges.back().end += width;
    else
      ranges.push_back({row.address, row.address + width});
    offset += width;
  }
}

}  // namespace peerlane

// Where the bytes of one end of a copy lie, in the order in which they are copied.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace peerlane {

using Address = std::uintptr_t;

struct Range {
  Address begin = 0, end = 0;
  size_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

inline bool overlap(Range a, Range b) { return a.begin < b.end && b.begin < a.end; }

struct Axis {
  int64_t extent, stride;  // the stride is in bytes
  bool operator==(const Axis&) const = default;
};

// The file behind a mapping: its first byte is mapped at `base`.
struct File {
  int fd = -1;
  Address base = 0;
  explicit operator bool() const { return fd >= 0; }
  bool operator==(const File&) const = default;
};

// `count` runs of `width` bytes, `stride` apart.
struct Row {
  Address address;
  size_t width, count;
  int64_t stride;
};

using BlockList = std::shared_ptr<const std::vector<int64_t>>;

// One of several runs that lie anywhere. In the sequence of their bytes, it ends at `end`.
struct Run {
  Address address;
  size_t end;
};
using RunList = std::shared_ptr<const std::vector<Run>>;

// Runs of one length along some axes, innermost first, from the byte at `offset` in their sequence.
struct Strides {
  Address address;
  size_t run;
  std::span<const Axis> axes;
  size_t offset;
};

// A contiguous, strided or block-listed array, or a list of runs, seen as one sequence of bytes.
class Layout {
 public:
  Layout(Address address, size_t size)
      : address_(address), run_(size), hull_{address, address + size} {}
  // The array's elements in C order, from element `first` on.
  Layout(Address address, size_t itemsize, std::span<const Axis> axes, File file, size_t first);
  // The slices `blocks` along `axis`, one after another.
  Layout(Address address, size_t itemsize, std::span<const Axis> axes, File file, size_t axis,
         BlockList blocks);
  // At least one run, and none empty.
  explicit Layout(RunList runs, File file = {});

  bool operator==(const Layout&) const = default;
  bool contiguous() const { return axes_.empty() && !blocks_ && !runs_; }
  bool spans_allocations() const { return runs_ != nullptr; }
  size_t run() const { return run_; }
  const File& file() const { return file_; }
  // The bytes from `offset` on, as far as one row describes them.
  Row at(size_t offset) const;
  // Describes `size` bytes from `offset` on. It must not be a list of blocks or runs.
  Strides strides(size_t offset, size_t size) const;
  // A range that holds the first `size` bytes; exact if contiguous.
  Range hull(size_t size) const;
  // False where the runs are so many and short that `append_ranges` gives the hull instead.
  bool exact(size_t size) const;
  void append_ranges(size_t size, std::vector<Range>& ranges) const;

 private:
  void add_outer_axis(Axis axis);

  Address address_;
  size_t run_;              // bytes that are adjacent in memory; of a list, their mean
  Range hull_;              // of the whole array
  std::vector<Axis> axes_;  // around the runs, innermost first
  BlockList blocks_;        // around the axes
  RunList runs_;            // instead of axes and blocks
  int64_t block_stride_ = 0;
  size_t skipped_ = 0;
  File file_;
};

struct Place {
  const Layout& layout;
  size_t offset;
};

// Cuts a copy into pairs of rows of one width, and calls `visit(to, from, count)` for each.
template <class Visit>
void for_each_row(Place target, Place source, size_t size, Visit visit) {
  auto narrowed = [](Row row, size_t width) {
    if (row.width == width) return row;
    return Row{row.address, width, row.width / width, static_cast<int64_t>(width)};
  };
  for (size_t done = 0; done < size;) {
    Row to = target.layout.at(target.offset + done), from = source.layout.at(source.offset + done);
    size_t width = std::min({to.width, from.width, size - done});
    to = narrowed(to, width), from = narrowed(from, width);
    size_t count = std::min({to.count, from.count, (size - done) / width});
    visit(to, from, count);
    done += count * width;
  }
}

// The lowest to the highest byte of a strided array.
Range hull_of(Address address, size_t itemsize, std::span<const Axis> axes);

}  // namespace peerlane

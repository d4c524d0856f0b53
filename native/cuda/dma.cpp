#include "cuda/dma.hpp"

#include <climits>

namespace peerlane::cuda {
namespace {

// The driver turns down some shapes and kinds of memory, which plain copies can still move.
bool accepted(Result result) {
  if (result != kInvalidValue && result != kNotSupported) check(result);
  return result == kSuccess;
}

// Sends long rows as pitched copies. It merges the other runs, and sends them in batches.
// Without a stream, it only counts the calls that it would make.
class Enqueuer {
 public:
  Enqueuer(Link link, bool shut_to_peers, Handle stream)
      : link_(link),
        batches_(link.worker().takes_batches && driver.copy_batch_12 &&
                 !(shut_to_peers && link.joins_peers())),
        stream_(stream) {}

  // Returns the number of calls.
  size_t copy(Place target, Place source, size_t size) {
    // The driver refuses a copy that crosses from one allocation into its neighbour.
    merges_ = !target.layout.spans_allocations() && !source.layout.spans_allocations();
    for_each_row(target, source, size, [&](Row to, Row from, size_t n) { add(to, from, n); });
    flush();
    return calls_;
  }

 private:
  // Counts a call, and returns whether that is all there is to do.
  bool only_counts() { return ++calls_, !stream_; }

  void add(Row to, Row from, size_t count) {
    constexpr size_t kLongRow = 16;
    if (count >= kLongRow && send_pitched(to, from, count)) return;
    for (size_t i = 0; i < count; ++i)
      add_run(to.address + i * to.stride, from.address + i * from.stride, to.width);
  }

  void flush() {
    if (sizes_.size() < 2 || !send_batch())
      for (size_t i = 0; i < sizes_.size(); ++i) send(to_[i], from_[i], sizes_[i]);
    to_.clear(), from_.clear(), sizes_.clear();
  }

  void add_run(Address to, Address from, size_t size) {
    constexpr size_t kLongestBatch = 8192;
    if (merges_ && !sizes_.empty() && to == to_.back() + sizes_.back() &&
        from == from_.back() + sizes_.back()) {
      sizes_.back() += size;
      return;
    }
    if (sizes_.size() == kLongestBatch) flush();
    to_.push_back(to), from_.push_back(from), sizes_.push_back(size);
  }

  void send(Address to, Address from, size_t size) {
    if (only_counts()) return;
    check(link_.joins_peers() ? driver.copy_peer(to, link_.target->context, from,
                                                 link_.source->context, size, stream_)
                              : driver.copy(to, from, size, stream_));
  }

  bool send_batch() {
    BatchAttributes attributes;
    size_t first = 0, failed;
    auto send_with = [&](auto call, auto... rest) {
      return accepted(call(to_.data(), from_.data(), sizes_.data(), sizes_.size(), &attributes,
                           &first, 1, rest..., stream_));
    };
    if (!batches_) return false;
    if (only_counts()) return true;
    return driver.copy_batch_13 ? send_with(driver.copy_batch_13)
                                : send_with(driver.copy_batch_12, &failed);
  }

  bool send_pitched(Row to, Row from, size_t count) {
    for (Row row : {to, from})
      if (row.stride < static_cast<int64_t>(row.width) || row.stride > INT_MAX) return false;
    if (only_counts()) return true;
    auto end = [&](const Gpu* gpu, Row row) {
      PitchedCopy::End end{.memory = gpu ? kDeviceMemory : kHostMemory,
                           .context = link_.joins_peers() ? gpu->context : nullptr,
                           .pitch = static_cast<size_t>(row.stride),
                           .height = count};
      (gpu ? end.on_device : end.on_host) = row.address;
      return end;
    };
    PitchedCopy copy{end(link_.source, from), end(link_.target, to), to.width, count, 1};
    auto call = link_.joins_peers() ? driver.copy_pitched_peer : driver.copy_pitched;
    return accepted(call(&copy, stream_));
  }

  Link link_;
  bool batches_, merges_ = false;
  Handle stream_;
  size_t calls_ = 0;
  std::vector<Address> to_, from_;
  std::vector<size_t> sizes_;
};

}  // namespace

void make_copy_calls(Link link, bool shut_to_peers, Handle stream, Place target, Place source,
                     size_t size) {
  Enqueuer(link, shut_to_peers, stream).copy(target, source, size);
}

size_t count_copy_calls(Link link, bool shut_to_peers, Place target, Place source, size_t size) {
  return Enqueuer(link, shut_to_peers, nullptr).copy(target, source, size);
}

}  // namespace peerlane::cuda

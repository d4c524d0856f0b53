#include "copy/copy.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "copy/nontemporal.hpp"

namespace peerlane {
namespace {

char* pointer(Address address) { return reinterpret_cast<char*>(address); }

// A width known at compile time turns each memcpy into one load and one store.
template <size_t kWidth>
void copy_narrow(Row to, Row from, size_t count) {
  for (; count > 0; --count, to.address += to.stride, from.address += from.stride)
    std::memcpy(pointer(to.address), pointer(from.address), kWidth);
}

auto narrow_kernel(size_t width) -> void (*)(Row, Row, size_t) {
  switch (width) {
    case 1:
      return copy_narrow<1>;
    case 2:
      return copy_narrow<2>;
    case 4:
      return copy_narrow<4>;
    case 8:
      return copy_narrow<8>;
    case 16:
      return copy_narrow<16>;
    default:
      return nullptr;
  }
}

// Collects runs, and moves neighbours as one.
class RunCopier {
 public:
  RunCopier(File target, File source, bool bypass_cache)
      : target_(target), source_(source), bypass_cache_(bypass_cache) {}

  void add(Address to, Address from, size_t size) {
    if (to != to_ + size_ || from != from_ + size_) {
      flush();
      to_ = to, from_ = from;
    }
    size_ += size;
  }

  Failure finish() {
    flush();
    if (bypass_cache_) stream_fence();
    return failure_;
  }

 private:
  void flush() {
    constexpr size_t kShortestStream = 1024;
    if (size_ == 0) return;
    if (target_ || source_)
      flush_through_file();
    else if (bypass_cache_ && size_ >= kShortestStream)
      stream_copy(pointer(to_), pointer(from_), size_);
    else
      std::memcpy(pointer(to_), pointer(from_), size_);
    size_ = 0;
  }

  void flush_through_file() {
    while (size_ > 0 && !failure_) {
      ssize_t moved = target_ ? pwrite(target_.fd, pointer(from_), size_, to_ - target_.base)
                              : pread(source_.fd, pointer(to_), size_, from_ - source_.base);
      if (moved > 0)
        to_ += moved, from_ += moved, size_ -= moved;
      else if (moved == 0 || errno != EINTR)
        failure_ = {Cause::io, moved == 0 ? ENODATA : errno};
    }
  }

  File target_, source_;
  bool bypass_cache_;
  Address to_ = 0, from_ = 0;
  size_t size_ = 0;
  Failure failure_;
};

}  // namespace

Failure copy(Place target, Place source, size_t size, bool bypass_cache) {
  bool in_memory = !target.layout.file() && !source.layout.file();
  RunCopier runs(target.layout.file(), source.layout.file(), bypass_cache);
  for_each_row(target, source, size, [&](Row to, Row from, size_t count) {
    if (auto kernel = in_memory ? narrow_kernel(to.width) : nullptr) return kernel(to, from, count);
    for (size_t i = 0; i < count; ++i)
      runs.add(to.address + i * to.stride, from.address + i * from.stride, to.width);
  });
  return runs.finish();
}

Failure compare(cuda::Link ends, Place target, Place source, size_t size) try {
  // Each read from a GPU is a round trip; on the host, small steps stay in the cache.
  size_t most = std::min<size_t>(size, ends ? 1 << 20 : 16 << 10);
  auto memory = std::make_unique_for_overwrite<char[]>(2 * most);
  char *landed = memory.get(), *sent = landed + most;
  for (size_t done = 0; done < size; done += most) {
    size_t step = std::min(most, size - done);
    auto gather = [&](char* into, cuda::Gpu* gpu, Place place) {
      auto address = reinterpret_cast<Address>(into);
      place.offset += done;
      if (!gpu) return copy({Layout(address, step), 0}, place, step, false);
      cuda::copy_now({{gpu}}, {{Layout(address, step), 0}, place, step});
      return Failure{};
    };
    if (Failure failure = gather(landed, ends.target, target)) return failure;
    if (Failure failure = gather(sent, ends.source, source)) return failure;
    if (std::memcmp(landed, sent, step) != 0)
      return {Cause::mismatch, 0, done + (std::mismatch(sent, sent + step, landed).first - sent)};
  }
  return {};
} catch (cuda::Error& error) {
  return {Cause::driver, error.code};
} catch (std::bad_alloc&) {
  return {Cause::io, ENOMEM};
}

}  // namespace peerlane

#include "network/registration.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <random>
#include <system_error>
#include <utility>

namespace peerlane::network {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr int kBlank = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

void unmap(Range range) {
  if (range.size() > 0) munmap(pointer(range.begin), range.size());
}

[[noreturn]] void refuse(int error) {
  throw std::system_error(error, std::generic_category(), "mapping it again");
}

// The new mapping lies as the old one does within a huge page, or it could have none.
Range map_again(Range pages) {
  size_t room = pages.size() + kHugePage;
  void* reserved = mmap(nullptr, room, PROT_NONE, kBlank, -1, 0);
  if (reserved == MAP_FAILED) refuse(errno);
  Address first = reinterpret_cast<Address>(reserved);
  Address begin = first + (pages.begin - first) % kHugePage, end = begin + pages.size();
  int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
  if (mremap(pointer(pages.begin), 0, pages.size(), flags, pointer(begin)) == MAP_FAILED) {
    int error = errno;
    unmap({first, first + room});
    refuse(error);
  }
  unmap({first, begin}), unmap({end, first + room});
  madvise(pointer(begin), pages.size(), MADV_DONTFORK);
  return {begin, end};
}

}  // namespace

uint64_t random_number() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1, INT64_MAX)(device);
}

RetiredMappings::~RetiredMappings() { std::ranges::for_each(mappings_, unmap); }

void RetiredMappings::add(Range mapping) {
  void* blank = mmap(pointer(mapping.begin), mapping.size(), PROT_READ | PROT_WRITE,
                     kBlank | MAP_FIXED, -1, 0);
  if (blank != MAP_FAILED) mappings_.push_back(mapping);
}

void RetiredMappings::sweep() {
  for (Range mapping : mappings_) madvise(pointer(mapping.begin), mapping.size(), MADV_DONTNEED);
}

Registration::Registration(Nixl& nixl, RetiredMappings& retired, Range memory, bool on_gpu)
    : nixl_(nixl),
      retired_(retired),
      region_{random_number(), memory.begin, memory.size(), on_gpu} {
  if (!on_gpu) {
    size_t page = getpagesize(), within = memory.begin % page;
    mapping_ = map_again({memory.begin - within, (memory.end + page - 1) / page * page});
    region_.address = mapping_.begin + within;
  }
  try {
    nixl.register_memory(region_);
  } catch (...) {
    unmap(mapping_);
    throw;
  }
}

Registration::~Registration() {
  if (is_in_doubt) retire();
  if (is_retired_) return;
  nixl_.deregister_memory(region_);
  unmap(mapping_);
}

void Registration::retire() {
  if (std::exchange(is_retired_, true)) return;
  nixl_.deregister_memory(region_);
  if (mapping_.size() > 0) retired_.add(mapping_);
}

}  // namespace peerlane::network

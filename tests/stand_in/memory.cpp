// Device memory, pinned host memory, virtual memory management, and what a pointer points to.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "gate.hpp"

namespace stand_in {
namespace {

constexpr size_t kGranularity = 2 << 20;
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
void* pointer(Address address) { return reinterpret_cast<void*>(address); }

// --- Reservations and regions ---

Reservation& reserve(Reservation::Use use, size_t size, size_t alignment) {
  require(std::max(size, alignment) < size_t{1} << 46, OUT_OF_MEMORY);
  size_t footprint = 2 * (round_up(size, kPage) + alignment);
  void* shadow = mmap(nullptr, footprint, PROT_NONE, kUnbacked, -1, 0);
  require(shadow != MAP_FAILED, OUT_OF_MEMORY);
  Address start = reinterpret_cast<Address>(shadow), begin = round_up(start + size, alignment);
  return driver->reservations[start] = {use, begin, begin + size, static_cast<char*>(shadow),
                                        footprint};
}

// Freed addresses are kept for a while, so that a stale pointer is not taken for host memory.
void retire(Reservation& reservation) {
  reservation.use = Reservation::Use::freed;
  auto& freed = driver->freed_reservations;
  freed.push_back(reinterpret_cast<Address>(reservation.shadow));
  if (freed.size() <= 32) return;
  munmap(pointer(freed.front()), driver->reservations.at(freed.front()).footprint);
  driver->reservations.erase(freed.front());
  freed.pop_front();
}

void add_region(Region region) {
  if (region.on_device()) map_shadow(region);
  driver->regions.emplace(region.begin, std::move(region));
}

void check_unused(const Region& region) {
  if (region.users > 0) die("memory was freed, unmapped or unregistered while queued work uses it");
}

// The driver may wait for a GPU's running work before it changes what that GPU can reach.
void wait_for_gpus_that_reach(const Region& region) {
  std::vector<WorkPtr> running;
  for (Context& context : driver->contexts)
    if (!region.on_device() || context.device == region.device || region.grants[context.device])
      std::ranges::copy(last_work_of(context), std::back_inserter(running));
  if (!running.empty()) wait_for(running, driver->contexts[region.device]);
}

// Peerlane must not count on that wait, though a framework may.
void wait_before_removing(Region& region) {
  if (caller != Caller::framework) check_unused(region), region.is_going = true;
  wait_for_gpus_that_reach(region);
}

void remove_region(const Region& region) {
  check_unused(region);
  Address begin = region.begin;
  size_t size = region.end - begin;
  if (region.on_device()) {
    Reservation& reservation = *reservation_around(begin);
    mmap(reservation.shadow_of(begin), size, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0);
    if (region.kind == Region::Kind::allocation) retire(reservation);
  }
  if (region.kind == Region::Kind::host_allocation) munmap(pointer(begin), size);
  driver->regions.erase(begin);
}

Region& region_starting_at(Address address, Region::Kind kind) {
  Region& region = required(region_at(address));
  require(region.begin == address && region.kind == kind);
  return region;
}

// --- Device memory ---

void cuMemGetInfo(size_t* free, size_t* total) {
  size_t used = std::min(memory_used(current_context().device), driver->machine.memory);
  if (free) *free = driver->machine.memory - used;
  if (total) *total = driver->machine.memory;
}

void cuMemAlloc(Address* address, size_t size) {
  Context& context = current_context();
  check_unsafe_call();
  require(address && size > 0);
  auto backing = std::make_shared<Backing>(context.device, size);
  size_t alignment = size >= kGranularity ? kGranularity : kPage;
  *address = reserve(Reservation::Use::allocation, size, alignment).begin;
  add_region(
      {Region::Kind::allocation, *address, *address + size, context.device, &context, backing});
}

void cuMemFree(Address address) {
  current_context();
  if (!address) return;
  Region& region = region_starting_at(address, Region::Kind::allocation);
  usable(region.context);
  check_unsafe_call();
  wait_before_removing(region);
  remove_region(region);
}

// --- Host memory ---

void cuMemHostAlloc(Address* address, size_t size, unsigned flags) {
  Context& context = current_context();
  check_unsafe_call();
  require(address && size > 0 && flags < 8);
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(bytes != MAP_FAILED, OUT_OF_MEMORY);
  *address = reinterpret_cast<Address>(bytes);
  add_region({Region::Kind::host_allocation, *address, *address + size, context.device, &context});
}

void cuMemFreeHost(Address address) {
  current_context();
  if (!address) return;
  Region& region = region_starting_at(address, Region::Kind::host_allocation);
  check_unsafe_call();
  wait_before_removing(region);
  remove_region(region);
}

bool process_may_access(Address begin, Address end, Access access) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; begin < end && std::getline(maps, line);) {
    unsigned long from, to;
    char read, write;
    if (std::sscanf(line.c_str(), "%lx-%lx %c%c", &from, &to, &read, &write) != 4) break;
    bool allowed = read == 'r' && (write == 'w' || access == kRead);
    if (allowed && from <= begin && begin < to) begin = to;
  }
  return begin >= end;
}

void cuMemHostRegister(Address begin, size_t size, unsigned flags) {
  constexpr unsigned kPortable = 1, kDeviceMap = 2, kReadOnly = 8;
  Context& context = current_context();
  check_unsafe_call();
  Address end = begin + size;
  require(begin < end && !(flags & ~(kPortable | kDeviceMap | kReadOnly)));
  require(process_may_access(begin, end, flags & kReadOnly ? kRead : kReadWrite));
  require(regions_in(begin, end).empty(), HOST_MEMORY_ALREADY_REGISTERED);
  Region region{Region::Kind::registration, begin, end, context.device, &context};
  region.portable = flags & kPortable;
  region.read_only = flags & kReadOnly;
  add_region(region);
}

void cuMemHostUnregister(Address address) {
  current_context();
  require(region_at(address), HOST_MEMORY_NOT_REGISTERED);
  Region& region = region_starting_at(address, Region::Kind::registration);
  check_still_mapped(region);
  check_unsafe_call();
  wait_before_removing(region);
  remove_region(region);
}

void cuMemHostGetDevicePointer(Address* on_device, Address on_host, unsigned flags) {
  Context& context = current_context();
  Region& region = required(region_at(on_host));
  require(flags == 0 && !region.on_device() && (region.portable || region.context == &context));
  required(on_device) = on_host;
}

// --- Virtual memory management ---

int device_at(Location location) {
  require(location.type == Location::kDevice);
  return device_context(location.id).device;
}

int device_for(const AllocationProperties* properties) {
  require(required(properties).type == AllocationProperties::kPinned);
  require(!(properties->handle_types & ~AllocationProperties::kFileDescriptor), NOT_SUPPORTED);
  return device_at(properties->location);
}

bool is_granular(size_t size) { return size > 0 && size % kGranularity == 0; }

Reservation& address_range_holding(Address begin, size_t size) {
  Reservation& range = required(reservation_around(begin));
  require(range.use == Reservation::Use::address_range && is_granular(begin) && is_granular(size));
  require(range.begin <= begin && begin < range.end && size <= range.end - begin);
  return range;
}

// The whole mappings that make up a range without a gap.
std::vector<Region*> mappings_filling(Address begin, size_t size) {
  address_range_holding(begin, size);
  std::vector<Region*> mappings;
  Address next = begin;
  for (; next < begin + size; next = mappings.back()->end)
    mappings.push_back(&region_starting_at(next, Region::Kind::mapping));
  require(next == begin + size);
  return mappings;
}

void cuMemGetAllocationGranularity(size_t* granularity, const AllocationProperties* properties,
                                   unsigned minimum_or_recommended) {
  device_for(properties);
  require(minimum_or_recommended <= 1);
  required(granularity) = kGranularity;
}

void cuMemAddressReserve(Address* address, size_t size, size_t alignment, Address hint,
                         uint64_t flags) {
  require(address && is_granular(size) && !(alignment & (alignment - 1)));
  require(hint % kPage == 0 && flags == 0);
  *address =
      reserve(Reservation::Use::address_range, size, std::max(alignment, kGranularity)).begin;
}

void cuMemAddressFree(Address begin, size_t size) {
  Reservation& range = address_range_holding(begin, size);
  require(size == range.end - range.begin && regions_in(begin, range.end).empty());
  retire(range);
}

Backing* add_handle(const std::shared_ptr<Backing>& backing) {
  return driver->memory_handles.emplace(backing.get(), MemoryHandle{backing})->first;
}

auto find_handle(Backing* handle) {
  auto found = driver->memory_handles.find(handle);
  if (found == driver->memory_handles.end()) die("use of a released or unknown memory handle");
  return found;
}

void cuMemCreate(Backing** handle, size_t size, const AllocationProperties* properties,
                 uint64_t flags) {
  require(handle && is_granular(size) && flags == 0);
  int device = device_for(properties);
  *handle = add_handle(std::make_shared<Backing>(device, size, properties->handle_types));
  (*handle)->rdma_capable = properties->rdma_capable;
}

void cuMemRetainAllocationHandle(Backing** handle, Address address) {
  Region& region = required(region_at(address));
  require(handle && region.kind == Region::Kind::mapping);
  *handle = add_handle(region.backing);
}

void cuMemRelease(Backing* handle) { driver->memory_handles.erase(find_handle(handle)); }

void cuMemGetAllocationPropertiesFromHandle(AllocationProperties* properties, Backing* handle) {
  const Backing& backing = *find_handle(handle)->second.backing;
  Location location{Location::kDevice, backing.device};
  required(properties) = {AllocationProperties::kPinned,
                          backing.handle_types,
                          location,
                          {},
                          {},
                          backing.rdma_capable,
                          {}};
}

void cuMemMap(Address begin, size_t size, size_t offset, Backing* handle, uint64_t flags) {
  std::shared_ptr<Backing> backing = find_handle(handle)->second.backing;
  address_range_holding(begin, size);
  require(offset == 0 && size == backing->size && flags == 0);
  require(regions_in(begin, begin + size).empty());
  add_region({Region::Kind::mapping, begin, begin + size, backing->device, nullptr, backing});
}

void cuMemUnmap(Address begin, size_t size) {
  for (Region* mapping : mappings_filling(begin, size)) wait_before_removing(*mapping);
  for (Region* mapping : mappings_filling(begin, size)) remove_region(*mapping);
}

void cuMemSetAccess(Address begin, size_t size, const AccessGrant* first, size_t count) {
  require(first && count > 0);
  std::vector<AccessGrant> grants(first, first + count);
  std::vector<Region*> mappings = mappings_filling(begin, size);
  for (auto [location, access] : grants) {
    int device = device_at(location);
    require(access == kNoAccess || access == kRead || access == kReadWrite);
    for (Region* mapping : mappings)
      require(device == mapping->device || can_access_peer(device, mapping->device),
              INVALID_DEVICE);
  }
  for (auto [location, access] : grants)
    for (Region* mapping : mappings) mapping->grants[location.id] = access;
  wait_for_gpus_that_reach(*mappings.front());
}

// --- Sharing between processes ---

void cuMemExportToShareableHandle(int* descriptor, Backing* handle, int type, uint64_t flags) {
  std::shared_ptr<Backing> backing = find_handle(handle)->second.backing;
  require(type == AllocationProperties::kFileDescriptor, NOT_SUPPORTED);
  require(descriptor && flags == 0 && (backing->handle_types & type));
  share(*backing);
  *descriptor = duplicate(backing->file.number);
}

void cuMemImportFromShareableHandle(Backing** handle, intptr_t descriptor, int type) {
  require(type == AllocationProperties::kFileDescriptor, NOT_SUPPORTED);
  required(handle) = add_handle(std::make_shared<Backing>(static_cast<int>(descriptor)));
}

// The older way to share, which torch.multiprocessing uses. The exporter has to stay alive.
struct IpcHandle {
  int process, descriptor;
  char unused[56];
};

void cuIpcGetMemHandle(IpcHandle* handle, Address address) {
  std::shared_ptr<Backing> backing = region_starting_at(address, Region::Kind::allocation).backing;
  share(*backing);
  required(handle) = {getpid(), backing->file.number, {}};
}

void cuIpcOpenMemHandle(Address* address, IpcHandle handle, unsigned) {
  Context& context = current_context();
  require(handle.process != getpid(), INVALID_CONTEXT);
  auto path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
  Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  require(bool(file), INVALID_HANDLE);
  auto backing = std::make_shared<Backing>(file.number);
  Address begin = reserve(Reservation::Use::allocation, backing->size, kGranularity).begin;
  add_region(
      {Region::Kind::allocation, begin, begin + backing->size, backing->device, &context, backing});
  required(address) = begin;
}

// --- Pointers ---

// Without a region, the attribute is zero.
void describe(void* value, int attribute, Address address, const Region* region) {
  enum { kContext = 1, kMemoryType, kDevicePointer, kHostPointer };
  enum { kIsManaged = 8, kOrdinal, kRangeStart = 11, kRangeSize, kRdmaCapable = 15, kAccess };
  auto give = [&]<class T>(T known) { required(static_cast<T*>(value)) = region ? known : T{}; };
  Region about = region ? *region : Region{};
  if (about.kind == Region::Kind::mapping) {  // reports the address range that it is part of
    const Reservation& range = *reservation_around(address);
    about.begin = range.begin, about.end = range.end;
  }
  switch (attribute) {
    case kContext:
      return give(about.context);
    case kMemoryType:
      return give(about.on_device() ? MemoryType::device : MemoryType::host);
    case kDevicePointer:
      return give(address);
    case kHostPointer:
      return give(about.on_device() ? 0 : address);
    case kIsManaged:
      return give(0u);
    case kOrdinal:
      return give(about.device);
    case kRangeStart:
      return give(about.begin);
    case kRangeSize:
      return give(about.end - about.begin);
    case kRdmaCapable:  // virtual memory is, only if it was asked to be
      return give(unsigned{about.kind != Region::Kind::mapping || about.backing->rdma_capable});
    case kAccess:
      return give(access_of(current_context(), about));
    default:
      throw NOT_SUPPORTED;
  }
}

// The header lists INVALID_CONTEXT for these calls, and programs have met it.
void require_some_context() {
  require(caller == Caller::framework || has_current_context(), INVALID_CONTEXT);
}

void cuPointerGetAttribute(void* value, int attribute, Address address) {
  require_some_context();
  describe(value, attribute, address, &required(region_at(address)));
}

void cuPointerGetAttributes(unsigned count, const int* attributes, void** values, Address address) {
  require_some_context();
  require(count > 0 && attributes && values);
  for (unsigned i = 0; i < count; ++i)
    describe(values[i], attributes[i], address, region_at(address));
}

const Offers memory_offers = {
    OFFER(cuMemGetInfo, 3020),
    OFFER(cuMemAlloc, 3020, Call::allocates),
    OFFER(cuMemFree, 3020),
    OFFER(cuMemHostAlloc, 2020, Call::allocates),
    OFFER(cuMemFreeHost, 2000),
    OFFER(cuMemHostRegister, 4000, Call::allocates),
    OFFER(cuMemHostUnregister, 4000),
    OFFER(cuMemHostGetDevicePointer, 3020),
    OFFER(cuMemGetAllocationGranularity, 10020),
    OFFER(cuMemAddressReserve, 10020, Call::allocates),
    OFFER(cuMemAddressFree, 10020),
    OFFER(cuMemCreate, 10020, Call::allocates),
    OFFER(cuMemRetainAllocationHandle, 11000),
    OFFER(cuMemRelease, 10020),
    OFFER(cuMemGetAllocationPropertiesFromHandle, 10020),
    OFFER(cuMemMap, 10020, Call::allocates),
    OFFER(cuMemUnmap, 10020),
    OFFER(cuMemSetAccess, 10020),
    OFFER(cuMemExportToShareableHandle, 10020),
    OFFER(cuMemImportFromShareableHandle, 10020),
    OFFER(cuIpcGetMemHandle, 4010),
    OFFER(cuIpcOpenMemHandle, 11000),
    OFFER(cuPointerGetAttribute, 4000),
    OFFER(cuPointerGetAttributes, 7000),
};

}  // namespace

// Remapping none of a shared mapping's bytes makes a second view of it.
void map_shadow(const Region& region) {
  void* shadow = reservation_around(region.begin)->shadow_of(region.begin);
  void* view = mremap(region.backing->bytes, 0, region.end - region.begin,
                      MREMAP_MAYMOVE | MREMAP_FIXED, shadow);
  if (view == MAP_FAILED) die("the system cannot map any more device memory");
}

Region* region_at(Address address) {
  auto after = driver->regions.upper_bound(address);
  if (after == driver->regions.begin()) return nullptr;
  Region& region = std::prev(after)->second;
  return address < region.end ? &region : nullptr;
}

std::vector<Region*> regions_in(Address begin, Address end) {
  std::vector<Region*> found;
  if (Region* first = region_at(begin)) found.push_back(first);
  auto& all = driver->regions;
  for (auto it = all.upper_bound(begin); it != all.end() && it->first < end; ++it)
    found.push_back(&it->second);
  return found;
}

Reservation* reservation_around(Address address) {
  auto after = driver->reservations.upper_bound(address);
  if (after == driver->reservations.begin()) return nullptr;
  auto& [start, reservation] = *std::prev(after);
  return address < start + reservation.footprint ? &reservation : nullptr;
}

// What a kernel of that context may do with it.
Access access_of(const Context& context, const Region& region) {
  if (region.kind == Region::Kind::mapping) return region.grants[context.device];
  bool reaches = region.on_device()
                     ? region.device == context.device || context.peers[region.device]
                     : region.portable || region.context == &context;
  return !reaches ? kNoAccess : region.read_only ? kRead : kReadWrite;
}

// A real GPU would go on using the old pages, whatever is mapped there next.
void check_still_mapped(const Region& region) {
  if (region.kind != Region::Kind::registration) return;
  Address first_page = region.begin / kPage * kPage;
  if (msync(pointer(first_page), region.end - first_page, MS_ASYNC) != 0)
    die("host memory was unmapped while it was registered");
}

void free_memory_of(const Context& context) {
  for (Region* region : regions_in(0, UINT64_MAX))
    if (region->context == &context) remove_region(*region);
}

}  // namespace stand_in

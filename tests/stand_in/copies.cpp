// Copies and fills: which are allowed, which way they go, and when the call returns.
#include <algorithm>
#include <cstring>

#include "gate.hpp"

namespace stand_in {
namespace {

struct Shape {
  size_t bytes() const { return width * height * depth; }

  size_t width, height = 1, depth = 1;
};

// The source or the target of a copy.
struct End {
  // As the caller gives it.
  Address address;
  MemoryType declared = MemoryType::unified;
  Context* owner = nullptr;  // named only by the Peer functions
  size_t pitch = 0, slice_pitch = 0;

  // As `locate` finds it.
  char* bytes = nullptr;
  std::vector<Region*> regions{};  // none for pageable memory
  int device = -1;

  bool on_device() const { return device >= 0; }
  bool pageable() const { return regions.empty(); }
  uint8_t mask() const { return on_device() ? kDeviceMask : 0; }
  size_t offset(size_t y, size_t z) const { return y * pitch + z * slice_pitch; }
  Address limit(Shape shape) const {
    return address + offset(shape.height - 1, shape.depth - 1) + shape.width;
  }
};

struct Copy {
  End target, source;
  Shape shape;
  SourceOrder order = SourceOrder::invalid;  // given only in a batch
  bool delivers_zeros = false;
  std::shared_ptr<char[]> snapshot{};
};

template <class Visit>
void for_each_row(Shape shape, Visit visit) {
  for (size_t z = 0; z < shape.depth; ++z)
    for (size_t y = 0; y < shape.height; ++y) visit(y, z);
}

// --- Moving bytes ---

void copy_masked(char* to, const char* from, size_t size, uint8_t mask) {
  using Block = uint8_t __attribute__((vector_size(16), aligned(1), may_alias));
  size_t done = 0;
  for (; done + sizeof(Block) <= size; done += sizeof(Block))
    *reinterpret_cast<Block*>(to + done) = *reinterpret_cast<const Block*>(from + done) ^ mask;
  for (; done < size; ++done) to[done] = from[done] ^ mask;
}

void perform(const Copy& copy) {
  const End &target = copy.target, &source = copy.source;
  for_each_row(copy.shape, [&](size_t y, size_t z) {
    char *to = target.bytes + target.offset(y, z), *from = source.bytes + source.offset(y, z);
    if (copy.delivers_zeros)
      std::memset(to, target.mask(), copy.shape.width);
    else
      copy_masked(to, from, copy.shape.width, target.mask() ^ source.mask());
  });
}

void read_source_now(Copy& copy) {
  copy.snapshot.reset(new char[copy.shape.bytes()]);
  End packed = copy.source;
  packed.bytes = copy.snapshot.get();
  packed.pitch = copy.shape.width;
  packed.slice_pitch = copy.shape.width * copy.shape.height;
  perform({packed, copy.source, copy.shape});
  copy.source = packed;
}

// --- What is allowed ---

bool reaches(int device, const End& end, Access access) {
  return std::ranges::all_of(end.regions, [&](const Region* region) {
    if (region->kind == Region::Kind::mapping) return (region->grants[device] & access) == access;
    return region->device == device || driver->contexts[device].peers[region->device];
  });
}

// One region must hold all of the range, unless adjacent mappings do.
void require_covered(const std::vector<Region*>& regions, Address begin, Address end) {
  for (const Region* region : regions) {
    require(region->begin <= begin);
    require(regions.size() == 1 || region->kind == Region::Kind::mapping);
    begin = region->end;
  }
  require(begin >= end);
}

// Finds the memory behind an end, and checks that a stream of `context` may use it.
void locate(End& end, Shape shape, Access access, const Context& context) {
  Address limit = end.limit(shape);
  require(end.address != 0 && end.address < limit);
  end.regions = regions_in(end.address, limit);
  std::erase_if(end.regions, [&](Region* it) { return !it->portable && it->context != &context; });
  Reservation* reservation = reservation_around(end.address);
  if (reservation || !end.pageable()) require_covered(end.regions, end.address, limit);

  if (!reservation) {
    end.bytes = reinterpret_cast<char*>(end.address);
    require(end.pageable() ? end.declared != MemoryType::device
                           : access == kRead || !end.regions[0]->read_only);
    return;
  }
  end.bytes = reservation->shadow_of(end.address);
  end.device = end.regions[0]->device;
  require(end.declared != MemoryType::host && (!end.owner || end.owner->device == end.device));
  // The driver stages what the stream's GPU cannot reach, but mappings only for a Peer function.
  bool may_stage = end.owner || end.regions[0]->kind == Region::Kind::allocation;
  require(reaches(context.device, end, access) || (may_stage && reaches(end.device, end, access)));
}

void check_independent(const std::vector<Copy>& copies) {
  const auto& [target, source, shape] =
      std::tie(copies[0].target, copies[0].source, copies[0].shape);
  bool apart = target.limit(shape) <= source.address || source.limit(shape) <= target.address;
  if (copies.size() == 1 && apart) return;

  struct Touch {
    Address begin, end;
    bool writes;
  };
  std::vector<Touch> touches;
  for (const Copy& copy : copies)
    for (const End* end : {&copy.target, &copy.source})
      for_each_row(copy.shape, [&](size_t y, size_t z) {
        Address row = end->address + end->offset(y, z);
        touches.push_back({row, row + copy.shape.width, end == &copy.target});
      });
  std::ranges::sort(touches, {}, &Touch::begin);
  Address touched_to = 0, written_to = 0;
  for (auto [begin, end, writes] : touches) {
    if (begin < (writes ? touched_to : written_to))
      die(copies.size() == 1 ? "the source and the target of a copy overlap"
                             : "the copies of a batch depend on each other");
    touched_to = std::max(touched_to, end);
    if (writes) written_to = end;
  }
}

// --- Submitting ---

bool crosses_peer_link(const Copy& copy, const Context& context) {
  const End &target = copy.target, &source = copy.source;
  if (!target.on_device() || !source.on_device()) return false;
  auto can_do_it = [&](int device) {
    return reaches(device, source, kRead) && reaches(device, target, kReadWrite);
  };
  return can_access_peer(source.device, target.device) &&
         (can_do_it(context.device) || can_do_it(source.device) || can_do_it(target.device));
}

bool blocks_caller(const Copy& copy) {
  if (!copy.target.on_device()) return copy.target.pageable() || !copy.source.on_device();
  return copy.source.pageable() && copy.order == SourceOrder::stream;
}

bool reads_early(const Copy& copy) {
  if (copy.order == SourceOrder::any) return driver->random() % 2;
  return copy.order == SourceOrder::during_call || (copy.source.pageable() && !blocks_caller(copy));
}

StreamPtr stream_for_copy(Stream* handle) {
  current_context();
  return stream_for(handle);
}

void locate(Copy& copy, const Context& context) {
  locate(copy.target, copy.shape, kReadWrite, context);
  locate(copy.source, copy.shape, kRead, context);
}

// Takes located copies, and queues them as one piece of work.
void submit(std::vector<Copy> copies, const StreamPtr& stream, bool blocks = false) {
  check_independent(copies);
  for (const Copy& copy : copies)
    require(!driver->broken_links.contains({copy.source.device, copy.target.device}), UNKNOWN);
  driver->copy_entries += copies.size();
  Work work;
  for (Copy& copy : copies) {
    work.bytes += copy.shape.bytes();
    for (const End* end : {&copy.target, &copy.source})
      work.regions.insert(work.regions.end(), end->regions.begin(), end->regions.end());
    if (copy.target.pageable() || copy.source.pageable()) ++driver->pageable_copies;
    driver->urgent_copies += stream->priority < 0;
    if (crosses_peer_link(copy, *stream->context)) {
      bool is_the_bad_one = ++driver->peer_copies == driver->bad_copy;
      copy.delivers_zeros = is_the_bad_one || driver->machine.p2p == P2p::zeros;
      work.hangs = driver->machine.p2p == P2p::hang;
    }
    if (reads_early(copy)) read_source_now(copy);
    blocks |= blocks_caller(copy);
  }
  std::shuffle(copies.begin(), copies.end(), driver->random);
  work.action = [copies = std::move(copies)] { std::ranges::for_each(copies, perform); };
  WorkPtr queued = enqueue(stream, std::move(work));
  if (blocks) wait_for({queued}, *stream->context);
}

void submit_one(Copy copy, Stream* handle, bool blocks = false) {
  StreamPtr stream = stream_for_copy(handle);
  if (copy.shape.bytes() == 0) return;
  locate(copy, *stream->context);
  submit({copy}, stream, blocks);
}

// --- Linear copies ---

End host_end(Address address) { return {address, MemoryType::host}; }
End device_end(Address address) { return {address, MemoryType::device}; }
End peer_end(Address address, Context* owner) {
  return {address, MemoryType::device, &usable(owner)};
}

void cuMemcpyAsync(Address to, Address from, size_t size, Stream* stream) {
  submit_one({{to}, {from}, {size}}, stream);
}

void cuMemcpyPeerAsync(Address to, Context* to_context, Address from, Context* from_context,
                       size_t size, Stream* stream) {
  submit_one({peer_end(to, to_context), peer_end(from, from_context), {size}}, stream);
}

void cuMemcpyHtoDAsync(Address to, Address from, size_t size, Stream* stream) {
  submit_one({device_end(to), host_end(from), {size}}, stream);
}

void cuMemcpyDtoHAsync(Address to, Address from, size_t size, Stream* stream) {
  submit_one({host_end(to), device_end(from), {size}}, stream);
}

void cuMemcpyDtoDAsync(Address to, Address from, size_t size, Stream* stream) {
  submit_one({device_end(to), device_end(from), {size}}, stream);
}

// From pageable memory, this returns once the source is read, which is before the bytes arrive.
void cuMemcpyHtoD(Address to, Address from, size_t size) {
  StreamPtr stream = stream_for(nullptr);
  wait_for(last_work_of(*stream), *stream->context);
  submit_one({device_end(to), host_end(from), {size}}, nullptr, /*blocks=*/region_at(from));
}

void cuMemcpyDtoH(Address to, Address from, size_t size) {
  submit_one({host_end(to), device_end(from), {size}}, nullptr, /*blocks=*/true);
}

// --- Pitched copies ---

End pitched_end(const Copy3D::End& given, Shape shape, bool names_owner) {
  using enum MemoryType;
  require(given.type == host || given.type == device || given.type == unified);
  require(given.level_of_detail == 0 && given.pitch <= kMaxPitch);
  // A pitch or a height may be left at zero only where it makes no difference.
  bool has_slices = shape.depth > 1 || given.z > 0;
  bool has_rows = has_slices || shape.height > 1 || given.y > 0;
  if (given.pitch || has_rows) require(given.pitch >= given.x + shape.width);
  if (given.height || has_slices) require(given.height >= given.y + shape.height);

  End end{given.type == host ? given.host : given.device, given.type};
  if (names_owner && given.type != host) end.owner = &usable(given.context);
  end.pitch = given.pitch;
  end.slice_pitch = given.pitch * given.height;
  end.address += given.x + end.offset(given.y, given.z);
  return end;
}

Copy pitched_copy(const Copy3D& given, bool names_owners) {
  Shape shape{given.width, given.height, given.depth};
  return {pitched_end(given.target, shape, names_owners),
          pitched_end(given.source, shape, names_owners), shape};
}

void cuMemcpy3DAsync(const Copy3D* copy, Stream* stream) {
  require(!required(copy).source.context && !copy->target.context);
  submit_one(pitched_copy(*copy, false), stream);
}

void cuMemcpy3DPeerAsync(const Copy3D* copy, Stream* stream) {
  submit_one(pitched_copy(required(copy), true), stream);
}

// --- Batches ---

void cuMemcpyBatchAsync(const Address* to, const Address* from, const size_t* sizes, size_t count,
                        const CopyAttributes* attributes, const size_t* starts, size_t groups,
                        size_t* failed_index, Stream* handle) {
  if (failed_index) *failed_index = SIZE_MAX;
  StreamPtr stream = stream_for_copy(handle);
  require(stream->kind != Stream::Kind::legacy);
  require(to && from && sizes && attributes && starts && groups > 0 && starts[0] == 0);
  std::vector<Copy> copies;
  for (size_t group = 0; group < groups; ++group) {
    size_t end = group + 1 < groups ? starts[group + 1] : count;
    SourceOrder order = attributes[group].order;
    require(starts[group] < end && end <= count);
    require(order >= SourceOrder::stream && order <= SourceOrder::any);
    for (size_t i = starts[group]; i < end; ++i)
      copies.push_back({{to[i]}, {from[i]}, {sizes[i]}, order});
  }
  for (size_t i = 0; i < count; ++i) try {
      locate(copies[i], *stream->context);
    } catch (Result) {
      if (failed_index) *failed_index = i;
      throw;
    }
  submit(std::move(copies), stream);
}

void cuMemcpyBatchAsync_v2(const Address* to, const Address* from, const size_t* sizes,
                           size_t count, const CopyAttributes* attributes, const size_t* starts,
                           size_t groups, Stream* stream) {
  cuMemcpyBatchAsync(to, from, sizes, count, attributes, starts, groups, nullptr, stream);
}

// --- Fills and kernels ---

void cuMemsetD8Async(Address to, uint8_t value, size_t size, Stream* handle) {
  StreamPtr stream = stream_for_copy(handle);
  if (size == 0) return;
  End target = device_end(to);
  locate(target, {size}, kReadWrite, *stream->context);
  auto fill = [=] { std::memset(target.bytes, value ^ target.mask(), size); };
  enqueue(stream, {.action = fill, .regions = target.regions});
}

// Despite its name, this waits only when it fills host memory.
void cuMemsetD8(Address to, uint8_t value, size_t size) {
  cuMemsetD8Async(to, value, size, nullptr);
  if (!reservation_around(to)) wait_for(last_work_of(*stream_for(nullptr)), current_context());
}

// Without a source, the function starts from undefined bytes. It reads `size` bytes, and may leave
// fewer.
void cuStandInElementwise(Address to, Address from, size_t size, size_t result_size,
                          const Elementwise* function, Stream* handle) {
  StreamPtr stream = stream_for_copy(handle);
  Copy ends{device_end(to), device_end(from ? from : to), {size}};
  locate(ends.target, {result_size}, kReadWrite, *stream->context);
  locate(ends.source, {size}, kRead, *stream->context);
  auto run = [=, compute = *function] {
    std::vector<char> bytes(size);
    copy_masked(bytes.data(), ends.source.bytes, size, ends.source.mask());
    compute(bytes.data());
    copy_masked(ends.target.bytes, bytes.data(), result_size, ends.target.mask());
  };
  std::vector<Region*> regions = ends.target.regions;
  regions.insert(regions.end(), ends.source.regions.begin(), ends.source.regions.end());
  enqueue(stream, {.action = run, .regions = regions});
}

const Offers copy_offers = {
    OFFER(cuStandInElementwise, 2000), OFFER(cuMemcpyAsync, 4000),
    OFFER(cuMemcpyPeerAsync, 4000),    OFFER(cuMemcpyHtoDAsync, 3020),
    OFFER(cuMemcpyDtoHAsync, 3020),    OFFER(cuMemcpyDtoDAsync, 3020),
    OFFER(cuMemcpyHtoD, 3020),         OFFER(cuMemcpyDtoH, 3020),
    OFFER(cuMemcpy3DAsync, 3020),      OFFER(cuMemcpy3DPeerAsync, 4000),
    OFFER(cuMemcpyBatchAsync, 12080),  OFFER(cuMemcpyBatchAsync_v2, 13000),
    OFFER(cuMemsetD8Async, 3020),      OFFER(cuMemsetD8, 3020),
};

}  // namespace
}  // namespace stand_in

// The files that hold device memory, and how much of a GPU's memory they use.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cstring>

#include "driver.hpp"

namespace stand_in {
namespace {

// The name of such a file tells an importer what it is, and whose.
constexpr char kFilePrefix[] = "stand-in memory of ";

std::string file_name(int device) { return kFilePrefix + driver->contexts[device].gpu.uuid_text(); }
std::string path_of(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

Descriptor new_file(int device, size_t size) {
  Descriptor file(memfd_create(file_name(device).c_str(), MFD_CLOEXEC));
  require(file && ftruncate(file.number, size) == 0, OUT_OF_MEMORY);
  return file;
}

void* map_file(const Descriptor& file, size_t size) {
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.number, 0);
  require(bytes != MAP_FAILED, OUT_OF_MEMORY);
  return bytes;
}

struct stat status_of(int descriptor) {
  struct stat status;
  require(fstat(descriptor, &status) == 0);
  return status;
}

int device_of_file(int descriptor) {
  char link[128] = {};
  std::string memfd = "/memfd:";
  require(readlink(path_of(descriptor).c_str(), link, sizeof link - 1) > 0);
  require(std::string_view(link).starts_with(memfd + kFilePrefix));
  for (const Context& context : driver->contexts)
    if (std::string_view(link).starts_with(memfd + file_name(context.device)))
      return context.device;
  throw INVALID_DEVICE;
}

struct flock whole_file(short type) {
  struct flock lock = {};
  lock.l_type = type;
  return lock;
}

void count_as_shared(const Descriptor& file, int device, size_t size) {
  struct flock lock = whole_file(F_RDLCK);
  Descriptor unlocked(open(path_of(file.number).c_str(), O_RDWR | O_CLOEXEC));
  require(unlocked && fcntl(file.number, F_OFD_SETLK, &lock) == 0, OUT_OF_MEMORY);
  driver->shared_files.try_emplace(status_of(file.number).st_ino,
                                   SharedFile{device, size, std::move(unlocked)});
}

void forget_unused_files() {
  std::erase_if(driver->shared_files, [](const auto& entry) {
    struct flock lock = whole_file(F_WRLCK);
    return fcntl(entry.second.unlocked.number, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
  });
}

// Leaves out pages that were never written, so that they go on costing nothing.
void copy_written_pages(char* to, char* from, size_t size) {
  std::vector<uint8_t> resident(size / kPage + 1);
  struct sysinfo system;
  bool absent_means_unwritten = mincore(from, size, resident.data()) == 0 &&
                                sysinfo(&system) == 0 && system.freeswap == system.totalswap;
  for (size_t at = 0; at < size; at += kPage) {
    if (absent_means_unwritten && !(resident[at / kPage] & 1)) continue;
    if (std::any_of(from + at, from + at + kPage, std::identity{}))
      std::memcpy(to + at, from + at, kPage);
  }
}

}  // namespace

Backing::Backing(int device, size_t size, int handle_types)
    : device(device), size(size), handle_types(handle_types) {
  size_t used = std::min(memory_used(device), driver->machine.memory);
  require(size <= driver->machine.memory - used, OUT_OF_MEMORY);
  bytes = map_file(new_file(device, size), size);
  driver->contexts[device].unshared_bytes += size;
}

Backing::Backing(int imported_descriptor)
    : device(device_of_file(imported_descriptor)),
      size(status_of(imported_descriptor).st_size),
      handle_types(AllocationProperties::kFileDescriptor),
      file(duplicate(imported_descriptor)) {
  count_as_shared(file, device, size);
  bytes = map_file(file, size);
}

Backing::~Backing() {
  munmap(bytes, size);
  if (!file) driver->contexts[device].unshared_bytes -= size;
  file = Descriptor();
  forget_unused_files();
}

size_t memory_used(int device) {
  forget_unused_files();
  size_t used = driver->contexts[device].unshared_bytes;
  for (const auto& [inode, file] : driver->shared_files)
    if (file.device == device) used += file.size;
  return used;
}

// Gives it a `file`. The first one was closed, so as not to cost a descriptor, and cannot be opened
// again.
void share(Backing& backing) {
  if (backing.file) return;
  interrupt_worker();
  if (backing.file) return;  // another thread has done it meanwhile
  Descriptor file = new_file(backing.device, backing.size);
  count_as_shared(file, backing.device, backing.size);
  void* bytes = map_file(file, backing.size);
  copy_written_pages(static_cast<char*>(bytes), static_cast<char*>(backing.bytes), backing.size);
  munmap(std::exchange(backing.bytes, bytes), backing.size);
  backing.file = std::move(file);
  driver->contexts[backing.device].unshared_bytes -= backing.size;
  for (const auto& [begin, region] : driver->regions)
    if (region.backing.get() == &backing) map_shadow(region);
}

int duplicate(int descriptor) {
  int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  require(copy >= 0, OUT_OF_MEMORY);
  return copy;
}

}  // namespace stand_in

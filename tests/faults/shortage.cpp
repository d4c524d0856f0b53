// Preloaded, this refuses the Nth request for one resource as the system would. See
// `each_fault.py`.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>

namespace {

enum Resource { kNone, kMemory, kHeap, kMapping, kDescriptor, kThread };

constexpr int kPopulateWrite = 23;
// What grows with a call's arguments. See "Limits" in docs/guarantees.md for the rest.
constexpr size_t kSmallestHeapRequest = 4096;

std::atomic<Resource> scarce;
std::atomic<long> requests, first, last;
std::atomic<const char*> refused;

bool refuses(Resource resource, const char* call, int error) {
  if (resource != scarce) return false;
  long number = ++requests;
  if (number < first || number > last) return false;
  if (number == first) refused = call;
  errno = error;
  return true;
}

bool is_peerlanes(void* code) {
  Dl_info info;
  return dladdr(code, &info) && std::strstr(info.dli_fname, "peerlane/_native");
}

// Every argument of these calls travels in a register of its own, so one signature serves all.
using Call = long (*)(long, long, long, long, long, long);

}  // namespace

#define INTERPOSE(name, resource, error, failure, applies)                     \
  extern "C" long short_##name(long, long, long, long, long, long) asm(#name); \
  long short_##name(long a, long b, long c, long d, long e, long f) {          \
    static auto real = reinterpret_cast<Call>(dlsym(RTLD_NEXT, #name));        \
    if ((applies) && refuses(resource, #name, error)) return failure;          \
    return real(a, b, c, d, e, f);                                             \
  }

INTERPOSE(madvise, kMemory, ENOMEM, -1, int(c) == kPopulateWrite)
INTERPOSE(ftruncate64, kMemory, EFBIG, -1, true)
INTERPOSE(posix_fallocate64, kMemory, ENOSPC, ENOSPC, true)

// The interpreter's own heap is anonymous and writable.
INTERPOSE(mmap, kMapping, ENOMEM, -1, !(d & MAP_ANONYMOUS) || int(c) == PROT_NONE)
INTERPOSE(mmap64, kMapping, ENOMEM, -1, !(d & MAP_ANONYMOUS) || int(c) == PROT_NONE)

INTERPOSE(open, kDescriptor, EMFILE, -1, true)
INTERPOSE(open64, kDescriptor, EMFILE, -1, true)
INTERPOSE(memfd_create, kDescriptor, EMFILE, -1, true)
INTERPOSE(socket, kDescriptor, EMFILE, -1, true)
INTERPOSE(socketpair, kDescriptor, EMFILE, -1, true)
INTERPOSE(accept4, kDescriptor, EMFILE, -1, true)
INTERPOSE(fcntl64, kDescriptor, EMFILE, -1, int(b) == F_DUPFD_CLOEXEC)

INTERPOSE(pthread_create, kThread, EAGAIN, EAGAIN, true)

// Descriptors that find no room are dropped, and the message says so.
extern "C" ssize_t recvmsg(int line, msghdr* message, int flags) {
  static auto real = reinterpret_cast<decltype(&recvmsg)>(dlsym(RTLD_NEXT, "recvmsg"));
  if (message->msg_controllen > CMSG_SPACE(sizeof(ucred)) && refuses(kDescriptor, "recvmsg", 0))
    message->msg_controllen = 0;
  return real(line, message, flags);
}

void* operator new(size_t size) {
  bool counts =
      scarce == kHeap && size >= kSmallestHeapRequest && is_peerlanes(__builtin_return_address(0));
  void* memory = counts && refuses(kHeap, "new", ENOMEM) ? nullptr : std::malloc(size);
  if (!memory) throw std::bad_alloc();
  return memory;
}

// Refuses `count` requests, starting with number `from`, and counts requests anew.
extern "C" void shortage_begin(Resource resource, long from, long count) {
  requests = 0, refused = nullptr, first = from, last = from + count - 1, scarce = resource;
}

// Returns how many requests there have been.
extern "C" long shortage_end() { return scarce = kNone, requests; }

extern "C" const char* shortage_refused() { return refused; }

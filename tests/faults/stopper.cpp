// Preloaded, this stops the process whenever Peerlane's core has taken a lock that processes share.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdarg>
#include <cstring>

namespace {

bool is_on = false;

int stop_after(int status, void* caller) {
  Dl_info info;
  if (is_on && status == 0 && dladdr(caller, &info) && std::strstr(info.dli_fname, "/_native."))
    raise(SIGSTOP);
  return status;
}

}  // namespace

extern "C" {

void stop_at_locks() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // or a test that fails would leave it stopped for good
  is_on = true;
}

int pthread_mutex_trylock(pthread_mutex_t* mutex) {
  static auto real = reinterpret_cast<int (*)(pthread_mutex_t*)>(dlsym(RTLD_NEXT, __func__));
  return stop_after(real(mutex), __builtin_return_address(0));
}

int fcntl(int fd, int command, ...) {
  static auto real = reinterpret_cast<int (*)(int, int, ...)>(dlsym(RTLD_NEXT, __func__));
  va_list arguments;
  va_start(arguments, command);
  int status = real(fd, command, va_arg(arguments, void*));
  va_end(arguments);
  return command == F_OFD_SETLK ? stop_after(status, __builtin_return_address(0)) : status;
}
}

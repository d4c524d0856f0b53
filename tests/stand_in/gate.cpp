#include "gate.hpp"

#include <pthread.h>

namespace stand_in {
namespace {

using Phase = Driver::Phase;

std::deque<Entry>& entries() {
  static auto* all = new std::deque<Entry>;
  return *all;
}

Result attempt(const Entry& entry, Result (*body)(void*), void* closure) try {
  if (entry.call != Call::informs) {
    require(driver->phase != Phase::exiting, DEINITIALIZED);
    require(driver->phase != Phase::forked, NOT_INITIALIZED);
    require(driver->phase != Phase::loaded || entry.call == Call::initializes, NOT_INITIALIZED);
    require(!in_host_function, NOT_PERMITTED);
  }
  return entry.name == driver->ignored_function ? SUCCESS : body(closure);
} catch (Result error) {
  return error;
} catch (const std::bad_alloc&) {
  return OUT_OF_MEMORY;
}

// True for the one call that is to fail.
bool count(const Entry& entry) {
  ++driver->calls[entry.name];
  if (++driver->all_calls != driver->failing_call) return false;
  driver->failed_function = entry.name.c_str();
  return true;
}

// The child gets a driver of its own, so that a fork need not wait for the mutex. Waiting could
// deadlock with the fork handlers of a program that calls the driver under its own locks.
void start_over_in_child() {
  bool usable_in_child = driver->phase == Phase::loaded;
  driver = new Driver;
  if (!usable_in_child) driver->phase = Phase::forked;
}

void shut_down() {
  std::lock_guard lock(driver->mutex);
  driver->phase = Phase::exiting;
  driver->work_done.notify_all();
  wait_for_worker_to_rest();
  std::string leaks;
  for (const auto& [kind, number] : live_objects())
    leaks += (leaks.empty() ? "" : ", ") + kind + ": " + std::to_string(number);
  if (!leaks.empty()) std::fprintf(stderr, "stand-in driver: leaked %s\n", leaks.c_str());
}

const struct ProcessHooks {
  ProcessHooks() { pthread_atfork(nullptr, nullptr, start_over_in_child); }
  ~ProcessHooks() { shut_down(); }
} process_hooks;

const char* name_of(Result result) {
#define STAND_IN_CASE(name, code) \
  case name:                      \
    return "CUDA_ERROR_" #name;
  switch (result) {
    case SUCCESS:
      return "CUDA_SUCCESS";
      STAND_IN_ERRORS(STAND_IN_CASE)
  }
  return nullptr;
}

void cuGetErrorName(Result result, const char** name) { require(required(name) = name_of(result)); }

// The name in plain words, such as "out of memory".
void cuGetErrorString(Result result, const char** text) {
  static auto* texts = new std::map<Result, std::string>{{SUCCESS, "no error"}};
  required(text) = nullptr;
  require(name_of(result));
  std::string& words = (*texts)[result];
  if (words.empty())
    for (char letter : std::string(name_of(result)).substr(sizeof "CUDA_ERROR"))
      words += letter == '_' ? ' ' : std::tolower(letter);
  *text = words.c_str();
}

}  // namespace

const Entry* add_entry(Entry entry) { return &entries().emplace_back(std::move(entry)); }

Result enter(const Entry& entry, Caller by, Result (*body)(void*), void* closure) {
  std::lock_guard lock(driver->mutex);
  caller = by;
  if (by == Caller::framework) return attempt(entry, body, closure);
  if (entry.call == Call::polls) {  // has no effect, so it can be tried before it is counted
    Result result = attempt(entry, body, closure);
    return result != NOT_READY && count(entry) ? UNKNOWN : result;
  }
  if (entry.call != Call::informs && count(entry))
    return entry.call == Call::allocates ? OUT_OF_MEMORY : UNKNOWN;
  return attempt(entry, body, closure);
}

EXPORTED Result cuDriverGetVersion(int* version) {
  if (!version) return INVALID_VALUE;
  *version = driver->machine.driver_version;
  return SUCCESS;
}

EXPORTED Result cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                                    int* status) {
  enum { kFound, kUnknownName, kVersionTooLow };
  constexpr uint64_t kPerThreadStream = 2;
  if (!name || !function) return INVALID_VALUE;
  *function = nullptr;
  if (version > driver->machine.driver_version) return INVALID_VALUE;
  if (flags > kPerThreadStream && flags != kForFramework) return INVALID_VALUE;
  Caller by = flags == kForFramework      ? Caller::framework
              : flags == kPerThreadStream ? Caller::program_with_per_thread_streams
                                          : Caller::program;

  bool known = false;
  const Entry* newest = nullptr;
  for (const Entry& entry : entries()) {
    if (entry.name != name || entry.since > driver->machine.driver_version) continue;
    known = true;
    if (entry.since <= version && (!newest || entry.since > newest->since)) newest = &entry;
  }
  if (newest) *function = newest->functions[static_cast<int>(by)];
  if (status) *status = newest ? kFound : known ? kVersionTooLow : kUnknownName;
  return SUCCESS;
}

// PyTorch finds this function with dlsym.
EXPORTED Result primary_context_state(int, unsigned*, int*) asm("cuDevicePrimaryCtxGetState");
Result primary_context_state(int device, unsigned* flags, int* active) {
  static void* function = [] {
    void* found;
    cuGetProcAddress_v2("cuDevicePrimaryCtxGetState", &found, 12000, kForFramework, nullptr);
    return found;
  }();
  return reinterpret_cast<decltype(&primary_context_state)>(function)(device, flags, active);
}

const Offers gate_offers = {
    OFFER(cuDriverGetVersion, 2020, Call::informs),
    OFFER(cuGetProcAddress_v2, 12000, Call::informs),
    OFFER(cuGetErrorName, 6000, Call::informs),
    OFFER(cuGetErrorString, 6000, Call::informs),
};

}  // namespace stand_in

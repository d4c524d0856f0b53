// The driver's state, all of it under one mutex, and what its parts ask of each other.
#pragma once

#include <unistd.h>

#include <bitset>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "abi.hpp"
#include "extensions.hpp"
#include "machine.hpp"

namespace stand_in {

// Ends the driver call with `error` unless the condition holds.
inline void require(bool condition, Result error = INVALID_VALUE) {
  if (!condition) throw error;
}

template <class T>
T& required(T* pointer) {
  require(pointer);
  return *pointer;
}

// Who has made the call that this thread is in.
enum class Caller { program, program_with_per_thread_streams, framework };
inline thread_local Caller caller = Caller::program;

// --- Memory ---

constexpr size_t kMaxPitch = INT32_MAX;
inline const size_t kPage = getpagesize();

// Device memory is stored XORed with this, so untouched pages read as junk and cost nothing.
constexpr uint8_t kDeviceMask = 0xA5;

// An open file, or none.
struct Descriptor {
  explicit Descriptor(int number = -1) : number(number) {}
  Descriptor(Descriptor&& other) : number(std::exchange(other.number, -1)) {}
  void operator=(Descriptor other) { std::swap(number, other.number); }
  ~Descriptor() {
    if (*this) close(number);
  }
  explicit operator bool() const { return number >= 0; }

  int number;
};

// The bytes of one device allocation, as this process holds them.
struct Backing {
  Backing(int device, size_t size, int handle_types = 0);
  explicit Backing(int imported_descriptor);
  Backing(const Backing&) = delete;
  ~Backing();

  int device;
  size_t size;
  int handle_types;  // that it may be exported as
  void* bytes;
  Descriptor file;  // only once exported or imported
  bool rdma_capable = false;
};

// Memory that has been exported or imported. It counts as used until the last descriptor and
// mapping of it have gone, in any process. Those all share one lock on the file.
struct SharedFile {
  int device;
  size_t size;
  Descriptor unlocked;
};

// Device addresses, which always fault, and the shadow where the bytes behind them are mapped.
struct Reservation {
  enum class Use { allocation, address_range, freed };

  char* shadow_of(Address address) const { return shadow + (address - begin); }

  Use use;
  Address begin, end;
  char* shadow;
  size_t footprint;  // of the shadow, the addresses and the gaps around them, all in one piece
  bool is_leakable = caller != Caller::framework;
};

struct MemoryHandle {
  std::shared_ptr<Backing> backing;
  bool is_leakable = caller != Caller::framework;
};

// Memory that the driver knows.
struct Region {
  enum class Kind { allocation, mapping, host_allocation, registration };

  bool on_device() const { return kind == Kind::allocation || kind == Kind::mapping; }

  Kind kind;
  Address begin, end;
  int device;
  Context* context = nullptr;  // a mapping belongs to none
  std::shared_ptr<Backing> backing{};
  std::array<Access, kMostGpus> grants{};   // of a mapping
  bool portable = true, read_only = false;  // of a registration
  int users = 0;                            // queued work
  bool is_going = false;                    // the program is waiting to remove it
  bool is_leakable = caller != Caller::framework;
};

// --- Streams ---

struct Work;
using WorkPtr = std::shared_ptr<Work>;

struct Work {
  std::function<void()> action{};     // runs without the mutex; what it throws is sticky
  std::function<bool()> condition{};  // polled until it lets the work start
  std::vector<WorkPtr> after{};
  std::vector<Region*> regions{};
  size_t bytes = 0;
  bool calls_host = false, hangs = false;
  bool started = false, done = false;
  std::chrono::steady_clock::time_point done_at{};
};

// A graph capture that is under way. The graph itself is not kept.
struct Capture {
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_valid = true;
};

struct Stream {
  enum class Kind { legacy, blocking, non_blocking };

  Context* context;
  Kind kind;
  int priority = 0;  // lower is more urgent
  bool is_green = false;
  std::shared_ptr<Capture> capture{};
  std::deque<WorkPtr> queue{};
  bool is_leakable = caller != Caller::framework;
};
using StreamPtr = std::shared_ptr<Stream>;

struct Event {
  Context* context;
  bool timed;
  bool is_green;
  WorkPtr record{};
  int quick_polls = 0;  // since it was recorded
  std::chrono::steady_clock::time_point polled_at{};
  std::weak_ptr<Capture> capture{};  // in which it was last recorded
  bool is_leakable = caller != Caller::framework;
};

// The streams or events that a program holds. Destroyed ones linger, so that a stale handle is not
// mistaken for a new one at the same address.
template <class T>
struct Handles {
  T* add(T object) {
    auto shared = std::make_shared<T>(std::move(object));
    return live.emplace(shared.get(), shared).first->first;
  }

  std::shared_ptr<T> at(T* handle) const {
    auto found = live.find(handle);
    if (found == live.end()) die(std::string("use of a destroyed or unknown ") + noun);
    return found->second;
  }

  void destroy(T* handle) {
    destroyed.push_back(at(handle));
    live.erase(handle);
    if (destroyed.size() > 1024) destroyed.pop_front();
  }

  const char* noun;
  std::map<T*, std::shared_ptr<T>> live{};
  std::deque<std::shared_ptr<T>> destroyed{};
};

// --- Contexts ---

// A visible GPU and its primary context. The address of `green` stands for a green context of it.
struct Context {
  int device;
  Gpu gpu;
  int retained = 0;
  Result sticky_error = SUCCESS;
  size_t unshared_bytes = 0;
  std::bitset<kMostGpus> peers{};  // whose allocations it may reach
  StreamPtr legacy_stream{};
  std::map<std::thread::id, StreamPtr> thread_streams{};
  char green = 0;

  Context* green_handle() { return reinterpret_cast<Context*>(&green); }
};

// --- The whole ---

using Counts = std::map<std::string, uint64_t>;

struct Driver {
  enum class Phase { loaded, initialized, forked, exiting };

  std::mutex mutex;
  Machine machine;
  Phase phase = Phase::loaded;
  std::vector<Context> contexts;  // by ordinal; fixed by cuInit

  std::map<Address, Region> regions;
  std::map<Address, Reservation> reservations;  // by the start of the footprint
  std::deque<Address> freed_reservations;
  std::multimap<Backing*, MemoryHandle> memory_handles;  // once for each release due
  std::map<ino_t, SharedFile> shared_files;
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};
  Counts abandoned;  // what was still live when its context was released

  std::vector<StreamPtr> busy_streams, capturing_streams;
  std::condition_variable_any work_arrived, work_done;
  bool worker_started = false, worker_acting = false, paused = false;
  int interruptions = 0;
  std::minstd_rand random{static_cast<uint32_t>(number_setting(
      "STAND_IN_SEED", std::chrono::steady_clock::now().time_since_epoch().count()))};

  std::set<std::pair<int, int>> broken_links;  // from one ordinal to another

  Counts calls;
  uint64_t all_calls = 0, copy_entries = 0, pageable_copies = 0, peer_copies = 0, urgent_copies = 0;
  uint64_t busy_waits = 0;
  uint64_t failing_call = number_setting("STAND_IN_FAIL", 0);
  uint64_t bad_copy = number_setting("STAND_IN_BAD_COPY", 0);
  std::string ignored_function = text_setting("STAND_IN_IGNORE", "");
  std::string kernel_library = text_setting("STAND_IN_KERNELS", "libkernels.so");
  const char* failed_function = nullptr;
};

// Never destroyed: threads may still be inside it at exit.
inline Driver* driver = new Driver;

inline thread_local bool in_host_function = false;

// devices.cpp
Context& device_context(int device);
Context& usable(Context* context);
Context& current_context();
bool has_current_context();
bool is_green_current();
bool can_access_peer(int device, int peer);

// backing.cpp
size_t memory_used(int device);
void share(Backing& backing);
int duplicate(int descriptor);

// memory.cpp
void map_shadow(const Region& region);
Region* region_at(Address address);
std::vector<Region*> regions_in(Address begin, Address end);
Reservation* reservation_around(Address address);
Access access_of(const Context& context, const Region& region);
void check_still_mapped(const Region& region);
void free_memory_of(const Context& context);

// streams.cpp
StreamPtr stream_for(Stream* handle);
void destroy_streams_and_events_of(const Context& context);

// captures.cpp
void forbid(Capture* capture, Result error = STREAM_CAPTURE_UNSUPPORTED);
void forbid_during_captures(const Context& context);
void check_implicit_order(const Stream& stream);
void check_unsafe_call();

// worker.cpp
WorkPtr enqueue(const StreamPtr& stream, Work work);
std::vector<WorkPtr> last_work_of(const Context& context);
std::vector<WorkPtr> last_work_of(const Stream& stream);
bool all_done(const std::vector<WorkPtr>& works);
void wait_for(const std::vector<WorkPtr>& works, Context& context);
void wait_for_worker_to_rest();
void interrupt_worker();
void drop_work_of(const Context& context);

// controls.cpp
Counts live_objects(const Context* only = nullptr);

}  // namespace stand_in

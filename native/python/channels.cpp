// Queues as Python holds them. Short `bytes` and trees go all the way here; the rest comes by way
// of Python. The GIL guards what belongs to this process, and is held for as long as any shared
// lock is.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <system_error>

#include "channels/channel.hpp"
#include "jobs.hpp"
#include "runtime/threads.hpp"
#include "trees.hpp"

namespace peerlane {
namespace {

using namespace queue;
using namespace std::chrono_literals;

constexpr size_t kLongestInline = 8 << 10;
constexpr uint8_t kBytes = 0, kTree = 4, kSpilled = 0x80;  // as in packing.py and codec.py

PyObject* keep_for_children = nullptr;

// Repeats a call for as long as it finds a lock busy. Ctrl-C interrupts it, and at `deadline` on
// the monotonic clock it raises `TimeoutError`.
template <class Call>
auto patiently(Call call, double deadline = INFINITY) {
  for (;;) {
    try {
      return call();
    } catch (Busy&) {
      if (Clock::now().time_since_epoch() / 1.0s > deadline) throw_errno(ETIMEDOUT);
      without_gil([] { std::this_thread::sleep_for(100us); });
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
  }
}

// Holds a block for as long as it lives.
class BlockRef {
 public:
  BlockRef(nb::handle channel, RawRef raw_ref) : raw_ref(raw_ref), channel_(nb::borrow(channel)) {}
  BlockRef(BlockRef&&) = default;

  ~BlockRef() {
    if (!channel_ || generation_ != Channel::generation || !Py_IsInitialized()) return;
    if (!was_live_at_a_fork(serial_)) {
      nb::inst_ptr<Channel>(channel_)->release(raw_ref.hold);
      return;
    }
    nb::error_scope in_progress;
    surviving_shutdown([&] {
      try {
        nb::handle{keep_for_children}(serial_, BlockRef(channel_, raw_ref).ageless());
      } catch (nb::python_error& error) {
        error.discard_as_unraisable(keep_for_children);
      }
    });
  }

  // False, and nothing is copied, if the source is not plain memory that no transfer is writing.
  bool fill(const View& source) {
    size_t size = source.nbytes();
    Layout to(raw_ref.address, size), from = source.layout();
    if (size > raw_ref.size || source.file ||
        !hazard_tracker().is_unclaimed(source.hull(), to.hull(size)))
      return false;
    auto move = [&] { copy({to, 0}, {from, 0}, size, false); };
    size <= 4 * kTinyCopy ? move() : without_gil(move);
    return true;
  }

  bool is_sole() {
    SharedHeap& shared_heap = nb::inst_ptr<Channel>(channel_)->shared_heap();
    return patiently([&] { return shared_heap.references(raw_ref.block); }) == 1;
  }

  void mark_cold() {
    SharedHeap& shared_heap = nb::inst_ptr<Channel>(channel_)->shared_heap();
    patiently([&] { shared_heap.mark_cold(raw_ref.block); });
  }

  static int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
    const RawRef& raw_ref = nb::inst_ptr<BlockRef>(self)->raw_ref;
    return PyBuffer_FillInfo(buffer, self, reinterpret_cast<void*>(raw_ref.address),
                             raw_ref.space ? 0 : raw_ref.size, 0, flags);
  }

  RawRef raw_ref;

 private:
  BlockRef ageless() && {
    serial_ = UINT64_MAX;
    return std::move(*this);
  }

  nb::object channel_;
  uint32_t generation_ = Channel::generation;
  uint64_t serial_ = new_block_serial();
};

// A second mapping of bytes in a block. Its `holder`, if any, keeps the block from being reused.
struct BlockMapping {
  ~BlockMapping() { munmap(reinterpret_cast<void*>(pages.begin), pages.size()); }

  static int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
    Range bytes = nb::inst_ptr<BlockMapping>(self)->bytes;
    return PyBuffer_FillInfo(buffer, self, reinterpret_cast<void*>(bytes.begin), bytes.size(), 0,
                             flags);
  }

  Range pages, bytes;
  nb::object holder;
};

std::unique_ptr<BlockMapping> map_again(Channel& channel, Address address, size_t size, int sharing,
                                        nb::object holder) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  Range pages{address / page * page, address + size};
  auto start = reinterpret_cast<Address>(channel.shared_heap().memory().map_again(pages, sharing));
  if (!start) return nullptr;
  Address end = start + pages.size();
  return std::unique_ptr<BlockMapping>(new BlockMapping{{start, end}, {end - size, end}, holder});
}

nb::list block_refs(nb::handle channel, const std::vector<RawRef>& raw_refs) {
  nb::list list;
  for (const RawRef& raw_ref : raw_refs) list.append(BlockRef(channel, raw_ref));
  return list;
}

std::optional<RawRef> warm_block(Channel& channel, size_t size) try {
  return channel.shared_heap().reuse(channel.member(), size);
} catch (Busy&) {
  return {};
}

// One reader's and sender's use of a channel. `put` and `get` are for a subclass in Python.
struct Port {
  nb::object channel;
  uint32_t reader = 0;
  bool staged = false, of_records = false, takes_trees = false;
  // The generations of the process in which Python has cleared `put` and `get` to go ahead alone.
  uint32_t puts_in = 0, gets_in = 0;
  Spinner for_room{60us}, for_messages{60us};
  Delivery spare;

  Channel& attached() {
    if (!channel) {
      nb::object kind = nb::module_::import_("peerlane._errors").attr("ClosedError");
      PyErr_SetString(kind.ptr(), "the queue is closed");
      throw nb::python_error();
    }
    return *nb::inst_ptr<Channel>(channel);
  }

  std::pair<size_t, Refusal> send(Envelope envelope, const char* bytes,
                                  std::span<const uint32_t> blocks, size_t count, bool spin) {
    Ring& ring = attached().ring();
    auto taken = [&] {
      uint64_t sum = 0;
      for (Reader& each : ring.readers()) sum += each.count.load(std::memory_order_relaxed);
      return sum;
    };
    auto result = ring.put(envelope, bytes, blocks, count);
    if (!spin || result != std::pair<size_t, Refusal>{0, Refusal::full}) return result;
    uint64_t seen = taken();
    result = ring.put(envelope, bytes, blocks, count);
    if (result.first > 0 || !for_room.spin([&] { return taken() != seen; })) return result;
    return ring.put(envelope, bytes, blocks, count);
  }

  // Calls `use` with what was taken, if anything.
  template <class Use>
  nb::object receive(size_t most, bool spin, Use use) {
    nb::object holder = channel;  // `use` can run any code
    Channel& own = attached();
    Ring& ring = own.ring();
    Reader& cursor = ring.readers()[reader];
    auto has_message = [&] {
      uint64_t position = cursor.position.load(std::memory_order_relaxed);
      return position != ring.header().tail.position.load(std::memory_order_relaxed);
    };
    Delivery delivery = std::move(spare);
    Refusal refusal = ring.take(cursor, own.member(), most, delivery);
    if (delivery.envelopes.empty() && spin && refusal == Refusal::none &&
        for_messages.spin(has_message))
      refusal = ring.take(cursor, own.member(), most, delivery);
    nb::object result = use(holder, delivery, refusal);
    if (delivery.bytes.capacity() <= 1 << 20) {
      delivery.envelopes.clear(), delivery.bytes.clear(), delivery.raw_refs.clear();
      spare = std::move(delivery);
    }
    return result;
  }
};

nb::object as_tuple(nb::handle channel, const Delivery& taken) {
  nb::list held = block_refs(channel, taken.raw_refs);
  return nb::make_tuple(taken.envelopes[0].kind, nb::bytes(taken.bytes.data(), taken.bytes.size()),
                        held, taken.envelopes[0].checksum, channel);
}

// True for the arguments of a call that blocks, and None for those that Python has to check.
std::optional<bool> blocks(nb::handle block, nb::handle timeout) {
  if (block.is(Py_False)) return false;
  double seconds = 1;
  bool is_plain = timeout.is_none() || (nb::try_cast(timeout, seconds) && seconds >= 0);
  return block.is(Py_True) && is_plain ? std::optional(seconds > 0) : std::nullopt;
}

// The short way for messages without arrays. Returns how many have gone; the rest are Python's.
size_t send_short(Port& port, uint8_t kind, nb::bytes bytes, size_t count, nb::handle block,
                  nb::handle timeout) {
  auto spin = blocks(block, timeout);
  size_t size = bytes.size() / count, sent = 0;
  if (port.puts_in != Channel::generation || !spin || size > kLongestInline) return 0;
  Envelope envelope{static_cast<uint32_t>(size), 0, size, 0, kind, port.staged};
  while (size_t more =
             port.send(envelope, bytes.c_str() + sent * size, {}, count - sent, *spin).first)
    if ((sent += more) == count) break;
  return sent;
}

// The same for a lone NumPy array that fits a warm block. True if it has gone, and None if nothing
// has happened. If the queue had no room, the block reference that has been filled.
nb::object send_array(Port& port, uint8_t kind, nb::bytes label, nb::object array, nb::handle block,
                      nb::handle timeout) {
  auto spin = blocks(block, timeout);
  if (port.puts_in != Channel::generation || !spin || label.size() > kLongestInline)
    return nb::none();
  View source = from_numpy(std::move(array), {}, {});
  nb::object holder = port.channel;  // another thread may close the handle meanwhile
  auto raw_ref = warm_block(port.attached(), source.nbytes());
  if (!raw_ref) return nb::none();
  BlockRef block_ref(holder, *raw_ref);
  if (!block_ref.fill(source)) return nb::none();
  auto size = static_cast<uint32_t>(label.size());
  Envelope envelope{size, 1, size + source.nbytes(), 0, kind, port.staged};
  bool sent =
      port.channel && port.send(envelope, label.c_str(), {&raw_ref->block, 1}, 1, *spin).first;
  return sent ? nb::bool_(true) : nb::cast(std::move(block_ref));
}

// The same for a tree. A long one goes in a warm block, with its length in the ring.
bool send_tree(Port& port, nb::handle message, nb::handle block, nb::handle timeout) {
  auto spin = blocks(block, timeout);
  auto is_open = [&] { return port.takes_trees && port.puts_in == Channel::generation; };
  if (!spin || !is_open()) return false;
  static std::string spare;
  std::string bytes = std::move(spare);
  bytes.clear();
  bool is_tree = encode_tree(message, bytes) && is_open();  // encoding can run any code
  uint64_t size = bytes.size();
  bool sent = false;
  if (is_tree && size <= kLongestInline) {
    sent = port.send({uint32_t(size), 0, size, 0, kTree, port.staged}, bytes.data(), {}, 1, *spin)
               .first;
  } else if (auto raw_ref = is_tree ? warm_block(port.attached(), size) : std::nullopt) {
    BlockRef held(port.channel, *raw_ref);
    std::memcpy(reinterpret_cast<void*>(raw_ref->address), bytes.data(), size);
    Envelope envelope{sizeof size, 1, size, 0, kTree | kSpilled, port.staged};
    sent =
        port.send(envelope, reinterpret_cast<char*>(&size), {&raw_ref->block, 1}, 1, *spin).first;
  }
  spare = std::move(bytes);
  return sent;
}

// Returns the message, or else what Python's `decode` takes, if memory has run out.
nb::object receive_tree(nb::handle channel, Delivery& taken, bool& is_decoded) {
  std::string_view bytes(taken.bytes.data(), taken.bytes.size());
  nb::object held;
  if (!taken.raw_refs.empty()) {
    uint64_t size;
    std::memcpy(&size, bytes.data(), sizeof size);
    bytes = {reinterpret_cast<char*>(taken.raw_refs[0].address), size};
    held = as_tuple(channel, taken);
  }
  try {
    nb::object message = decode_tree(bytes);
    return is_decoded = true, message;
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_MemoryError)) throw;
  } catch (std::bad_alloc&) {
  }
  return held ? held : as_tuple(channel, taken);
}

void put(WithObject<Port> self, nb::handle message, nb::handle block, nb::handle timeout) {
  if (PyBytes_CheckExact(message.ptr())
          ? !self.p->of_records &&
                send_short(*self.p, kBytes, nb::borrow<nb::bytes>(message), 1, block, timeout)
          : send_tree(*self.p, message, block, timeout))
    return;
  surviving_shutdown([&] { self.h.attr("put_any")(message, block, timeout); });
}

nb::object get(WithObject<Port> self, nb::handle block, nb::handle timeout) {
  Port& port = *self.p;
  auto spin = blocks(block, timeout);
  nb::object found;
  bool is_plain = false;
  if (port.gets_in == Channel::generation && spin)
    found = port.receive(1, *spin, [&](nb::handle channel, Delivery& taken, Refusal) {
      if (taken.envelopes.empty()) return nb::object();
      if ((taken.envelopes[0].kind & ~kSpilled) == kTree)
        return receive_tree(channel, taken, is_plain);
      is_plain = taken.envelopes[0].kind == kBytes && taken.raw_refs.empty();
      if (is_plain) return nb::object(nb::bytes(taken.bytes.data(), taken.bytes.size()));
      return as_tuple(channel, taken);
    });
  if (!is_plain)
    surviving_shutdown([&] {
      found = found ? self.h.attr("decode")(found) : self.h.attr("get_any")(block, timeout);
    });
  return found;
}

std::pair<size_t, Refusal> send(WithObject<Port> self, uint8_t kind, nb::bytes bytes, size_t first,
                                size_t count, nb::list held, uint64_t weight, uint32_t checksum,
                                bool staged, bool spin) {
  std::vector<uint32_t> blocks;
  for (nb::handle block_ref : held) blocks.push_back(nb::cast<BlockRef&>(block_ref).raw_ref.block);
  auto size = static_cast<uint32_t>(bytes.size() / count);
  Envelope envelope{size, static_cast<uint32_t>(blocks.size()), weight, checksum, kind, staged};
  return self.p->send(envelope, bytes.c_str() + first * size, blocks, count - first, spin);
}

nb::object receive(WithObject<Port> self, bool takes, bool spin) {
  return self.p->receive(takes, spin, [](nb::handle channel, Delivery& taken, Refusal refusal) {
    return taken.envelopes.empty() ? nb::cast(refusal) : as_tuple(channel, taken);
  });
}

nb::object receive_joined(WithObject<Port> self, size_t most, bool spin) {
  if (self.p->gets_in != Channel::generation) return nb::cast(Refusal::busy);
  return self.p->receive(most, spin, [](nb::handle, Delivery& taken, Refusal refusal) {
    if (taken.envelopes.empty()) return nb::cast(refusal);
    return nb::object(nb::bytearray(taken.bytes.data(), taken.bytes.size()));
  });
}

EventCount& event_count(Channel& channel, Role waiter) {
  auto& header = channel.ring().header();
  return waiter == kSends ? header.room : header.messages;
}

// For the one thread that waits on behalf of all tasks. Its own event count tells it of new ones.
void bind_watcher(nb::module_& module) {
  static EventCount own;
  module.def("arm_watcher", [] { return own.arm(); });
  module.def("notify_watcher", [] { own.notify(); });
  module.def("sleep_on_all", [](const std::vector<std::tuple<Channel*, Role, uint32_t>>& awaited,
                                uint32_t own_epoch, double seconds) {
    std::vector<std::pair<EventCount*, uint32_t>> event_counts;
    for (auto [channel, role, epoch] : awaited)
      event_counts.emplace_back(&event_count(*channel, role), epoch);
    event_counts.emplace_back(&own, own_epoch);
    auto most = std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
    return without_gil([&] { return EventCount::sleep(event_counts, most); });
  });
}

void bind_channel(nb::module_& module) {
  nb::class_<Channel>(module, "Channel", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Channel* channel, nb::handle file, uint64_t index, uint64_t capacity,
             uint64_t max_bytes, Policy policy, uint32_t readers, bool broadcast) {
            int fd = nb::cast<int>(file.attr("fd"));
            Limits limits{capacity, max_bytes, policy, readers, broadcast};
            patiently([&] { new (channel) Channel(fd, index, limits); });
          },
          nb::keep_alive<1, 2>())
      .def_ro_static("SPAN", &Channel::kSpan)
      .def_ro_static("MOST_READERS", &Ring::kMostReaders)
      .def_ro_static("LONGEST_INLINE", &kLongestInline)
      .def_ro_static("PINNED_FROM", &SharedHeap::kPinnedFrom)
      .def("join", [](Channel& self, uint32_t roles,
                      double deadline) { patiently([&] { self.join(roles); }, deadline); })
      .def("attend",
           [](Channel& self, uint32_t reader, Interest interest, double deadline) {
             patiently([&] { self.attend(reader, interest); }, deadline);
           })
      .def("take_leave",
           [](Channel& self) {
             try {
               self.take_leave();
               if (self.is_alone()) self.shared_heap().trim();
             } catch (Busy&) {  // a later sweep does the rest
             }
           })
      .def("sweep",
           [](Channel& self, bool now) {
             try {
               self.sweep(now);
             } catch (Busy&) {
             }
           })
      .def("count_death", &Channel::count_death)
      .def("set_quarantined", [](Channel& self, uint64_t arrays,
                                 uint64_t bytes) { self.set_quarantined({arrays, bytes}); })
      .def("quarantined",
           [](Channel& self) {
             auto [arrays, bytes] = self.quarantined();
             return std::pair(arrays, bytes);
           })
      .def_prop_rw(
          "segment_revision", [](Channel& self) { return self.segment_revision().load(); },
          [](Channel& self, uint32_t revision) { self.segment_revision() = revision; })
      .def("deaths",
           [](Channel& self, Role role) {
             return std::pair(self.deaths(role).count.load(), self.deaths(role).last_pid.load());
           })
      .def("allocate",
           [](WithObject<Channel> self, uint64_t size, double deadline) {
             auto allocate = [&] { return self.p->shared_heap().allocate(self.p->member(), size); };
             return BlockRef(self.h, patiently(allocate, deadline));
           })
      .def("reuse",
           [](WithObject<Channel> self, uint64_t size) {
             auto raw_ref = warm_block(*self.p, size);
             return raw_ref ? nb::cast(BlockRef(self.h, *raw_ref)) : nb::none();
           })
      .def("allocate_in",
           [](WithObject<Channel> self, uint32_t space, uint64_t capacity,
              const std::vector<uint64_t>& sizes, double deadline) {
             auto allocate = [&] {
               return self.p->shared_heap().allocate_in(self.p->member(), space, capacity, sizes);
             };
             return block_refs(self.h, patiently(allocate, deadline));
           })
      .def("map_privately",
           [](Channel& self, Address address, size_t size, nb::object holder) {
             return map_again(self, address, size, MAP_PRIVATE, holder);
           })
      .def("map_again", [](Channel& self, Address address,
                           size_t size) { return map_again(self, address, size, MAP_SHARED, {}); })
      .def_prop_ro("punches", [](Channel& self) { return self.shared_heap().punches(); })
      .def("trim_by",
           [](Channel& self, double deadline) {
             return patiently([&] { return self.shared_heap().trim(); }, deadline);
           })
      .def("trim_unless_busy",
           [](Channel& self) -> uint64_t {
             try {
               return self.shared_heap().trim();
             } catch (Busy&) {
               return 0;
             }
           })
      .def("resize",
           [](Channel& self, uint64_t room, double deadline) {
             return patiently([&] { return self.ring().resize(room); }, deadline);
           })
      .def("shut_down", [](Channel& self) { patiently([&] { self.ring().shut_down(); }); })
      .def(
          "clear",
          [](Channel& self, uint32_t reader, double deadline) {
            auto clear = [&] { return self.ring().clear(self.ring().readers()[reader]); };
            return patiently(clear, deadline);
          },
          "reader"_a, "deadline"_a = INFINITY)
      .def("arm", [](Channel& self, Role waiter) { return event_count(self, waiter).arm(); })
      .def("notify", [](Channel& self, Role waiter) { event_count(self, waiter).notify(); })
      .def("was_notified",
           [](Channel& self, Role waiter, uint32_t epoch) {
             return event_count(self, waiter).was_notified(epoch);
           })
      .def("sleep",
           [](Channel& self, Role waiter, uint32_t epoch, double seconds) {
             auto most = std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
             return without_gil([&] { return event_count(self, waiter).sleep(epoch, most); });
           })
      .def("available",
           [](Channel& self, Role waiter) { return self.ring().available(waiter == kSends); })
      .def(
          "exclusive_sleepers",
          [](Channel& self, Role waiter) { return event_count(self, waiter).exclusive_sleepers(); })
      .def("sleep_exclusively",
           [](Channel& self, Role waiter, uint32_t epoch, double seconds) {
             auto most = std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
             auto available = [&] { return self.ring().available(waiter == kSends); };
             without_gil(
                 [&] { event_count(self, waiter).sleep_exclusively(epoch, most, available); });
           })
      .def("counters", [](Channel& self) {
        auto& header = self.ring().header();
        nb::list readers;
        for (Reader& each : self.ring().readers()) {
          Totals head = each.load();
          readers.append(nb::make_tuple(head.count, head.bytes, head.marked,
                                        each.latency_sum.load(), each.latency_samples.load(),
                                        each.pid.load(), each.abandoned.load()));
        }
        Totals tail = header.tail.load();
        return nb::make_tuple(tail.count, tail.bytes, tail.marked, header.refused.load(),
                              header.capacity.load(), uint64_t{1} << header.order, readers);
      });
}

void raise_os_error(const std::exception_ptr& thrown, void*) try {
  std::rethrow_exception(thrown);
} catch (std::system_error& error) {
  nb::object named =
      nb::module_::import_("peerlane._errors").attr("os_error")(error.code().value());
  PyErr_SetObject(named.type().ptr(), named.ptr());
} catch (Lease::Unsupported&) {
  PyErr_SetString(nb::module_::import_("peerlane._errors").attr("DeviceError").ptr(),
                  "this kernel has no open-file-description locks, which queues, versions and "
                  "shared buffers need; under gVisor, update runsc to 20240729 or later");
}

}  // namespace

void bind_queues(nb::module_& module) {
  nb::register_exception_translator(raise_os_error);
  nb::enum_<Role>(module, "Role", nb::is_arithmetic())
      .value("SENDS", kSends)
      .value("RECEIVES", kReceives);
  nb::enum_<Interest>(module, "Interest")
      .value("NONE", Interest::none)
      .value("HOLDS", Interest::holds)
      .value("RECEIVES", Interest::receives);
  nb::enum_<Policy>(module, "Policy")
      .value("BLOCK", Policy::block)
      .value("DROP_OLDEST", Policy::drop_oldest)
      .value("DROP_NEW", Policy::drop_new)
      .value("GROW", Policy::grow);
  nb::enum_<Refusal>(module, "Refusal")
      .value("NONE", Refusal::none)
      .value("FULL", Refusal::full)
      .value("RESIZE_RING", Refusal::resize_ring)
      .value("SHUT_DOWN", Refusal::shut_down)
      .value("BUSY", Refusal::busy)
      .value("QUARANTINE", Refusal::quarantine);
  module.def("keep_block_refs_with",
             [](nb::object keep) { keep_for_children = keep.release().ptr(); });

  nb::class_<Lease>(module, "Lease")
      .def(nb::init<int, bool>())
      .def_static("lock", &Lease::lock)
      .def_static(
          "add_to",
          [](nb::list leases, int fd, uint64_t byte, bool only) {
            int locked = Lease::lock(fd, byte, only);
            if (locked >= 0) leases.append(std::make_unique<Lease>(locked, false));
            return locked >= 0;
          },
          "leases"_a, "fd"_a, "byte"_a, "only"_a)
      .def_static("is_held", &Lease::is_held);

  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(BlockRef::get_buffer)},
                                {}};
  nb::class_<BlockRef>(module, "BlockRef", nb::type_slots(slots))
      .def_prop_ro("space", [](BlockRef& block_ref) { return block_ref.raw_ref.space; })
      .def_prop_ro("address", [](BlockRef& block_ref) { return block_ref.raw_ref.address; })
      .def_prop_ro("nbytes", [](BlockRef& block_ref) { return block_ref.raw_ref.size; })
      .def_prop_ro("cold", [](BlockRef& block_ref) { return block_ref.raw_ref.cold; })
      .def("is_sole", &BlockRef::is_sole)
      .def("mark_cold", &BlockRef::mark_cold)
      .def("fill", &BlockRef::fill);

  static PyType_Slot mapping_slots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void*>(BlockMapping::get_buffer)}, {}};
  nb::class_<BlockMapping>(module, "BlockMapping", nb::type_slots(mapping_slots))
      .def_prop_ro("address", [](BlockMapping& mapping) { return mapping.bytes.begin; })
      .def_prop_ro("size", [](BlockMapping& mapping) { return mapping.bytes.size(); });

  bind_channel(module);
  bind_watcher(module);
  nb::class_<Port>(module, "Port")
      .def(nb::init<>())
      .def("put", put, "message"_a.none(), "block"_a.none() = true, "timeout"_a = nb::none(),
           "Sends a copy of any picklable object. Raises `queue.Full` if no room comes in time.")
      .def("put", put, "obj"_a.none(), "block"_a.none() = true, "timeout"_a = nb::none())
      .def("get", get, "block"_a.none() = true, "timeout"_a = nb::none(),
           "Takes the next message. Raises `queue.Empty` if none comes in time.")
      .def("send", send)
      .def("send_short", send_short, "kind"_a, "payload"_a, "count"_a, "block"_a.none(),
           "timeout"_a.none())
      .def("send_array", send_array, "kind"_a, "label"_a, "array"_a, "block"_a.none(),
           "timeout"_a.none())
      .def_rw("takes_trees", &Port::takes_trees)
      .def("receive", receive)
      .def("receive_joined", receive_joined)
      .def(
          "plug",
          [](Port& port, nb::handle channel, uint32_t reader, bool staged, bool of_records) {
            port.puts_in = port.gets_in = 0;
            port.reader = reader, port.staged = staged, port.of_records = of_records;
            port.channel = channel.is_none() ? nb::object() : nb::borrow(channel);
          },
          "channel"_a.none(), "reader"_a, "staged"_a, "of_records"_a)
      .def("allow", [](Port& port, Role role, bool allowed) {
        bool goes = allowed && port.channel;
        (role == kSends ? port.puts_in : port.gets_in) = goes ? Channel::generation : 0;
      });
}

}  // namespace peerlane

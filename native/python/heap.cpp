// A pool's warm path: blocks come off a free list, and go back when their last view is dropped.
// The GIL guards all of it. Growing, trimming and every unusual release are Python's.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <sys/mman.h>

#include "bindings.hpp"
#include "memory/free_list.hpp"
#include "runtime/threads.hpp"

namespace peerlane {
namespace {

uint64_t next_serial = 0, intercept_below = 0;

// What a pool's heaps have in common.
struct Counters {
  size_t limit;
  bool closed = false;
  size_t allocated_bytes = 0, peak_bytes = 0, allocations = 0, deallocations = 0, hits = 0;
};

struct Heap {
  Counters& counters;
  FreeList& free;
  nb::object device, dtype, store;
  size_t alignment;
  bool streams_reach;  // so a block that has been lent may be in use after its release
  bool splits_freely;  // if not, a small block would keep a whole large range from the system
};

class Block {
 public:
  static constexpr const char* kName = "peerlane.Block";

  Block(nb::handle heap, Range range, size_t nbytes, bool pooled)
      : heap_(nb::borrow(heap)), range_(range), nbytes_(nbytes), pooled_(pooled) {}
  Block(const Block&) = delete;

  ~Block() {
    if (!Py_IsInitialized()) return;
    Heap& heap = *nb::inst_ptr<Heap>(heap_);
    hazard_tracker().forget(range_);
    heap.counters.allocated_bytes -= nbytes_, ++heap.counters.deallocations;
    bool lent = export_state != 0 && heap.streams_reach;
    if (pooled_ && !lent && !shared && !heap.counters.closed && !was_live_at_a_fork(serial_)) {
      heap.free.add(range_);
      return;
    }
    nb::error_scope in_progress;
    surviving_shutdown([&] {
      try {
        heap.store.attr("release")(range_.begin, range_.size(), serial_, pooled_, lent);
      } catch (nb::python_error& error) {
        error.discard_as_unraisable(heap.store);
      }
    });
    drop(heap_);
  }

  static Block* behind(nb::handle owner) {
    if (!PyCapsule_IsValid(owner.ptr(), kName)) return nullptr;
    return static_cast<Block*>(PyCapsule_GetPointer(owner.ptr(), kName));
  }

  nb::tuple place() const {
    return nb::make_tuple(nb::inst_ptr<Heap>(heap_)->store, range_.begin, range_.size());
  }

  int export_state = 0;
  bool shared = false;  // with other processes

 private:
  nb::object heap_;
  Range range_;
  size_t nbytes_;
  bool pooled_;
  uint64_t serial_ = new_block_serial();
};

View adopt(WithObject<Heap> self, Address address, size_t size, size_t nbytes, bool pooled) {
  Heap& heap = *self.p;
  Counters& counters = heap.counters;
  counters.allocated_bytes += nbytes, ++counters.allocations;
  counters.peak_bytes = std::max(counters.peak_bytes, counters.allocated_bytes);
  nb::object block =
      owning(new Block(self.h, {address, address + size}, nbytes, pooled), Block::kName);
  Axis bytes{static_cast<int64_t>(nbytes), 1};
  return {std::move(block), heap.device, heap.dtype, address, 1, {bytes}, true, true};
}

std::optional<View> take(WithObject<Heap> self, nb::handle request) {
  Heap& heap = *self.p;
  Counters& counters = heap.counters;
  if (!PyLong_CheckExact(request.ptr())) return {};
  size_t nbytes;
  if (counters.closed || !nb::try_cast(request, nbytes) ||
      nbytes > counters.limit - counters.allocated_bytes)
    return {};
  size_t size = align_up(std::max<size_t>(nbytes, 1), heap.alignment);
  size_t largest = heap.splits_freely ? SIZE_MAX : 8 * std::max<size_t>(size, 1 << 20);
  auto address = heap.free.take(size, heap.alignment, largest);
  if (!address) return {};
  ++counters.hits;
  return adopt(self, *address, size, nbytes, true);
}

}  // namespace

uint64_t new_block_serial() { return next_serial++; }
bool was_live_at_a_fork(uint64_t serial) { return serial < intercept_below; }

void bind_heap(nb::module_& module) {
  // Collapsing gives huge pages even where they are off for shared memory, in a fraction of the
  // time that small ones take. It wants one small page in each to start from.
  module.def("collapse", [](Address start, size_t size, size_t threads) {
    constexpr size_t kHugePage = 2 << 20, kChunk = 4 * kHugePage;
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1
    size_t count = (size + kChunk - 1) / kChunk;
    without_gil([&] {
      share_out("peerlane-pages", count, std::min(count, threads), [&](size_t nth) {
        char* first = reinterpret_cast<char*>(start) + nth * kChunk;
        size_t length = std::min(kChunk, size - nth * kChunk);
        for (size_t offset = 0; offset < length; offset += kHugePage) first[offset] = 0;
        madvise(first, length, kCollapse);
      });
    });
  });

  nb::class_<FreeList>(module, "FreeList")
      .def(nb::init<>())
      .def_prop_ro("bytes", &FreeList::bytes)
      .def("add",
           [](FreeList& free, Address begin, size_t size) { free.add({begin, begin + size}); })
      .def("take",
           [](FreeList& free, size_t size, size_t alignment) { return free.take(size, alignment); })
      .def("remove", [](FreeList& free, Address begin,
                        size_t size) { return free.remove({begin, begin + size}); })
      .def("take_up_to", [](FreeList& free, size_t most, size_t unit) {
        auto taken = free.take_between(unit, align_up(most, unit), unit);
        return taken ? std::optional(std::pair(taken->begin, taken->size())) : std::nullopt;
      });

  nb::class_<Counters>(module, "Counters")
      .def(nb::init<size_t>())
      .def_rw("closed", &Counters::closed)
      .def_ro("allocated_bytes", &Counters::allocated_bytes)
      .def_ro("peak_bytes", &Counters::peak_bytes)
      .def_ro("allocations", &Counters::allocations)
      .def_ro("deallocations", &Counters::deallocations)
      .def_ro("hits", &Counters::hits);
  nb::class_<Heap>(module, "Heap")
      .def(nb::init<Counters&, FreeList&, nb::object, nb::object, nb::object, size_t, bool, bool>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("take", take, "nbytes"_a.none())
      .def("adopt", adopt);
  module.def("lend", [](nb::handle owner, int export_state) {
    if (Block* block = Block::behind(owner))
      block->export_state = std::max(block->export_state, export_state);
  });
  module.def("mark_shared", [](nb::handle owner) -> nb::object {
    Block* block = Block::behind(owner);
    if (!block) return nb::none();
    block->shared = true;
    return block->place();
  });
  module.def("export_state_of", [](nb::handle owner) {
    Block* block = Block::behind(owner);
    return block ? block->export_state : 0;
  });
  module.def("next_block_serial", [] { return next_serial; });
  module.def("intercept_blocks_below", [](uint64_t serial) { intercept_below = serial; });
}

}  // namespace peerlane

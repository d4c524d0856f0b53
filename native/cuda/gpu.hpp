// A GPU's primary context, with its streams and events. A failed driver call throws `Error`.
#pragma once

#include <optional>

#include "cuda/driver.hpp"

namespace peerlane::cuda {

// A stream or an event, which is recycled or destroyed with its last owner.
using Resource = std::shared_ptr<void>;

// Python makes one for each GPU that it uses, and never destroys it.
struct Gpu {
  Handle context;
  bool takes_batches;
  std::vector<Handle> spare_streams, spare_urgent_streams, spare_events;

  // Within its scope the context is current, and the thread's capture mode is relaxed. Only a call
  // about a capturing stream, or about the whole context, then invalidates a graph capture.
  class Current {
   public:
    explicit Current(const Gpu& gpu) : Current(gpu.context) {}
    explicit Current(Handle context);
    Current(const Current&) = delete;
    ~Current();

   private:
    int capture_mode_ = 2;  // relaxed
  };

  // These need the context to be current.
  // The stream has to be idle again when it is let go of. An urgent one has the highest priority.
  Resource idle_stream(bool urgent = false);
  Resource new_stream();
  Resource record(Handle stream);
  Resource record_all_streams();
};

// While this is on, streams and events are recycled. Turning it off destroys the spare ones.
void keep_spares(bool keep);
// In a forked child, where they are the parent's.
void abandon_resources();

// A point in the work of other code's streams.
struct Fence {
  Gpu* gpu;
  Resource event;
  Address queue;  // fences with the same one are passed in order
};

// A stream on which other code works.
struct Stream {
  Gpu* gpu;
  Handle handle;
  Resource owned;  // if it was made for a DLPack producer to hold up

  Address identity() const;
  // Whether work that is put on it now would become part of a graph capture.
  bool is_capturing() const;
  // A fence behind the work so far, unless there is none. It refuses a stream that is capturing.
  std::optional<Fence> mark() const;
  void wait_for(const Resource& event) const;
};

}  // namespace peerlane::cuda

// An agent of NIXL, through the C interface that its wheels ship. Python finds the library, so the
// build needs none of NIXL. Not thread-safe. Bytes move only during `receive` and `progress`.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>

#include "copy/layout.hpp"

namespace peerlane::network {

// Registered memory, as another host has to know it.
struct Region {
  uint64_t key;  // random, so only those who have been told can name it
  Address address;
  size_t size;
  bool on_gpu;
  std::string metadata;
};

// A run of bytes that goes from a region here to one on another host.
struct Write {
  const Region *source, *target;
  size_t source_offset, target_offset, size;
};

class Nixl {
 public:
  using Handle = void*;
  enum class Outcome { under_way, arrived, failed };

  // Throws `std::runtime_error`, as `register_memory` does.
  Nixl(const std::string& library, const std::string& name,
       const std::map<std::string, std::string>& parameters);
  Nixl(const Nixl&) = delete;
  ~Nixl();

  // What another agent needs to connect to this one.
  std::string metadata();
  // Registers the region, and fills in its metadata.
  void register_memory(Region& region);
  void deregister_memory(const Region& region);

  // Connects to an agent, or takes in one of its regions.
  bool load(const std::string& metadata);
  void forget(const std::string& agent);
  bool send(const std::string& agent, std::string_view message);
  void receive(const std::function<void(const char* agent, std::string_view message)>& hear);

  // Returns null if the writes cannot begin. Their sources lie on one device, as do their targets.
  Handle start(const std::string& agent, std::span<const Write> writes);
  Outcome progress(Handle request);
  // It does not stop the request's bytes.
  void release(Handle request);

 private:
  struct Functions;
  class Owned;

  Owned list_of(const Region& region);

  std::unique_ptr<Functions> call_;
  Handle agent_ = nullptr;
};

}  // namespace peerlane::network

// What two transports tell each other, in NIXL's notifications.
#pragma once

#include <cstring>

#include "network/nixl.hpp"

namespace peerlane::network {

// A packet's first byte.
enum class Packet : char {
  message,    // for Python
  heartbeat,  // its own number, and that of the last one that its sender has heard
  writing,    // bytes follow, so the receiver should keep looking
  read,       // a number, the regions to write to, and then `ReadRun`s
  answer,     // the number of a read, and whether its bytes have arrived
};

struct ReadRun {
  uint64_t source_key, source_offset, target_key, target_offset, size;
};

class PacketWriter {
 public:
  explicit PacketWriter(Packet kind) { put(kind); }

  PacketWriter& put(const auto& value) {
    return append({reinterpret_cast<const char*>(&value), sizeof value});
  }
  PacketWriter& put(const Region& region) {
    put(region.key).put(region.address).put(region.size).put(char{region.on_gpu});
    return put(region.metadata.size()).append(region.metadata);
  }
  PacketWriter& append(std::string_view bytes) { return bytes_ += bytes, *this; }

  operator std::string_view() const { return bytes_; }

 private:
  std::string bytes_;
};

// Throws `std::out_of_range` at a packet that is too short.
class PacketReader {
 public:
  explicit PacketReader(std::string_view bytes) : rest_(bytes) {}

  template <class Value>
  Value get() {
    Value value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  Region get_region() {
    return {get<uint64_t>(), get<Address>(), get<size_t>(), get<char>() != 0,
            std::string(take(get<size_t>()))};
  }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(size_t size) {
    std::string_view taken = rest_.substr(0, size);
    rest_ = rest_.substr(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace peerlane::network

// The simulated machine, as the environment describes it. The driver and NVML share this view.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace stand_in {

constexpr int kMostGpus = 16;
constexpr char kGpuName[] = "Stand-in GPU (simulated)";

// For mistakes that a real driver would let pass, and punish later or never.
[[noreturn]] inline void die(const std::string& what) {
  std::fprintf(stderr, "stand-in driver: %s\n", what.c_str());
  std::abort();
}

inline std::string text_setting(const char* name, const char* otherwise) {
  const char* text = std::getenv(name);
  return text && *text ? text : otherwise;
}

inline uint64_t number_setting(const char* name, uint64_t otherwise, uint64_t most = UINT64_MAX) {
  std::string text = text_setting(name, "");
  if (text.empty()) return otherwise;
  char* end;
  uint64_t number = std::strtoull(text.c_str(), &end, 10);
  if (*end || number > most) die(std::string(name) + " cannot be " + text);
  return number;
}

// What becomes of a copy over a peer link.
enum class P2p { ok, none, zeros, hang };

inline P2p p2p_named(const std::string& name) {
  if (name == "ok") return P2p::ok;
  if (name == "none") return P2p::none;
  if (name == "zeros") return P2p::zeros;
  if (name == "hang") return P2p::hang;
  die("there is no peer-to-peer mode called " + name);
}

inline bool is_dgx1(const std::string& wiring) {
  if (wiring != "" && wiring != "dgx1") die("there is no wiring called " + wiring);
  return wiring == "dgx1";
}

// A DGX-1's hybrid cube mesh: the GPU at the other end of each NVLink of each GPU.
constexpr int kCubeMesh[8][6] = {{1, 2, 3, 3, 4, 4}, {0, 2, 2, 3, 5, 5}, {0, 1, 1, 3, 3, 6},
                                 {0, 0, 1, 2, 2, 7}, {0, 0, 5, 6, 7, 7}, {1, 1, 4, 6, 6, 7},
                                 {2, 4, 5, 5, 7, 7}, {3, 4, 4, 5, 6, 6}};

// GPUs are named by their place in the machine.
struct Machine {
  bool has_nvlink(int gpu, int other) const {
    if (!dgx1) return nvlinks > 0;
    for (int end : kCubeMesh[gpu])
      if (end == other) return true;
    return false;
  }

  bool are_peers(int gpu, int other) const {
    return p2p != P2p::none && (!dgx1 || gpu / 4 == other / 4 || has_nvlink(gpu, other));
  }

  bool dgx1 = is_dgx1(text_setting("STAND_IN_WIRING", ""));
  int gpus = dgx1 ? 8 : number_setting("STAND_IN_GPUS", 2, kMostGpus);
  int driver_version = number_setting("STAND_IN_DRIVER", 13000, 13999);
  unsigned nvlinks = dgx1 ? 6 : number_setting("STAND_IN_NVLINKS", 0, 36);
  size_t memory = number_setting("STAND_IN_MEMORY", uint64_t{8} << 30);
  bool mig = number_setting("STAND_IN_MIG", 0, 1);
  bool grace = number_setting("STAND_IN_GRACE", 0, 1);
  P2p p2p = p2p_named(text_setting("STAND_IN_P2P", "ok"));
};

// A GPU by its place in the machine, which CUDA_VISIBLE_DEVICES does not change.
struct Gpu {
  // No real device is likely to be found in sysfs under this domain.
  static constexpr unsigned kPciDomain = 0xFE;

  unsigned pci_bus() const { return 0x1A + 0x0B * index; }

  std::array<uint8_t, 16> uuid() const {
    std::array<uint8_t, 16> bytes;
    for (int i = 0; i < 16; ++i) bytes[i] = 0x5A + 0x25 * index + 0x3D * i;
    return bytes;
  }

  std::string uuid_text() const {
    std::string text = "GPU";
    for (int i = 0; uint8_t byte : uuid()) {
      if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
      text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
      ++i;
    }
    return text;
  }

  int index = 0;
};

}  // namespace stand_in

// libnvidia-ml.so.1: who the simulated GPUs are, and how they are wired.
#include <unistd.h>

#include <atomic>

#include "machine.hpp"

namespace stand_in {
namespace {

enum Status { kOk, kUninitialized, kBadArgument, kUnsupported, kNotFound = 6, kTooSmall };

struct PciInfo {
  char short_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

struct FieldValue {
  unsigned field, scope;
  int64_t timestamp, latency;
  int type;
  Status status;
  uint64_t value;
};

const Machine machine;
std::atomic<int> users;

// Handles point into this.
const auto gpus = [] {
  std::array<Gpu, kMostGpus> all;
  for (int index = 0; index < kMostGpus; ++index) all[index] = {index};
  return all;
}();

Status check(const Gpu* gpu) {
  if (users == 0) return kUninitialized;
  return gpu >= gpus.data() && gpu < gpus.data() + machine.gpus ? kOk : kBadArgument;
}

Status check(const Gpu* gpu, const Gpu* other) { return check(gpu) ? check(gpu) : check(other); }

Status check_link(const Gpu* gpu, unsigned link) {
  if (Status status = check(gpu)) return status;
  return machine.nvlinks == 0 ? kUnsupported : link < machine.nvlinks ? kOk : kBadArgument;
}

template <class T, class Value>
Status answer(Status status, T* result, Value value) {
  if (status != kOk) return status;
  if (!result) return kBadArgument;
  *result = value;
  return kOk;
}

Status answer_text(const std::string& text, char* result, unsigned size) {
  if (!result) return kBadArgument;
  return std::snprintf(result, size, "%s", text.c_str()) < int64_t{size} ? kOk : kTooSmall;
}

template <class Accept>
Status find_gpu(const Gpu** result, Accept accept) {
  if (users == 0) return kUninitialized;
  for (int index = 0; index < machine.gpus; ++index)
    if (accept(gpus[index])) return answer(kOk, result, &gpus[index]);
  return kNotFound;
}

PciInfo pci_info(unsigned bus, unsigned product) {
  constexpr unsigned kNvidia = 0x10DE;
  PciInfo info{{}, Gpu::kPciDomain, bus, 0, product << 16 | kNvidia, 0, {}};
  std::snprintf(info.short_bus_id, sizeof info.short_bus_id, "%04X:%02X:00.0", info.domain,
                bus & 0xFF);
  std::snprintf(info.bus_id, sizeof info.bus_id, "%08X:%02X:00.0", info.domain, bus);
  return info;
}

}  // namespace

EXPORTED Status nvmlInitWithFlags(unsigned) { return ++users, kOk; }
EXPORTED Status nvmlInit_v2() { return nvmlInitWithFlags(0); }
EXPORTED Status nvmlInit() { return nvmlInitWithFlags(0); }
EXPORTED Status nvmlShutdown() { return users == 0 ? kUninitialized : (--users, kOk); }

EXPORTED const char* nvmlErrorString(unsigned status) {
  const char* texts[] = {"Success",       "Uninitialized", "Invalid Argument", "Not Supported",
                         "No Permission", "Initialized",   "Not Found",        "Insufficient Size"};
  return status < std::size(texts) ? texts[status] : "Unknown Error";
}

// PyTorch's expandable segments insist that this exists.
EXPORTED Status nvmlDeviceGetGpuFabricInfoV() { return kUnsupported; }

// --- Identity ---

EXPORTED Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return answer(kOk, version, machine.driver_version);
}

// Other settings make another machine, to which nothing that was learnt of this one applies. Those
// about kernels do not, so that tests can have a verdict outlast its cause.
EXPORTED Status nvmlSystemGetDriverVersion(char* version, unsigned size) {
  size_t digest = 0;
  for (char** entry = environ; *entry; ++entry)
    if (std::string_view setting = *entry; setting.starts_with("STAND_IN_") &&
                                           !setting.starts_with("STAND_IN_KERNELS") &&
                                           !setting.starts_with("STAND_IN_JIT"))
      digest ^= std::hash<std::string_view>{}(setting);
  return users == 0 ? kUninitialized : answer_text("0." + std::to_string(digest), version, size);
}

EXPORTED Status nvmlDeviceGetCount_v2(unsigned* count) {
  return answer(users == 0 ? kUninitialized : kOk, count, machine.gpus);
}

EXPORTED Status nvmlDeviceGetHandleByIndex_v2(int index, const Gpu** gpu) {
  Status status = find_gpu(gpu, [&](Gpu candidate) { return candidate.index == index; });
  return status == kNotFound ? kBadArgument : status;
}

EXPORTED Status nvmlDeviceGetHandleByUUID(const char* uuid, const Gpu** gpu) {
  if (!uuid) return kBadArgument;
  return find_gpu(gpu, [&](Gpu candidate) { return candidate.uuid_text() == uuid; });
}

EXPORTED Status nvmlDeviceGetHandleByPciBusId_v2(const char* id, const Gpu** gpu) {
  unsigned domain, bus, device;
  if (!id || std::sscanf(id, "%x:%x:%x", &domain, &bus, &device) != 3) return kBadArgument;
  return find_gpu(gpu, [&](Gpu candidate) {
    return domain == Gpu::kPciDomain && bus == candidate.pci_bus() && device == 0;
  });
}

EXPORTED Status nvmlDeviceGetIndex(const Gpu* gpu, unsigned* index) {
  return check(gpu) ? check(gpu) : answer(kOk, index, gpu->index);
}

EXPORTED Status nvmlDeviceGetUUID(const Gpu* gpu, char* uuid, unsigned size) {
  return check(gpu) ? check(gpu) : answer_text(gpu->uuid_text(), uuid, size);
}

EXPORTED Status nvmlDeviceGetName(const Gpu* gpu, char* name, unsigned size) {
  return check(gpu) ? check(gpu) : answer_text(kGpuName, name, size);
}

// PyTorch asks when it runs out of memory.
EXPORTED Status nvmlDeviceGetComputeRunningProcesses(const Gpu* gpu, unsigned* count, void*) {
  return answer(check(gpu), count, 0);
}

EXPORTED Status nvmlDeviceGetPciInfo_v3(const Gpu* gpu, PciInfo* info) {
  return check(gpu) ? check(gpu) : answer(kOk, info, pci_info(gpu->pci_bus(), 0xFFFE));
}

// --- NVLink: in a DGX-1 each link leads to a GPU, and otherwise to the one switch ---

EXPORTED Status nvmlDeviceGetNvLinkState(const Gpu* gpu, unsigned link, unsigned* active) {
  return answer(check_link(gpu, link), active, true);
}

EXPORTED Status nvmlDeviceGetNvLinkRemoteDeviceType(const Gpu* gpu, unsigned link, unsigned* type) {
  constexpr unsigned kGpu = 0, kSwitch = 2, kUnknown = 0xFF;
  if (machine.grace) return answer(check_link(gpu, link), type, kUnknown);
  return answer(check_link(gpu, link), type, machine.dgx1 ? kGpu : kSwitch);
}

EXPORTED Status nvmlDeviceGetNvLinkRemotePciInfo_v2(const Gpu* gpu, unsigned link, PciInfo* info) {
  if (Status status = check_link(gpu, link)) return status;
  if (machine.grace)
    return answer(kOk, info, PciInfo{{}, ~0u, 0xFF, 0xFF, 0, 0, "FFFFFFFF:FF:FF.0"});
  if (!machine.dgx1) return answer(kOk, info, pci_info(0xF0, 0xFFFD));
  return answer(kOk, info, pci_info(gpus[kCubeMesh[gpu->index][link]].pci_bus(), 0xFFFE));
}

EXPORTED Status nvmlDeviceGetFieldValues(const Gpu* gpu, int count, FieldValue* values) {
  constexpr unsigned kC2cLinks = 170, kC2cMegabytesPerSecond = 172, kUnsignedInt = 1;
  if (Status status = check(gpu)) return status;
  for (FieldValue* it = values; it < values + count; ++it) {
    bool known = machine.grace && (it->field == kC2cLinks || it->field == kC2cMegabytesPerSecond);
    it->status = known ? kOk : kUnsupported;
    it->type = kUnsignedInt;
    it->value = it->field == kC2cLinks ? 5 : 44712;
  }
  return kOk;
}

// --- PCIe: two GPUs to a switch, and four to a socket ---

EXPORTED Status nvmlDeviceGetTopologyCommonAncestor(const Gpu* one, const Gpu* other, int* level) {
  enum { kSameBoard = 0, kOneSwitch = 10, kHostBridge = 30, kSystem = 50 };
  if (Status status = check(one, other)) return status;
  auto share = [&](int group) { return one->index / group == other->index / group; };
  return answer(kOk, level,
                share(1)   ? kSameBoard
                : share(2) ? kOneSwitch
                : share(4) ? kHostBridge
                           : kSystem);
}

EXPORTED Status nvmlDeviceGetP2PStatus(const Gpu* one, const Gpu* other, int ability, int* status) {
  enum { kNvLink = 2, kAtomics };
  enum { kWorks, kChipsetCannot, kCannot = 5 };
  if (Status refusal = check(one, other)) return refusal;
  bool needs_nvlink = ability == kNvLink || ability == kAtomics;
  if (needs_nvlink && !machine.has_nvlink(one->index, other->index))
    return answer(kOk, status, kCannot);
  return answer(kOk, status, machine.are_peers(one->index, other->index) ? kWorks : kChipsetCannot);
}

// An idle GPU slows its link down, so the current generation says little about speed.
EXPORTED Status nvmlDeviceGetCurrPcieLinkGeneration(const Gpu* gpu, unsigned* generation) {
  return answer(check(gpu), generation, 1);
}

EXPORTED Status nvmlDeviceGetMaxPcieLinkGeneration(const Gpu* gpu, unsigned* generation) {
  return answer(check(gpu), generation, machine.dgx1 ? 3 : 4);
}

EXPORTED Status nvmlDeviceGetCurrPcieLinkWidth(const Gpu* gpu, unsigned* lanes) {
  return answer(check(gpu), lanes, machine.grace ? 1 : 16);
}

EXPORTED Status nvmlDeviceGetMaxPcieLinkWidth(const Gpu* gpu, unsigned* lanes) {
  return answer(check(gpu), lanes, 16);
}

}  // namespace stand_in

// Devices, their primary contexts, and access between peers.
#include <algorithm>
#include <cstring>
#include <sstream>

#include "gate.hpp"

namespace stand_in {
namespace {

// Never destroyed: a thread's other destructors may still call the driver.
thread_local auto& context_stack = *new std::vector<Context*>;

// --- Devices ---

// The GPU that an index or the start of a UUID stands for, or -1 unless there is exactly one.
int gpu_named(const std::string& name) {
  int found = -1;
  for (int index = 0; index < driver->machine.gpus; ++index) {
    bool by_uuid = name.starts_with("GPU-") && Gpu{index}.uuid_text().starts_with(name);
    if (!by_uuid && name != std::to_string(index)) continue;
    if (found >= 0) return -1;
    found = index;
  }
  return found;
}

std::vector<int> visible_gpus() {
  std::vector<int> visible;
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!setting) {
    for (int index = 0; index < driver->machine.gpus; ++index) visible.push_back(index);
    return visible;
  }
  std::istringstream names(setting);
  for (std::string name; std::getline(names >> std::ws, name, ',');) {
    int index = gpu_named(name);
    if (index < 0) break;
    require(std::count(visible.begin(), visible.end(), index) == 0, INVALID_DEVICE);
    visible.push_back(index);
  }
  return visible;
}

void cuInit(unsigned flags) {
  require(flags == 0);
  if (driver->phase == Driver::Phase::initialized) return;
  for (int device = 0; int index : visible_gpus()) driver->contexts.push_back({device++, {index}});
  require(!driver->contexts.empty(), NO_DEVICE);
  driver->phase = Driver::Phase::initialized;
}

void cuDeviceGetCount(int* count) { required(count) = driver->contexts.size(); }

void cuDeviceGet(int* device, int ordinal) { required(device) = device_context(ordinal).device; }

void cuDeviceGetName(char* name, int size, int device) {
  device_context(device);
  require(name && size > 0);
  std::snprintf(name, size, "%s", kGpuName);
}

void cuDeviceGetUuid_v2(std::array<uint8_t, 16>* uuid, int device) {
  required(uuid) = device_context(device).gpu.uuid();
}

// This version names the card that a MIG instance is part of.
void cuDeviceGetUuid(std::array<uint8_t, 16>* uuid, int device) {
  cuDeviceGetUuid_v2(uuid, device);
  if (driver->machine.mig) *uuid = Gpu{kMostGpus}.uuid();
}

void cuDeviceTotalMem(size_t* bytes, int device) {
  device_context(device);
  required(bytes) = driver->machine.memory;
}

void cuDeviceGetPCIBusId(char* id, int size, int device) {
  require(id && size > 0);
  std::snprintf(id, size, "%04X:%02X:00.0", Gpu::kPciDomain, device_context(device).gpu.pci_bus());
}

void cuDeviceGetAttribute(int* value, int attribute, int device) {
  const std::map<int, int> attributes = {
      {11, kMaxPitch},
      {15, 1},    // copies overlap kernels
      {16, 108},  // multiprocessors
      {19, 1},    // can map host memory
      {33, device_context(device).gpu.pci_bus()},
      {40, 2},  // copy engines
      {41, 1},  // unified addressing
      {50, Gpu::kPciDomain},
      {75, 8},   // compute capability, major
      {91, 1},   // registered memory keeps its host address
      {99, 1},   // can register host memory
      {102, 1},  // virtual memory management
      {103, 1},  // file descriptors as memory handles
      {110, 1},  // virtual memory can be opened to network cards
      {113, 1},  // can register read-only memory
  };
  require(attribute > 0 && attribute < 160);
  required(value) = attributes.contains(attribute) ? attributes.at(attribute) : 0;
}

// --- Contexts ---

Context& known(Context* context) {
  for (Context& primary : driver->contexts)
    if (context == &primary || context == primary.green_handle()) return primary;
  throw INVALID_CONTEXT;
}

void cuDevicePrimaryCtxRetain(Context** handle, int device) {
  Context& context = device_context(device);
  required(handle) = &context;
  ++context.retained;
}

// What a reset sweeps away still counts as leaked: with a framework in the process, which holds
// the context too, there would have been no reset.
void reset(Context& context) {
  for (const auto& [kind, number] : live_objects(&context)) driver->abandoned[kind] += number;
  destroy_streams_and_events_of(context);
  free_memory_of(context);
  context.peers.reset();
  for (Context& other : driver->contexts) other.peers.reset(context.device);
}

void cuDevicePrimaryCtxRelease(int device) {
  Context& context = device_context(device);
  require(context.retained > 0, INVALID_CONTEXT);
  if (--context.retained == 0) reset(context);
}

void cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  required(active) = device_context(device).retained > 0;
  required(flags) = 0;
}

void cuCtxPushCurrent(Context* context) {
  known(context);
  context_stack.push_back(context);
}

void cuCtxPopCurrent(Context** popped) {
  require(!context_stack.empty(), INVALID_CONTEXT);
  if (popped) *popped = context_stack.back();
  context_stack.pop_back();
}

void cuCtxGetCurrent(Context** context) {
  required(context) = context_stack.empty() ? nullptr : context_stack.back();
}

void cuCtxSetCurrent(Context* context) {
  if (context) known(context);
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
}

void cuCtxGetDevice_v2(int* device, Context* context) {
  required(device) = (context ? usable(context) : current_context()).device;
}

void cuCtxGetDevice(int* device) { cuCtxGetDevice_v2(device, nullptr); }

// --- Peers ---

void cuDeviceCanAccessPeer(int* can, int device, int peer) {
  required(can) = can_access_peer(device, peer);
}

void cuDeviceGetP2PAttribute(int* value, int attribute, int device, int peer) {
  enum { kRank = 1, kAccess, kAtomics, kArrayAccess, kPartialAtomics };
  bool access = can_access_peer(device, peer);
  bool nvlink =
      driver->machine.has_nvlink(device_context(device).gpu.index, device_context(peer).gpu.index);
  require(device != peer, INVALID_DEVICE);
  require(attribute >= kRank && attribute <= kPartialAtomics);
  required(value) = access && (attribute == kAccess || attribute == kArrayAccess ||
                               (attribute == kAtomics && nvlink));
}

// A connection takes a slot at both of its ends, whichever of them asked for it.
bool has_slot_for(const Context& context, const Context& peer) {
  constexpr size_t kSlotsWithoutSwitch = 8;
  auto connected = context.peers;
  connected.set(peer.device);
  for (const Context& other : driver->contexts)
    if (other.peers[context.device]) connected.set(other.device);
  return driver->machine.nvlinks > 0 || connected.count() <= kSlotsWithoutSwitch;
}

void cuCtxEnablePeerAccess(Context* peer, unsigned flags) {
  Context& context = current_context();
  require(&usable(peer) != &context, INVALID_CONTEXT);
  require(flags == 0);
  require(can_access_peer(context.device, peer->device), PEER_ACCESS_UNSUPPORTED);
  require(!context.peers[peer->device], PEER_ACCESS_ALREADY_ENABLED);
  require(has_slot_for(context, *peer) && has_slot_for(*peer, context), TOO_MANY_PEERS);
  context.peers.set(peer->device);
}

void cuCtxDisablePeerAccess(Context* peer) {
  Context& context = current_context();
  require(context.peers[usable(peer).device], PEER_ACCESS_NOT_ENABLED);
  context.peers.reset(peer->device);
}

const Offers device_offers = {
    OFFER(cuInit, 2000, Call::initializes),
    OFFER(cuDeviceGetCount, 2000),
    OFFER(cuDeviceGet, 2000),
    OFFER(cuDeviceGetName, 2000),
    OFFER(cuDeviceGetUuid, 9020),
    OFFER(cuDeviceGetUuid_v2, 11040),
    OFFER(cuDeviceTotalMem, 3020),
    OFFER(cuDeviceGetPCIBusId, 4010),
    OFFER(cuDeviceGetAttribute, 2000),
    OFFER(cuDevicePrimaryCtxRetain, 7000, Call::allocates),
    OFFER(cuDevicePrimaryCtxRelease, 7000),
    OFFER(cuDevicePrimaryCtxGetState, 7000),
    OFFER(cuCtxPushCurrent, 4000),
    OFFER(cuCtxPopCurrent, 4000),
    OFFER(cuCtxGetCurrent, 4000),
    OFFER(cuCtxSetCurrent, 4000),
    OFFER(cuCtxGetDevice, 2000),
    OFFER(cuCtxGetDevice_v2, 13000),
    OFFER(cuDeviceCanAccessPeer, 4000),
    OFFER(cuDeviceGetP2PAttribute, 8000),
    OFFER(cuCtxEnablePeerAccess, 4000),
    OFFER(cuCtxDisablePeerAccess, 4000),
};

}  // namespace

Context& device_context(int device) {
  require(device >= 0 && device < std::ssize(driver->contexts), INVALID_DEVICE);
  return driver->contexts[device];
}

Context& usable(Context* context) {
  Context& primary = known(context);
  require(primary.retained > 0, CONTEXT_IS_DESTROYED);
  require(primary.sticky_error == SUCCESS, primary.sticky_error);
  return primary;
}

Context& current_context() {
  require(!context_stack.empty(), INVALID_CONTEXT);
  return usable(context_stack.back());
}

bool has_current_context() { return !context_stack.empty(); }

bool is_green_current() { return &current_context() != context_stack.back(); }

bool can_access_peer(int device, int peer) {
  int gpu = device_context(device).gpu.index, other = device_context(peer).gpu.index;
  return gpu != other && driver->machine.are_peers(gpu, other);
}

}  // namespace stand_in

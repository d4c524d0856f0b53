// The part of the CUDA runtime that PyTorch needs for memory, streams, events, copies and captures.
#include "runtime.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdio>
#include <utility>

namespace stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

void* driver_symbol(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

// In a child that was forked too late, the calls that follow fail.
void initialize() {
  static std::atomic<bool> has_done_so;
  if (has_done_so) return;
  DRIVER(cuInit, 0);
  has_done_so = true;
}

CUcontext primary_context(int device) {
  static std::atomic<CUcontext> contexts[16];
  initialize();
  if (device < 0 || device >= std::ssize(contexts)) throw cudaErrorInvalidDevice;
  if (CUcontext context = contexts[device]) return context;
  CUcontext retained;
  DRIVER(cuDevicePrimaryCtxRetain, &retained, device);
  return contexts[device] = retained;
}

CUcontext current_context() {
  initialize();
  CUcontext context;
  DRIVER(cuCtxGetCurrent, &context);
  return context;
}

int attribute(CUdevice_attribute which, int device) {
  initialize();
  int value;
  DRIVER(cuDeviceGetAttribute, &value, which, device);
  return value;
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
CUdeviceptr* address_out(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace

void* driver_function(const char* name, int version) {
  int newest;
  reinterpret_cast<decltype(&cuDriverGetVersion)>(driver_symbol("cuDriverGetVersion"))(&newest);
  auto find = reinterpret_cast<decltype(&cuGetProcAddress)>(driver_symbol("cuGetProcAddress_v2"));
  void* function = nullptr;
  find(name, &function, std::min(version, newest), kForFramework, nullptr);
  return function;
}

void bind_context() {
  if (!current_context()) DRIVER(cuCtxSetCurrent, primary_context(0));
}

cudaError_t remember(cudaError_t error) {
  return error == cudaErrorNotReady ? error : last_error = error;
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

// The body of each function that `set_up.py` finds missing here.
cudaError_t stand_in_lacks(const char* function) {
  std::fprintf(stderr, "stand-in runtime: there is no %s\n", function);
  return remember(cudaErrorNotSupported);
}

// --- Errors and versions ---

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice) return "the stand-in runtime has no such kernel";
  const char* text = nullptr;
  auto describe =
      reinterpret_cast<decltype(&cuGetErrorString)>(driver_function("cuGetErrorString"));
  describe(static_cast<CUresult>(error), &text);
  return text ? text : "unknown error";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaDriverGetVersion(int* version) {
  return guarded([&] { DRIVER(cuDriverGetVersion, version); });
}

cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

// PyTorch insists on finding many functions that it does not call here.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  CUresult (*refusal)() = [] { return CUDA_ERROR_NOT_SUPPORTED; };
  void* found = driver_function(name, version);
  *function = found ? found : reinterpret_cast<void*>(refusal);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// --- Devices. A thread's current device is that of its current context ---

cudaError_t cudaGetDeviceCount(int* count) {
  return guarded([&] {
    *count = 0;
    initialize();
    DRIVER(cuDeviceGetCount, count);
  });
}

cudaError_t cudaGetDevice(int* device) {
  return guarded([&] {
    *device = 0;
    if (current_context()) DRIVER(cuCtxGetDevice, device);
  });
}

cudaError_t cudaSetDevice(int device) {
  return guarded([&] { DRIVER(cuCtxSetCurrent, primary_context(device)); });
}

cudaError_t cudaDeviceSynchronize() { FORWARD(cuCtxSynchronize); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  return guarded([&] { *value = attribute(static_cast<CUdevice_attribute>(which), device); });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  return guarded([&] { DRIVER(cuDeviceGetPCIBusId, id, size, device); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return guarded([&] { DRIVER(cuDeviceCanAccessPeer, can, device, peer); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  FORWARD(cuCtxEnablePeerAccess, primary_context(peer), flags);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return guarded([&] {
    cudaDeviceProp& it = *properties = {};
    it.major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    it.multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    it.pciDomainID = attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device);
    it.pciBusID = attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device);
    DRIVER(cuDeviceGetName, it.name, sizeof it.name, device);
    DRIVER(cuDeviceGetUuid, &it.uuid, device);
    DRIVER(cuDeviceTotalMem, &it.totalGlobalMem, device);
    it.unifiedAddressing = it.canMapHostMemory = it.hostRegisterSupported = 1;
    it.warpSize = 32, it.maxThreadsPerBlock = 1024, it.maxThreadsPerMultiProcessor = 2048;
    std::ranges::fill(it.maxThreadsDim, 1024);
    std::ranges::fill(it.maxGridSize, 65535);
  });
}

// --- Memory ---

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { FORWARD(cuMemGetInfo, free, total); }
cudaError_t cudaFree(void* pointer) { FORWARD(cuMemFree, address(pointer)); }
cudaError_t cudaFreeHost(void* pointer) { FORWARD(cuMemFreeHost, pointer); }
cudaError_t cudaHostUnregister(void* pointer) { FORWARD(cuMemHostUnregister, pointer); }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (size == 0) return *pointer = nullptr, cudaSuccess;
  FORWARD(cuMemAlloc, address_out(pointer), size);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  if (size == 0) return *pointer = nullptr, cudaSuccess;
  FORWARD(cuMemHostAlloc, pointer, size, flags);
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  FORWARD(cuMemHostRegister, pointer, size, flags | CU_MEMHOSTREGISTER_PORTABLE);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return guarded([&] {
    initialize();
    cudaPointerAttributes& it = *attributes = {};
    CUpointer_attribute asked[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
    void* answers[] = {&it.type, &it.device, &it.devicePointer, &it.hostPointer};
    DRIVER(cuPointerGetAttributes, std::size(asked), asked, answers, address(pointer));
    if (it.type == cudaMemoryTypeUnregistered) it.device = cudaInvalidDeviceId;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  FORWARD(cuMemcpyAsync, address(to), address(from), size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  FORWARD(cuMemcpyPeerAsync, address(to), primary_context(to_device), address(from),
          primary_context(from_device), size, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  FORWARD(cuMemsetD8Async, address(to), value, size, stream);
}

// --- Streams and events ---

cudaError_t cudaStreamCreate(cudaStream_t* stream) { FORWARD(cuStreamCreate, stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { FORWARD(cuStreamDestroy, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { FORWARD(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { FORWARD(cuStreamSynchronize, stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  FORWARD(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  FORWARD(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  FORWARD(cuEventCreate, event, flags);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  FORWARD(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  FORWARD(cuEventRecord, event, stream);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { FORWARD(cuEventDestroy, event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { FORWARD(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { FORWARD(cuEventSynchronize, event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  FORWARD(cuEventElapsedTime, milliseconds, start, end);
}

// --- Graphs. A capture can succeed or be invalidated, but its graph cannot be launched ---

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return guarded([&] {
    initialize();
    DRIVER(cuThreadExchangeStreamCaptureMode, reinterpret_cast<CUstreamCaptureMode*>(mode));
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  FORWARD(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(stream);
  FORWARD(cuStreamEndCapture, stream, nullptr);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  FORWARD(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus*>(status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  if (id) *id = address(stream);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return *count = 1, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return *executable = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// --- Other processes. An event is waited for when it is exported, and arrives as a new one ---

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  FORWARD(cuIpcGetMemHandle, reinterpret_cast<CUipcMemHandle*>(handle), address(pointer));
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  FORWARD(cuIpcOpenMemHandle, address_out(pointer), std::bit_cast<CUipcMemHandle>(handle), flags);
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return *handle = {}, cudaEventSynchronize(event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreateWithFlags(event, cudaEventDisableTiming);
}

}  // extern "C"

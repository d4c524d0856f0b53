#include "cuda/driver.hpp"

namespace peerlane::cuda {

static_assert(sizeof(PitchedCopy) == 200 && sizeof(BatchAttributes) == 24);

Driver driver;

void load_driver(const std::function<Address(const char*, int)>& find) {
  auto load = [&]<class Function>(Function& function, const char* name, int version = 12000) {
    function = reinterpret_cast<Function>(find(name, version));
  };
  load(driver.push_context, "cuCtxPushCurrent");
  load(driver.pop_context, "cuCtxPopCurrent");
  load(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  load(driver.describe_pointer, "cuPointerGetAttributes");
  load(driver.create_stream, "cuStreamCreate");
  load(driver.create_stream_with_priority, "cuStreamCreateWithPriority");
  load(driver.destroy_stream, "cuStreamDestroy");
  load(driver.context_of_stream, "cuStreamGetCtx");
  load(driver.query_stream, "cuStreamQuery");
  load(driver.query_capture, "cuStreamIsCapturing");
  load(driver.synchronize_stream, "cuStreamSynchronize");
  load(driver.wait_for_event, "cuStreamWaitEvent");
  load(driver.create_event, "cuEventCreate");
  load(driver.destroy_event, "cuEventDestroy");
  load(driver.query_event, "cuEventQuery");
  load(driver.record_event, "cuEventRecord");
  load(driver.record_context, "cuCtxRecordEvent", 12050);
  load(driver.copy, "cuMemcpyAsync");
  load(driver.copy_peer, "cuMemcpyPeerAsync");
  load(driver.copy_pitched, "cuMemcpy3DAsync");
  load(driver.copy_pitched_peer, "cuMemcpy3DPeerAsync");
  load(driver.copy_batch_12, "cuMemcpyBatchAsync", 12080);
  load(driver.copy_batch_13, "cuMemcpyBatchAsync", 13000);
  load(driver.launch_kernel, "cuLaunchKernel");
}

}  // namespace peerlane::cuda

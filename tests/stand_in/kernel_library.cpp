// Peerlane's kernels, compiled for the host. Each of their accesses is checked.
//
// It is a library of its own, so that tests can build it with sanitizers, or with a planted fault.
#include "kernel_library.hpp"

#include <string.h>

namespace stand_in {
namespace {

// Only the driver's worker runs kernels.
KernelMemory* memory;
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

const Window& window_for(Address address, size_t size, Access access) {
  if (address % size != 0) throw MISALIGNED_ADDRESS;
  Window* recent = memory->recent[access == kReadWrite];
  for (int i = 0; i < 2; ++i)
    if (recent[i].begin <= address && address < recent[i].end && size <= recent[i].end - address)
      return recent[i];
  recent[1] = recent[0];
  return recent[0] = memory->window_at(address, size, access);
}

template <class T>
T masked(T value, uint8_t mask) {
  uint64_t words[(sizeof value + 7) / 8] = {};
  memcpy(words, &value, sizeof value);
  for (uint64_t& word : words) word ^= mask * 0x0101010101010101u;
  memcpy(&value, words, sizeof value);
  return value;
}

template <class T>
T load(Address address) {
  const Window& window = window_for(address, sizeof(T), kRead);
  T value;
  memcpy(&value, window.bytes + (address - window.begin), sizeof value);
  return masked(value, window.mask);
}

template <class T>
void store(Address address, T value) {
  const Window& window = window_for(address, sizeof(T), kReadWrite);
  if (window.loses_writes) memset(&value, 0, sizeof value);
  value = masked(value, window.mask);
  memcpy(window.bytes + (address - window.begin), &value, sizeof value);
}

}  // namespace
}  // namespace stand_in

using stand_in::load, stand_in::store, stand_in::threadIdx, stand_in::blockIdx, stand_in::gridDim;

#define __global__
#define __launch_bounds__(threads)
#include "kernels/copies.cu"

namespace stand_in {

template <class Parameters, void (*kKernel)(Parameters)>
constexpr CompiledKernel kCompiled = {
    sizeof(Parameters),
    [](const void* parameters, KernelMemory& of, unsigned blocks, unsigned block, unsigned thread) {
      memory = &of, gridDim.x = blocks, blockIdx.x = block, threadIdx.x = thread;
      kKernel(*static_cast<const Parameters*>(parameters));
    }};

extern "C" __attribute__((visibility("default"))) const CompiledKernel* stand_in_kernel(
    const char* name) {
  using namespace peerlane::kernels;
  if (strcmp(name, "copy_runs") == 0) return &kCompiled<RunsParameters, copy_runs>;
  if (strcmp(name, "copy_strided") == 0) return &kCompiled<StridedParameters, copy_strided>;
  return nullptr;
}

}  // namespace stand_in

// Imitates the few of PyTorch's kernels that tests need, which it knows by their mangled names:
// `torch.cuda._sleep`, and for contiguous tensors `fill_`, `add_` of a scalar to float32, and the
// cast from float32 to bfloat16. Any other launch fails.
#include <cstdio>
#include <cstring>
#include <span>
#include <string>
#include <unordered_map>

#include "runtime.hpp"

namespace stand_in {

CUresult cuStandInSleep(CUstream, int64_t nanoseconds);
CUresult cuStandInElementwise(void* to, void* from, size_t size, size_t result_size,
                              const Elementwise*, CUstream);

namespace {

// By the address of the host's stub. It is filled while libraries load.
auto& kernel_names = *new std::unordered_map<const void*, const char*>;

// The size of the type with which a mangled name starts, or 0.
size_t size_of(std::string_view type) {
  const std::pair<std::string_view, size_t> sizes[] = {
      {"a", 1}, {"b", 1}, {"h", 1}, {"s", 2},          {"i", 4},
      {"f", 4}, {"l", 8}, {"d", 8}, {"N3c104Half", 2}, {"N3c108BFloat16", 2}};
  for (auto [start, size] : sizes)
    if (type.starts_with(start)) return size;
  return 0;
}

// Such a kernel takes the count of elements, a functor, and the addresses, the output's first.
bool launch_elementwise(std::string_view name, void** arguments, CUstream stream) {
  constexpr std::string_view kFill = "FillFunctorI";
  size_t count = *static_cast<int*>(arguments[0]);
  void** tensors = static_cast<void**>(arguments[2]);
  if (size_t at = name.find(kFill); at != name.npos) {
    std::string value(static_cast<char*>(arguments[1]), size_of(name.substr(at + kFill.size())));
    if (value.empty()) return false;
    Elementwise fill = [=](char* bytes) {
      for (size_t i = 0; i < count; ++i) value.copy(bytes + i * value.size(), value.size());
    };
    size_t size = count * value.size();
    DRIVER(cuStandInElementwise, tensors[0], nullptr, size, size, &fill, stream);
    return true;
  }
  size_t size = count * sizeof(float);
  if (name.find("bfloat16_copy_kernel_cuda") != name.npos) {
    Elementwise cast = [=](char* bytes) {
      for (size_t i = 0; i < count; ++i) {
        uint32_t bits;
        std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
        bool is_nan = (bits & 0x7fff'ffff) > 0x7f80'0000;
        uint16_t rounded = is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        std::memcpy(bytes + i * sizeof rounded, &rounded, sizeof rounded);
      }
    };
    DRIVER(cuStandInElementwise, tensors[0], tensors[1], size, size / 2, &cast, stream);
    return true;
  }
  if (name.find("CUDAFunctorOnSelf_addIf") == name.npos) return false;
  const float* factors = static_cast<float*>(arguments[1]);
  Elementwise add = [=, term = factors[0] * factors[1]](char* bytes) {
    for (float& element : std::span(reinterpret_cast<float*>(bytes), count)) element += term;
  };
  DRIVER(cuStandInElementwise, tensors[0], tensors[1], size, size, &add, stream);
  return true;
}

void launch(const void* stub, void** arguments, CUstream stream) {
  constexpr int kCyclesPerNanosecond = 2;
  bind_context();
  auto known = kernel_names.find(stub);
  std::string_view name = known == kernel_names.end() ? "without a name" : known->second;
  if (name.find("spin_kernel") != name.npos)
    return DRIVER(cuStandInSleep, stream,
                  *static_cast<int64_t*>(arguments[0]) / kCyclesPerNanosecond);
  if (name.find("vectorized_elementwise_kernel") != name.npos &&
      launch_elementwise(name, arguments, stream))
    return;
  std::fprintf(stderr, "stand-in runtime: there is no kernel %.150s\n", name.data());
  throw cudaErrorNoKernelImageForDevice;
}

thread_local cudaStream_t stream_of_next_launch;

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// What nvcc's generated code calls.
extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  kernel_names[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return stream_of_next_launch = stream, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return *stream = stream_of_next_launch, cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  return *kernel = stub, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return guarded([&] { launch(kernel, arguments, stream); });
}

}  // extern "C"

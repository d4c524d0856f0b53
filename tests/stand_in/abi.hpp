// The numbers and layouts that callers of the CUDA driver API rely on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stand_in {

using Address = uint64_t;

#define STAND_IN_ERRORS(X)               \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(NOT_INITIALIZED, 3)                  \
  X(DEINITIALIZED, 4)                    \
  X(NO_DEVICE, 100)                      \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_CONTEXT, 201)                \
  X(ECC_UNCORRECTABLE, 214)              \
  X(PEER_ACCESS_UNSUPPORTED, 217)        \
  X(INVALID_PTX, 218)                    \
  X(NVLINK_UNCORRECTABLE, 220)           \
  X(JIT_COMPILATION_DISABLED, 223)       \
  X(CONTAINED, 226)                      \
  X(INVALID_HANDLE, 400)                 \
  X(ILLEGAL_STATE, 401)                  \
  X(NOT_FOUND, 500)                      \
  X(NOT_READY, 600)                      \
  X(ILLEGAL_ADDRESS, 700)                \
  X(LAUNCH_TIMEOUT, 702)                 \
  X(PEER_ACCESS_ALREADY_ENABLED, 704)    \
  X(PEER_ACCESS_NOT_ENABLED, 705)        \
  X(CONTEXT_IS_DESTROYED, 709)           \
  X(ASSERT, 710)                         \
  X(TOO_MANY_PEERS, 711)                 \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(HARDWARE_STACK_ERROR, 714)           \
  X(ILLEGAL_INSTRUCTION, 715)            \
  X(MISALIGNED_ADDRESS, 716)             \
  X(INVALID_ADDRESS_SPACE, 717)          \
  X(INVALID_PC, 718)                     \
  X(LAUNCH_FAILED, 719)                  \
  X(TENSOR_MEMORY_LEAK, 721)             \
  X(NOT_PERMITTED, 800)                  \
  X(NOT_SUPPORTED, 801)                  \
  X(MPS_CLIENT_TERMINATED, 810)          \
  X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
  X(STREAM_CAPTURE_INVALIDATED, 901)     \
  X(STREAM_CAPTURE_ISOLATION, 905)       \
  X(STREAM_CAPTURE_IMPLICIT, 906)        \
  X(CAPTURED_EVENT, 907)                 \
  X(UNKNOWN, 999)

#define STAND_IN_ENUMERATOR(name, code) name = code,
enum Result : int { SUCCESS = 0, STAND_IN_ERRORS(STAND_IN_ENUMERATOR) };

enum class MemoryType : unsigned { none, host, device, array, unified };

struct Location {
  static constexpr int kDevice = 1;
  int type, id;
};

struct AllocationProperties {
  static constexpr int kPinned = 1, kFileDescriptor = 1;
  int type, handle_types;
  Location location;
  void* windows_only;
  uint8_t compression, rdma_capable, other_flags[6];
};

enum Access : unsigned { kNoAccess = 0, kRead = 1, kReadWrite = 3 };

struct AccessGrant {
  Location location;
  Access access;
};

enum class CaptureMode : unsigned { global, thread_local_, relaxed };

enum class SourceOrder : int { invalid, stream, during_call, any };

struct CopyAttributes {
  SourceOrder order;
  Location source_hint, target_hint;
  unsigned flags;
};

// CUDA_MEMCPY3D and CUDA_MEMCPY3D_PEER, which differ only in whether `context` is reserved.
struct Copy3D {
  struct End {
    size_t x, y, z, level_of_detail;
    MemoryType type;
    Address host, device;
    void* array;
    struct Context* context;
    size_t pitch, height;
  };
  End source, target;
  size_t width, height, depth;
};

static_assert(sizeof(AllocationProperties) == 32 && sizeof(CopyAttributes) == 24);
static_assert(sizeof(Copy3D) == 200);

}  // namespace stand_in

// Copies whose stores go around the cache, which saves reading the target before writing it.
#pragma once

#include <cstddef>

namespace peerlane {

// Other threads see the bytes only after this thread's next `stream_fence`.
void stream_copy(char* target, const char* source, size_t size);
void stream_fence();

}  // namespace peerlane

// All that differs between Linux, macOS and Windows. Their headers are in platform.cpp alone,
// but for the switching of stacks in fiber.cpp.
#pragma once

#include <cstdint>

// For a function that Python, or another library, looks up by name.
#if defined(_WIN32)
#define SEQEXT_EXPORT extern "C" __declspec(dllexport)
#else
#define SEQEXT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace seqext::platform {

// What both the CPU and the system support, on x86-64. Each implies those before it.
struct Features {
  bool avx2 = false, avx512 = false, vnni = false, bfloat16 = false;
};
Features cpu_features();

// One core's share of the second-level cache, or 0 if the system doesn't say.
int64_t cache_bytes();

// Null if there is no memory. `bytes` is a multiple of `alignment`.
void* allocate_aligned(int64_t alignment, int64_t bytes);
void free_aligned(void* data);

// Whole pages, straight from the system. Null if there is no memory.
void* map_pages(int64_t bytes);
void unmap_pages(void* data, int64_t bytes);
// The pages stay usable, but the system may drop their contents if it needs the memory.
void offer_pages(void* data, int64_t bytes);

// Asks for large pages under a big buffer that is about to be written from end to end.
constexpr int64_t kLargePage = 2 << 20;
void prefer_large_pages(void* data, int64_t bytes);

// Calls body(data) on up to `threads` threads of torch's OpenMP pool, the caller among them.
void parallel(int threads, void (*body)(void*), void* data);
// Within `body`: which thread this is, and how many there are.
int thread_number();
int thread_count();
// The machine's logical processors. Plans use this count, so it must not depend on the affinity.
int processors();

// Lets another thread have this core.
void yield();

// False in a forked child in which OpenMP may wait for its parent's threads.
bool can_start_threads();
// `after` runs in both processes.
void around_fork(void (*before)(), void (*after)());

// A function of the loaded torch or of a library that it links to. Null if this release lacks it.
void* torch_function(const char* name);

}  // namespace seqext::platform

#include "cpu/platform.h"

#include <cstdlib>
#include <fstream>
#include <vector>

#if defined(_WIN32)
#include <malloc.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace seqext::platform {

// Not __builtin_cpu_supports, whose table nothing fills in a DLL that Zig has linked.
Features cpu_features() {
  Features has;
#if defined(__x86_64__)
  struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    Leaf(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
  };
  const auto all = [](unsigned bits, unsigned enabled) { return (bits & enabled) == enabled; };
  const Leaf basic(1, 0), extended(7, 0);
  if (!all(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return has;
  unsigned saved, high;  // the registers that the system saves when it flags threads
  asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  has.avx2 = all(saved, 0x06) && all(extended.b, bit_AVX2);
  has.avx512 = has.avx2 && all(saved, 0xe0) &&
               all(extended.b, bit_BMI2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.vnni = has.avx512 && all(extended.c, bit_AVX512VNNI);
  has.bfloat16 = has.vnni && extended.a >= 1 && all(Leaf(7, 1).a, bit_AVX512BF16);
#endif
  return has;
}

#if defined(_WIN32)

int64_t cache_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  using TailMask = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
  std::vector<TailMask> parts(bytes / sizeof(TailMask));
  if (GetLogicalProcessorInformation(parts.data(), &bytes))
    for (const TailMask& part : parts)
      if (part.Relationship == RelationCache && part.Cache.Level == 2) return part.Cache.Size;
  return 0;
}

void* allocate_aligned(int64_t alignment, int64_t bytes) {
  return _aligned_malloc(bytes, alignment);
}
void free_aligned(void* data) { _aligned_free(data); }

void* map_pages(int64_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}
void unmap_pages(void* data, int64_t) { VirtualFree(data, 0, MEM_RELEASE); }
void offer_pages(void* data, int64_t bytes) { VirtualAlloc(data, bytes, MEM_RESET, PAGE_NOACCESS); }
void prefer_large_pages(void*, int64_t) {}  // they take an administrator's permission

// Zig compiles the directives but has no omp.h. The build links to torch's runtime.
extern "C" int omp_get_num_threads(), omp_get_thread_num();

void parallel(int threads, void (*body)(void*), void* data) {
#pragma omp parallel num_threads(threads)
  body(data);
}
int thread_number() { return omp_get_thread_num(); }
int thread_count() { return omp_get_num_threads(); }
int processors() { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }

void yield() { SwitchToThread(); }

bool can_start_threads() { return true; }
void around_fork(void (*)(), void (*)()) {}

void* torch_function(const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(GetModuleHandleA("torch_cpu.dll"), name));
}

#else

int64_t cache_bytes() {
#if defined(__APPLE__)
  const auto ask = [](const char* name) {
    int64_t value = 0;  // little-endian, so a 32-bit answer fits too
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) ? 0 : value;
  };
  const int64_t sharers = ask("hw.perflevel0.cpusperl2");  // the performance cores
  return sharers ? ask("hw.perflevel0.l2cachesize") / sharers : 0;
#else
  // sysconf describes the core that calls it, and on a hybrid CPU that depends on the affinity.
  int64_t kilobytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kilobytes;
  return kilobytes << 10;
#endif
}

void* allocate_aligned(int64_t alignment, int64_t bytes) {
  return std::aligned_alloc(alignment, bytes);
}
void free_aligned(void* data) { std::free(data); }

void* map_pages(int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return data == MAP_FAILED ? nullptr : data;
}
void unmap_pages(void* data, int64_t bytes) { munmap(data, bytes); }
void offer_pages(void* data, int64_t bytes) { madvise(data, bytes, MADV_FREE); }

void prefer_large_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kLargePage - 1) / kLargePage * kLargePage;
  const uintptr_t end = (start + bytes) / kLargePage * kLargePage;
  if (data && first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// The runtime is looked up and not linked: its name and place differ between builds of torch, and a
// compiler's own would be a second pool. GCC's, LLVM's and Intel's all have these functions.
template <class Function>
static Function* openmp(const char* name) {
  return reinterpret_cast<Function*>(torch_function(name));
}
static const auto start_region =
    openmp<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
static const auto get_number = openmp<int()>("omp_get_thread_num");
static const auto get_count = openmp<int()>("omp_get_num_threads");

void parallel(int threads, void (*body)(void*), void* data) {
  start_region ? start_region(body, data, threads, 0) : body(data);
}
int thread_number() { return start_region ? get_number() : 0; }
int thread_count() { return start_region ? get_count() : 1; }
int processors() { return sysconf(_SC_NPROCESSORS_CONF); }

void yield() { sched_yield(); }

// A forked child inherits the record of the forking thread's pool but none of its threads, and
// would wait for them for ever. So that pool is released before a fork; each process then starts
// its own.
static const auto pause_openmp = openmp<int(int)>("omp_pause_resource_all");
// LLVM's and Intel's runtimes reset themselves in the child.
static const bool is_runtime_fork_safe = torch_function("__kmpc_fork_call");
static thread_local bool is_pool_released = false;
static bool is_pool_lost = false;
[[maybe_unused]] static const int fork_handlers = pthread_atfork(
    [] {
      constexpr int kSoftPause = 1;
      is_pool_released = is_runtime_fork_safe || (pause_openmp && pause_openmp(kSoftPause) == 0);
    },
    nullptr, [] { is_pool_lost |= !is_pool_released; });

bool can_start_threads() { return !is_pool_lost; }
void around_fork(void (*before)(), void (*after)()) { pthread_atfork(before, after, after); }

// Searches as the loader did for torch's own calls.
void* torch_function(const char* name) {
#if defined(__APPLE__)
  static void* const torch = dlopen("@rpath/libtorch_cpu.dylib", RTLD_LAZY | RTLD_NOLOAD);
  if (torch) return dlsym(torch, name);
#endif
  return dlsym(RTLD_DEFAULT, name);
}

#endif

}  // namespace seqext::platform

// A CUDA device on the CPU, for testing csrc/cuda unchanged.
//
//   fibers.cpp   a fiber for each thread, the scheduler, and barriers
//   warp.cpp     shuffles and mma
//   memory.cpp   checks every load and store of a kernel for bounds, alignment and races
//   runtime.cpp  the CUDA runtime, and torch's CUDA shims
//   blas.cpp     cuBLAS
#pragma once

#include <setjmp.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cuda/device.h"

namespace emulator {

// Mirrored by Settings in __init__.py.
struct Settings {
  int architecture, processors, shared_bytes;
  int schedule;      // 0: lowest thread first; 1: highest first; otherwise a random seed
  int refuse;        // cooperative and cluster launches fail
  int replay;        // the stream is being captured, and each call's work runs a second time
  int short_shared;  // faults to inject: shared memory is this many bytes shorter than asked,
  int short_global;  // and so is every new tensor;
  char dropped[64];  // the __syncthreads at this "file:line" does nothing
};
extern Settings settings;

// For each block that runs at the same time, how many of its barriers are known to have passed.
using Clock = std::vector<uint32_t>;

// A thread's access between two of its barriers. Threads count from 1 over the whole grid.
struct Access {
  uint32_t thread = 0, epoch = 0;
};

// The latest accesses to two bytes.
struct Shadow {
  Access write, reads[2];
};

struct Fiber;

struct Barrier {
  int arrived = 0;
  std::vector<Fiber*> waiting;
};

struct Block {
  dim3 index;
  int place = 0;    // in a Clock
  int running = 0;  // threads that haven't returned
  bool started = false;
  std::vector<uint4> shared;
  std::vector<Shadow> shadow;
  Barrier barrier;
  std::vector<Barrier> warps;
  Clock acquired;  // by any one thread; the next barrier tells the others
  std::shared_ptr<const Clock> known;
};

struct Fiber {
  static constexpr size_t kStackBytes = 64 << 10;
  char* stack = nullptr;
  jmp_buf context;
  bool in_kernel = false;

  Block* block = nullptr;
  unsigned index = 0;
  Access now;
  std::shared_ptr<const Clock> known;
  int cluster_rounds = 0;
  int64_t last_polled = -1;
  void* offer = nullptr;  // what it brings to a warp-wide instruction
};

// The blocks that are running: all of a cooperative launch, otherwise one cluster or one block.
struct Wave {
  std::vector<Block> blocks;
  std::vector<Fiber*> fibers;
  uint32_t first_thread = 0;
  size_t shared_bytes = 0;
  bool is_cluster = false;
};
extern Wave wave;
extern Fiber* current;  // null on the host
extern std::string last_fault;

// Ends the launch with an error.
[[noreturn]] void fault(const std::string& message);
// False after a fault.
bool run_grid(const cudaLaunchConfig_t& config, unsigned together, bool is_cluster,
              const std::function<void()>& body);
// Blocks until `count` threads have arrived. The last of them runs `complete` first.
void meet(Barrier& barrier, int count, const std::function<void()>& complete);

void add_region(const void* data, size_t bytes, bool writable);
bool in_region(const void* data, size_t bytes, bool write);
void forget_regions();
void forget_accesses();

// Does a piece of the stream's work now, and keeps it for the replay.
bool submit(std::function<bool()> work);

}  // namespace emulator

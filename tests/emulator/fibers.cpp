// Fortified longjmp refuses to change stacks. swapcontext would, but makes a system call each time.
#undef _FORTIFY_SOURCE

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Wave wave;
Fiber* current = nullptr;
std::string last_fault;

namespace {

std::deque<Fiber> pool;
std::vector<Fiber*> ready, polling;
std::mt19937 generator;
jmp_buf scheduler;
const std::function<void()>* kernel = nullptr;
bool faulted = false;

struct {
  Barrier barrier;
  int rounds = 0;
  std::shared_ptr<const Clock> known;
} cluster;
std::map<const void*, Clock> released;  // through each counter

void suspend() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

// The schedule decides who runs next by where it puts those that wake.
void wake(std::vector<Fiber*>& fibers) {
  if (settings.schedule < 2)
    std::sort(fibers.begin(), fibers.end(), [](const Fiber* a, const Fiber* b) {
      return settings.schedule ? a->now.thread < b->now.thread : a->now.thread > b->now.thread;
    });
  ready.insert(ready.end(), fibers.begin(), fibers.end());
  fibers.clear();
}

void merge(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

void fiber_main() {
  for (;;) {
    current->in_kernel = true;
    (*kernel)();
    current->in_kernel = false;
    --current->block->running;
    suspend();
  }
}

// Fibers that have finished a kernel wait in fiber_main for the next. Others start afresh.
void resume(Fiber& fiber, bool fresh) {
  current = &fiber;
  threadIdx = dim3(fiber.index, 0, 0);
  blockIdx = fiber.block->index;
  fiber.block->started = true;
  if (_setjmp(scheduler)) return;
  if (!fresh) _longjmp(fiber.context, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack, 0, Fiber::kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

void enlist(Block& block, unsigned index) {
  if (wave.fibers.size() == pool.size()) pool.emplace_back();
  Fiber& fiber = pool[wave.fibers.size()];
  fiber.block = &block, fiber.index = index, fiber.known = block.known;
  fiber.now = {wave.first_thread + uint32_t(wave.fibers.size()), 0};
  fiber.cluster_rounds = 0, fiber.last_polled = -1;
  wave.fibers.push_back(&fiber);
}

void start_wave(unsigned first_block, unsigned count) {
  wave.first_thread = 1 + first_block * blockDim.x;
  wave.blocks.assign(count, {});
  wave.fibers.clear();
  for (unsigned place = 0; place < count; ++place) {
    Block& block = wave.blocks[place];
    const unsigned i = first_block + place;
    block.index = dim3(i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y);
    block.place = place, block.running = blockDim.x;
    block.shared.assign(wave.shared_bytes / 16 + 64, {~0u, ~0u, ~0u, ~0u});  // NaN in every type
    block.shadow.resize(wave.shared_bytes / 2);
    block.warps.resize(blockDim.x / 32);
    block.acquired.resize(count);
    block.known = std::make_shared<Clock>(count);
    for (unsigned index = 0; index < blockDim.x; ++index) enlist(block, index);
  }
  cluster = {};
  released.clear(), ready.clear(), polling.clear();
  std::vector<Fiber*> all = wave.fibers;
  wake(all);
}

void run_wave() {
  while (!ready.empty() && !faulted) {
    if (settings.schedule >= 2) std::swap(ready.back(), ready[generator() % ready.size()]);
    Fiber& fiber = *ready.back();
    ready.pop_back();
    const bool fresh = !fiber.stack;
    if (fresh)
      fiber.stack = static_cast<char*>(mmap(nullptr, Fiber::kStackBytes, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    resume(fiber, fresh);
  }
  current = nullptr;
  for (const Block& block : wave.blocks)
    if (block.running && !faulted) {
      faulted = true;
      last_fault = "deadlock: " + std::to_string(block.running) + " threads of block " +
                   std::to_string(block.index.x) + " wait for ever";
    }
  for (Fiber* fiber : wave.fibers)
    if (fiber->in_kernel) {
      munmap(fiber->stack, Fiber::kStackBytes);
      fiber->stack = nullptr, fiber->in_kernel = false;
    }
}

void require_cluster() {
  if (!wave.is_cluster) fault("a cluster instruction outside a cluster launch");
}

}  // namespace

void fault(const std::string& message) {
  last_fault = message + " (block " + std::to_string(blockIdx.x) + ", thread " +
               std::to_string(threadIdx.x) + ")";
  faulted = true;
  _longjmp(scheduler, 1);
}

bool run_grid(const cudaLaunchConfig_t& config, unsigned together, bool is_cluster,
              const std::function<void()>& body) {
  gridDim = config.gridDim, blockDim = config.blockDim;
  kernel = &body, faulted = false;
  wave.is_cluster = is_cluster;
  wave.shared_bytes = std::max<int64_t>(config.dynamicSmemBytes - settings.short_shared, 0);
  generator.seed(settings.schedule);
  forget_accesses();
  std::vector<unsigned> waves(gridDim.x * gridDim.y * gridDim.z / together);
  std::iota(waves.begin(), waves.end(), 0);
  if (settings.schedule == 1) std::reverse(waves.begin(), waves.end());
  if (settings.schedule >= 2) std::shuffle(waves.begin(), waves.end(), generator);
  for (unsigned index : waves) {
    start_wave(index * together, together);
    run_wave();
    if (faulted) return false;
  }
  return true;
}

void meet(Barrier& barrier, int count, const std::function<void()>& complete) {
  barrier.waiting.push_back(current);
  if (++barrier.arrived == count) {
    complete();
    barrier.arrived = 0;
    wake(barrier.waiting);
  }
  suspend();
}

}  // namespace emulator

using namespace emulator;

// Stricter than the hardware, which lets threads return while others have barriers to come.
void __syncthreads(const char* file, int line) {
  if (*settings.dropped &&
      std::strrchr(file, '/') + 1 + (":" + std::to_string(line)) == settings.dropped)
    return;
  Block& block = *current->block;
  ++current->now.epoch;
  meet(block.barrier, blockDim.x, [&] {
    Clock clock = *block.known;
    merge(clock, block.acquired);
    clock[block.place] = current->now.epoch;
    block.known = std::make_shared<Clock>(clock);
  });
  current->known = block.known;
}

namespace seqext::cuda {

char* shared_memory() { return reinterpret_cast<char*>(current->block->shared.data()); }

void* in_block(void* shared, int block) {
  require_cluster();
  if (size_t(block) >= wave.blocks.size()) fault("out of bounds: no such block in the cluster");
  return reinterpret_cast<char*>(wave.blocks[block].shared.data()) +
         (static_cast<char*>(shared) - shared_memory());
}

void cluster_arrive() {
  require_cluster();
  ++current->now.epoch, ++current->cluster_rounds;
  if (++cluster.barrier.arrived < int(wave.fibers.size())) return;
  cluster.barrier.arrived = 0, ++cluster.rounds;
  cluster.known = std::make_shared<Clock>(wave.blocks.size(), current->now.epoch);
  wake(cluster.barrier.waiting);
}

void cluster_wait() {
  require_cluster();
  if (cluster.rounds < current->cluster_rounds) {
    cluster.barrier.waiting.push_back(current);
    suspend();
  }
  current->known = current->block->known = cluster.known;
}

void increment_release(uint32_t* counter) {
  if (!in_region(counter, sizeof *counter, true)) fault("out of bounds: a counter");
  ++*counter;
  merge(released.try_emplace(counter, wave.blocks.size()).first->second, *current->known);
  wake(polling);
}

uint32_t load_acquire(const uint32_t* counter) {
  if (!in_region(counter, sizeof *counter, true)) fault("out of bounds: a counter");
  while (current->last_polled == *counter) {
    polling.push_back(current);
    suspend();
  }
  merge(current->block->acquired, released.try_emplace(counter, wave.blocks.size()).first->second);
  return current->last_polled = *counter;
}

}  // namespace seqext::cuda

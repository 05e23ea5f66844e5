// Runs a plan's workers, each with its share of one scratch buffer.
#pragma once

#include "cpu/arena.h"
#include "cpu/threads.h"

namespace seqext::cpu {
namespace {

class Barrier {
 public:
  Barrier() = default;
  Barrier(uint64_t* arrivals, int threads) : arrivals_(arrivals), threads_(threads) {}

  void wait() {
    if (threads_ == 1) return;
    goal_ += threads_;
    if (__atomic_add_fetch(arrivals_, 1, __ATOMIC_ACQ_REL) < goal_) await(arrivals_, goal_);
  }

 private:
  uint64_t* arrivals_ = nullptr;
  uint64_t goal_ = 0;
  int threads_ = 1;
};

// A worker's place in the plan, and its memory: its own, its group's, and everyone's.
struct WorkerContext {
  int thread = 0, rank_in_group = 0, row_group = 0, direction_group = 0;
  Arena thread_arena, group_arena, global_arena;
  int64_t shared_bytes = 0;  // from one row group's shared memory to the next's
  Barrier group_barrier, global_barrier;
};

// All that a thread needs to start. Each copies it in one go, since a cache line takes up to 200 ns
// to come from another core, and reading fields as they are needed would wait for one at a time.
template <class Arguments>
struct alignas(128) LaunchParams {
  static constexpr int kCounterStride = 16;  // two lines each: CPUs fetch lines in pairs

  Job job;
  Arguments arguments;
  uint64_t* counters;
  char *global_memory, *group_memory, *thread_memory;
  int64_t shared_bytes, thread_bytes;

  template <class Worker>
  __attribute__((noinline)) void run_worker(int thread) const {
    const Plan& plan = job.plan;
    const int group = thread / plan.threads_per_group;
    WorkerContext context{thread,
                          thread % plan.threads_per_group,
                          group % plan.row_groups,
                          group / plan.row_groups,
                          Arena(thread_memory + thread * thread_bytes),
                          Arena(group_memory + group * shared_bytes),
                          Arena(global_memory),
                          shared_bytes,
                          Barrier(counters + (group + 1) * kCounterStride, plan.threads_per_group),
                          Barrier(counters, plan.threads())};
    [[maybe_unused]] const FlushDenormals flush;
    Worker(job, arguments, context).run();
  }
};

template <class Worker, class Arguments>
void launch(const Job& job, const Arguments& arguments) {
  const Plan& plan = job.plan;
  int64_t thread_bytes = 0, shared_bytes = 0, global_bytes = 0;
  for (int rank_in_group = 0; rank_in_group < plan.threads_per_group; ++rank_in_group) {
    WorkerContext probe;
    probe.rank_in_group = rank_in_group;
    const Worker measured(job, arguments, probe);
    if (probe.thread_arena.bytes() > thread_bytes) thread_bytes = probe.thread_arena.bytes();
    shared_bytes = probe.group_arena.bytes(), global_bytes = probe.global_arena.bytes();
  }
  constexpr int kCounterStride = LaunchParams<Arguments>::kCounterStride;
  const int64_t counter_count = (plan.group_count() + 1) * kCounterStride;
  const Scratch scratch(counter_count * 8 + global_bytes + plan.group_count() * shared_bytes +
                        plan.threads() * thread_bytes);
  uint64_t* const counters = static_cast<uint64_t*>(scratch.data());
  for (int64_t i = 0; i < counter_count; i += kCounterStride) counters[i] = 0;
  char* const global_memory = reinterpret_cast<char*>(counters + counter_count);
  char* const group_memory = global_memory + global_bytes;
  char* const thread_memory = group_memory + plan.group_count() * shared_bytes;

  const LaunchParams<Arguments> params{job,          arguments,     counters,     global_memory,
                                       group_memory, thread_memory, shared_bytes, thread_bytes};
  if (plan.threads() == 1) return params.template run_worker<Worker>(0);
  const Work work = [](const void* context, int thread) {
    const LaunchParams<Arguments> local_params =
        *static_cast<const LaunchParams<Arguments>*>(context);
    local_params.template run_worker<Worker>(thread);
  };
  run_workers(plan.threads(), job.hardware.threads, work, &params);
}

}  // namespace
}  // namespace seqext::cpu

#include "cpu/threads.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/fiber.h"
#include "cpu/platform.h"

namespace seqext::cpu {
namespace {

using platform::Fiber;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Whether threads have been paying, from the calls' own times, in seconds. When other processes
// want the cores, a call can wait a whole time slice for a thread, which is hundreds of steps.
class ContentionBackoff {
 public:
  bool allows_threads() const { return cooldown_seconds_ <= 0; }

  // `own_seconds` is the part of `total_seconds` in which the caller's own worker worked.
  void record_parallel_run(int workers, double total_seconds, double own_seconds) {
    const double loss = total_seconds - workers * own_seconds;
    // A gain counts in part only, since time for which the caller lost its core looks like one.
    time_saved_ = std::min(time_saved_ + (loss > 0 ? -loss : own_seconds / 4), kMaxTimeSaved);
    if (time_saved_ == kMaxTimeSaved) backoff_factor_ = 1;
    if (time_saved_ >= 0) return;
    // Each trial that fails doubles the pause, until trials take a few per cent of the time.
    backoff_factor_ = std::min(2 * backoff_factor_, 32.0);
    cooldown_seconds_ = backoff_factor_ * std::min(kProbeBudgetSeconds - time_saved_, 0.1);
    time_saved_ = kProbeBudgetSeconds;
  }
  void record_serial_run(double total_seconds) {
    cooldown_seconds_ = std::max(cooldown_seconds_ - total_seconds, 0.0);
  }

 private:
  // A trial can afford to wake the pool, and a good record outweighs a few time slices.
  static constexpr double kProbeBudgetSeconds = 0.5e-3, kMaxTimeSaved = 20e-3;
  double time_saved_ = 2 * kProbeBudgetSeconds, backoff_factor_ = 1;
  double cooldown_seconds_ = 0;  // of work in turn, before the next trial
};

class FiberScheduler;

// Of the call that this thread is working on.
struct CallState {
  FiberScheduler* scheduler = nullptr;  // null if each worker has a thread
  double waited_seconds = 0;
};

struct ThreadState {
  CallState call_state;
  ContentionBackoff backoff;
  ExecutionMode forced = ExecutionMode::kAutomatic, last = ExecutionMode::kAutomatic;
};
thread_local ThreadState thread_state;
thread_local std::vector<std::unique_ptr<Fiber>> cached_fibers;

// Workers run one after another on the caller's stack. Once one has to wait, the rest get fibers.
class FiberScheduler {
 public:
  FiberScheduler(int workers, Work work, const void* context)
      : workers_(workers), work_(work), context_(context) {}

  void run() {
    while (next_ < workers_) work_next(this);
    while (!fibers_.empty()) yield();
  }

  void yield() {
    if (running_) return running_->suspend();
    // All are made before any starts, so that running out of memory leaves none half done.
    while (int(cached_fibers.size()) < workers_ - next_)
      cached_fibers.push_back(std::make_unique<Fiber>());
    fibers_.reserve(workers_);
    for (int i = next_; i < workers_; ++i) {
      fibers_.push_back(std::move(cached_fibers.back()));
      cached_fibers.pop_back();
      fibers_.back()->assign(&work_next, this);
    }
    for (std::unique_ptr<Fiber>& fiber : fibers_) {
      running_ = fiber.get();
      if (fiber->resume()) cached_fibers.push_back(std::move(fiber));
    }
    running_ = nullptr;
    fibers_.erase(std::remove(fibers_.begin(), fibers_.end(), nullptr), fibers_.end());
  }

 private:
  static void work_next(void* self) {
    FiberScheduler& scheduler = *static_cast<FiberScheduler*>(self);
    scheduler.work_(scheduler.context_, scheduler.next_++);
  }

  const int workers_;
  const Work work_;
  const void* const context_;
  int next_ = 0;
  std::vector<std::unique_ptr<Fiber>> fibers_;  // those not yet finished
  Fiber* running_ = nullptr;
};

// Returns the seconds for which worker 0 worked. OpenMP may give fewer threads than it is asked
// for, inside another region or under a limit: then nothing runs, and the result is negative.
double run_in_parallel(int workers, int pool, Work work, const void* context) {
  double own_seconds = -1;
  auto body = [=, &own_seconds] {
    const int thread = platform::thread_number();
    if (thread >= workers || platform::thread_count() < workers) return;
    const double start = thread ? 0 : now();
    work(context, thread);
    if (!thread)
      own_seconds = std::max(now() - start - thread_state.call_state.waited_seconds, 0.0);
  };
  // The whole pool, even if some of it idles: libgomp ends the threads that a region leaves out.
  platform::parallel(
      std::max(pool, workers), [](void* body_) { (*static_cast<decltype(body)*>(body_))(); },
      &body);
  return own_seconds;
}

}  // namespace

void run_workers(int workers, int pool, Work work, const void* context) {
  ThreadState& state = thread_state;
  struct Restore {  // a worker of a wavefront may have workers of its own
    CallState &current, outer;
    ~Restore() { current = outer; }
  } const restore{state.call_state, std::exchange(state.call_state, {})};

  const bool enabled = state.forced == ExecutionMode::kAutomatic
                           ? state.backoff.allows_threads()
                           : state.forced == ExecutionMode::kParallel;
  const double start = now();
  if (enabled && platform::can_start_threads())
    if (const double own_seconds = run_in_parallel(workers, pool, work, context);
        own_seconds >= 0) {
      state.last = ExecutionMode::kParallel;
      return state.backoff.record_parallel_run(workers, now() - start, own_seconds);
    }
  // Not every system gives a fiber its own floating-point mode. Without this, the first worker to
  // end would put back the caller's mode under the others, and the last would leave its own.
  [[maybe_unused]] const FlushDenormals flush;
  FiberScheduler scheduler(workers, work, context);
  state.call_state.scheduler = &scheduler;
  scheduler.run();
  state.last = ExecutionMode::kSerial;
  state.backoff.record_serial_run(now() - start);
}

void await(const uint64_t* counter, uint64_t goal) {
  const auto reached = [=] { return __atomic_load_n(counter, __ATOMIC_ACQUIRE) >= goal; };
  if (reached()) return;
  CallState& call_state = thread_state.call_state;
  if (FiberScheduler* scheduler = call_state.scheduler) {
    while (!reached()) scheduler->yield();
    return;
  }
  for (int spins = 0; spins < 200; ++spins) {
    if (reached()) return;
#if defined(__SSE2__)
    __builtin_ia32_pause();
#endif
  }
  const double start = now();
  while (!reached()) platform::yield();  // the thread that we wait for may need this core
  call_state.waited_seconds += now() - start;
}

void force_execution_mode(ExecutionMode mode) { thread_state.forced = mode; }
ExecutionMode get_last_execution_mode() { return thread_state.last; }

}  // namespace seqext::cpu

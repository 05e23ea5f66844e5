// Runs a call's workers: together on torch's OpenMP pool, or in turn on the calling thread when
// other threads would keep it waiting. The workers are the same either way, and so are the results.
#pragma once

#include <cstdint>

namespace seqext::cpu {

// Vanishing gradients make denormals, which some CPUs handle a hundred times slower.
class FlushDenormals {
#if defined(__SSE2__)
  const unsigned saved_ = __builtin_ia32_stmxcsr();

 public:
  // It also rounds to nearest and masks exceptions.
  FlushDenormals() { __builtin_ia32_ldmxcsr(0x9fc0); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }
#elif defined(__aarch64__)
  uint64_t saved_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" ::"r"(uint64_t{1} << 24) : "memory");
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }
#endif
};

using Work = void (*)(const void* context, int worker);

// `pool` is torch's number of threads. A worker that waits for another does so through `await`, and
// none may throw.
void run_workers(int workers, int pool, Work work, const void* context);

// Returns once another worker of the call has raised the counter to `goal`.
void await(const uint64_t* counter, uint64_t goal);

// For tests and tuning, on the calling thread.
enum class ExecutionMode { kAutomatic, kParallel, kSerial };
void force_execution_mode(ExecutionMode mode);
ExecutionMode get_last_execution_mode();  // of the last call that had several workers

}  // namespace seqext::cpu

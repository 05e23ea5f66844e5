// What a library that `export_library` wrote runs its step with. SEQEXT_LIBRARY names a namespace
// of its own, so that one program can link several.
#pragma once

#include <cstddef>

#include "cpu/threads.h"
#include "program/abi.h"

namespace seqext::program {

struct LibraryKernels {
  const Pass* pass;
  Products products;
};

namespace SEQEXT_LIBRARY {
extern const LibraryKernels baseline, avx2, avx512;
}

namespace {

// The caller's memory holds the states, and then the scratch.
struct Library {
  int64_t state_bytes, row_count, chunk_steps;

  size_t get_state_size() const {
    return state_bytes + 63 +
           SEQEXT_LIBRARY::baseline.pass->get_scratch_bytes(row_count, chunk_steps);
  }

  void run(void* state, const Operand* operands, size_t step_count) const {
    const LibraryKernels* kernels = &SEQEXT_LIBRARY::baseline;
    bool has_vnni = false;
#if defined(__x86_64__)
    __builtin_cpu_init();  // which returns at once, unless a constructor calls `run`
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                              __builtin_cpu_supports("avx512dq") &&
                              __builtin_cpu_supports("avx512vl");
      kernels = has_avx512 ? &SEQEXT_LIBRARY::avx512 : &SEQEXT_LIBRARY::avx2;
      has_vnni = __builtin_cpu_supports("avx512vnni");
    }
#endif
    char* scratch = static_cast<char*>(state) + state_bytes;
    scratch += -reinterpret_cast<uintptr_t>(scratch) % 64;
    Block block = {.operands = operands,
                   .products = &kernels->products,
                   .scratch = scratch,
                   .saved = nullptr,
                   .first_row = 0,
                   .row_count = row_count,
                   .step_count = int64_t(step_count),
                   .chunk_steps = chunk_steps,
                   .worker = 0,
                   .has_vnni = has_vnni,
                   .status = kOk};
    const cpu::FlushDenormals flush;
    kernels->pass->run(block);
  }
};

}  // namespace
}  // namespace seqext::program

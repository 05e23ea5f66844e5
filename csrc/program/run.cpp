// Runs a pass of a program: packs its matrices, and gives blocks of rows to the workers. Rows are
// independent, so the workers never wait for each other.
#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

#include "cpu/job.h"
#include "cpu/platform.h"
#include "cpu/threads.h"
#include "program/abi.h"

namespace seqext::program {

extern const Products kBaselineProducts, kAvx2Products, kAvx512Products;

namespace {

// seqext/_program/kernel.py writes this, and then the operands.
struct Call {
  const Pass* pass;
  const Products* products;
  int64_t has_vnni;
  int64_t step_count, row_count, worker_count, pool_size, block_rows, chunk_steps;
  char* saved;
  int64_t operand_count;
};

struct Launch {
  const Call& call;
  const Operand* operands;
  char* scratch;
  int64_t worker_bytes;
  mutable std::atomic<Status> status = kOk;
};

void run_worker(const void* context, int worker) {
  const Launch& launch = *static_cast<const Launch*>(context);
  const Call& call = launch.call;
  const cpu::FlushDenormals flush;
  const int64_t saved_bytes =
      (call.step_count + 1) * call.pass->saved_width * call.pass->element_size;
  for (int64_t row = worker * call.block_rows; row < call.row_count;
       row += call.worker_count * call.block_rows) {
    Block block = {.operands = launch.operands,
                   .products = call.products,
                   .scratch = launch.scratch + worker * launch.worker_bytes,
                   .saved = call.saved + row * saved_bytes,
                   .first_row = row,
                   .row_count = std::min(call.block_rows, call.row_count - row),
                   .step_count = call.step_count,
                   .chunk_steps = call.chunk_steps,
                   .worker = worker,
                   .has_vnni = bool(call.has_vnni),
                   .status = kOk};
    call.pass->run(block);
    if (block.status != kOk) launch.status = block.status;
  }
}

int64_t get_panel_bytes(const Pass& pass, const MatrixUse& use) {
  return (use.columns * pass.element_size + 63) / 64 * 64 * use.depth;
}

Status run(const Call& call, const Operand* operands) {
  const Pass& pass = *call.pass;
  const int64_t worker_bytes = pass.get_scratch_bytes(call.block_rows, call.chunk_steps);
  int64_t bytes = call.worker_count * worker_bytes;
  for (int64_t i = 0; i < pass.matrix_count; ++i) bytes += get_panel_bytes(pass, pass.matrices[i]);
  const cpu::Scratch scratch(bytes);
  char* next = static_cast<char*>(scratch.data());

  std::vector<Operand> with_panels;
  if (pass.matrix_count) with_panels.assign(operands, operands + call.operand_count);
  for (int64_t i = 0; i < pass.matrix_count; ++i) {
    const MatrixUse& use = pass.matrices[i];
    if (pass.element_size == sizeof(float)) {
      call.products->float32.pack(reinterpret_cast<float*>(next), operands[use.operand], use);
    } else {
      call.products->float64.pack(reinterpret_cast<double*>(next), operands[use.operand], use);
    }
    with_panels[use.operand].data = next;
    next += get_panel_bytes(pass, use);
  }

  const Launch launch{call, pass.matrix_count ? with_panels.data() : operands, next, worker_bytes};
  if (call.worker_count == 1) {
    run_worker(&launch, 0);
  } else {
    cpu::run_workers(int(call.worker_count), int(call.pool_size), run_worker, &launch);
  }
  return launch.status;
}

}  // namespace

SEQEXT_EXPORT const Products* seqext_get_products([[maybe_unused]] int vector_bytes) {
#if defined(__x86_64__)
  if (vector_bytes > 16) return vector_bytes == 32 ? &kAvx2Products : &kAvx512Products;
#endif
  return &kBaselineProducts;
}

SEQEXT_EXPORT int seqext_run_pass(const void* arguments) try {
  const Call* call = static_cast<const Call*>(arguments);
  return run(*call, reinterpret_cast<const Operand*>(call + 1));
} catch (const std::exception&) {
  return kOutOfMemory;
}

}  // namespace seqext::program

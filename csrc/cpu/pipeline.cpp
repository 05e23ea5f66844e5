// Inference through a one-way stack, in chunks: one after another, or as a wavefront.
#include <exception>

#include "cpu/job.h"
#include "cpu/run.h"
#include "cpu/threads.h"

namespace seqext::cpu {
namespace {

// A thread takes a chunk through all the layers, one layer behind the thread with the chunk before.
// Only the states pass between cores.
class Wavefront {
 public:
  Wavefront(const ChunkedStack& stack, void* memory, size_t layers, int pipeline_threads)
      : stack_(stack), memory_(memory), done_(layers), failures_(pipeline_threads) {}

  void run(int pool) {
    const Work work = [](const void* self, int thread) {
      static_cast<const Wavefront*>(self)->run_pipeline_thread(thread);
    };
    run_workers(int(failures_.size()), pool, work, this);
    for (const std::exception_ptr& failure : failures_)
      if (failure) std::rethrow_exception(failure);
  }

 private:
  struct alignas(128) Progress {
    uint64_t chunks = 0;
  };

  void run_pipeline_thread(int thread) const {
    for (int64_t chunk = thread; chunk < stack_.chunks(); chunk += failures_.size())
      for (size_t i = 0; i < done_.size(); ++i) {
        await(&done_[i].chunks, chunk);
        try {
          stack_.run_piece(memory_, chunk, i, [](auto& layer, auto& io) { forward(layer, io, 1); });
        } catch (...) {
          failures_[thread] = std::current_exception();
        }
        __atomic_store_n(&done_[i].chunks, chunk + 1, __ATOMIC_RELEASE);
      }
  }

  const ChunkedStack& stack_;
  void* const memory_;
  mutable std::vector<Progress> done_;                // for each layer
  mutable std::vector<std::exception_ptr> failures_;  // for each lane
};

}  // namespace

void run_chunked(const std::vector<Stage<ForwardParams>>& stages, int threads) {
  const StackPlan plan = stack_plan(stages.back().layer, int(stages.size()), threads);
  const ChunkedStack chunked_stack(stages, plan.chunk_steps, plan.pipeline_threads);
  const Scratch memory(chunked_stack.bytes(), Scratch::kBetweenLayers);
  if (plan.pipeline_threads > 1)
    return Wavefront(chunked_stack, memory.data(), stages.size(), plan.pipeline_threads)
        .run(threads);
  chunked_stack.run_in_order(memory.data(),
                             [=](auto& layer, auto& io) { forward(layer, io, threads); });
}

}  // namespace seqext::cpu

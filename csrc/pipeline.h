// Inference through a one-way stack, a chunk of steps at a time, so that no buffer between its
// layers grows with the length. Each piece, one layer of one chunk, is an ordinary layer's call.
#pragma once

#include <algorithm>
#include <vector>

#include "layer.h"

namespace seqext {

// A layer of a stack with its own arguments, a ForwardParams or a BackwardParams.
template <class Arguments>
struct Stage {
  Layer layer;
  Arguments arguments;
};

class ChunkedStack {
 public:
  // The stages lack the views that join them. Up to `pipeline_threads` chunks may be under way at
  // once.
  ChunkedStack(const std::vector<Stage<ForwardParams>>& stages, int64_t chunk_steps,
               int pipeline_threads = 1)
      : stages_(stages),
        shape_(stages[0].layer.shape),
        batch_(stages[0].layer.batch),
        steps_(divide_up(batch_.seq_len, divide_up(batch_.seq_len, chunk_steps))),
        pipeline_threads_(pipeline_threads),
        intermediate_bytes_(padded(steps_ * batch_.size * shape_.output * size_of(shape_.dtype))),
        state_bytes_(chunks() > 1 ? padded(batch_.size * shape_.hidden * shape_.acc_size()) : 0) {}

  int64_t chunks() const { return divide_up(batch_.seq_len, steps_); }
  int64_t bytes() const { return carried_offset(stages_.size(), 0, 0); }

  // Calls run(layer, arguments) for one piece. It must follow that chunk's earlier layers, that
  // layer's earlier chunks, and all of the chunk that is `pipeline_threads` earlier.
  template <class Run>
  void run_piece(void* memory, int64_t chunk, size_t index, Run run) const {
    auto [layer, io] = stages_[index];
    const int64_t first = chunk * steps_, count = std::min(steps_, batch_.seq_len - first);
    const auto skip = [&](View& view, int64_t element_bytes) {
      if (view.data)
        view.data = static_cast<char*>(view.data) + batch_.step_start(view, first) * element_bytes;
    };
    for (View* view : {&layer.input, &io.history[0]}) skip(*view, size_of(shape_.dtype));
    skip(layer.reset, 1);

    std::vector<int64_t> offsets(batch_.offsets ? count + 1 : 0);
    for (size_t t = 0; t < offsets.size(); ++t)
      offsets[t] = batch_.offsets[first + t] - batch_.offsets[first];
    layer.batch.seq_len = count;
    if (batch_.offsets) layer.batch.offsets = offsets.data();
    layer.saved_tokens = batch_.packed ? layer.batch.tokens() : count * batch_.size;

    const auto view = [&](int64_t offset, int64_t features) {
      return View{static_cast<char*>(memory) + offset, batch_.size * features, features, 1};
    };
    const auto after = [&](size_t i) {
      return view((chunk % pipeline_threads_ * 2 + i % 2) * intermediate_bytes_, shape_.output);
    };
    if (index) layer.input = after(index - 1);
    if (index + 1 < stages_.size()) io.history[0] = after(index);
    io.initial_has_acc_dtype = chunk > 0, io.final_has_acc_dtype = chunk + 1 < chunks();
    for (int s = 0; s < shape_.states; ++s) {
      const int64_t size = shape_.state_size(s);
      if (io.initial_has_acc_dtype) io.initial[s] = view(carried_offset(index, chunk - 1, s), size);
      if (io.final_has_acc_dtype) io.final[s] = view(carried_offset(index, chunk, s), size);
    }
    run(layer, io);
  }

  template <class Run>
  void run_in_order(void* memory, Run run) const {
    for (int64_t chunk = 0; chunk < chunks(); ++chunk)
      for (size_t index = 0; index < stages_.size(); ++index) run_piece(memory, chunk, index, run);
  }

 private:
  static int64_t padded(int64_t bytes) { return divide_up(bytes, 256) * 256; }

  // Two sets take turns, since a kernel may read one state while it writes another.
  int64_t carried_offset(size_t index, int64_t chunk, int state) const {
    return 2 * pipeline_threads_ * intermediate_bytes_ +
           ((index * 2 + chunk % 2) * shape_.states + state) * state_bytes_;
  }

  const std::vector<Stage<ForwardParams>>& stages_;
  const LayerConfig& shape_;
  const Batch& batch_;
  const int64_t steps_, pipeline_threads_, intermediate_bytes_, state_bytes_;
};

}  // namespace seqext

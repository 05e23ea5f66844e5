// What the forward and backward time loops share: which directions, rows and units a thread owns,
// and where those lie in the caller's tensors.
#pragma once

#include "cpu/loops/gates.h"
#include "cpu/loops/layout.h"
#include "cpu/loops/norm.h"
#include "cpu/loops/parallel_launch.h"
#include "cpu/matmul/gemm.h"

namespace seqext::cpu {
namespace {

template <class T>
class Worker {
 protected:
  Worker(const Job& job, WorkerContext& context)
      : layer_(job.layer),
        shape_(job.layer.shape),
        batch_(job.layer.batch),
        plan_(job.plan),
        context_(context),
        units_(slice(shape_.hidden)),
        outputs_(slice(shape_.output)),
        zoneout_(layer_.zoneout_masks[0].data || layer_.zoneout > 0),
        should_prefetch_(plan_.threads_per_group == 1 &&
                         (plan_.threads() > 1 || exceeds_cache(job.hardware.cache_bytes))),
        layout_(job, context.thread_arena),
        chunk_rows_(plan_.block_rows * plan_.chunk_steps),
        input_norm_(context.thread_arena, shape_.layer_norm ? shape_.width() : 0),
        recurrent_norm_(context.thread_arena, shape_.layer_norm ? shape_.width() : 0),
        cell_state_norm_(context.thread_arena, normalizes_cell_state() ? shape_.hidden : 0),
        staged_activations_(
            block_if(layout_.in_lanes() ? bool(layer_.saved) : normalizes_cell_state(),
                     shape_.saved_norms())),
        mask_(block_if(layer_.recurrent_mask.data, shape_.output)),
        vectors_(context.thread_arena.matrix_if<T>(shape_.vectors, shape_.vectors,
                                                   layout_.scratch_columns(units_.count))),
        zoneout_masks_(block_if(layer_.zoneout_masks[0].data, shape_.hidden)) {}

  Span slice(int64_t count) const {
    return partition_range(count, plan_.threads_per_group, context_.rank_in_group, kLine<T>);
  }
  bool normalizes_cell_state() const { return shape_.layer_norm && shape_.has_output_gate; }
  Matrix<T> block_if(bool enabled, int64_t columns) {
    return context_.thread_arena.matrix_if<T>(enabled, layout_.scratch_rows(plan_.block_rows),
                                              layout_.scratch_columns(columns));
  }
  const Parameters& parameters() const { return layer_.parameters[direction_]; }
  GateRows<T> vectors() const { return {{vectors_.data, 0}, vectors_.stride}; }

  template <class Body>
  void each_direction(Body body) {
    for (direction_ = context_.direction_group; direction_ < shape_.directions;
         direction_ += plan_.direction_groups) {
      if (shape_.layer_norm) {
        const Parameters& p = parameters();
        input_norm_.prepare(shape_.dtype, p.gain_ih, p.bias_ih);
        recurrent_norm_.prepare(shape_.dtype, p.gain_hh, p.bias_hh);
        cell_state_norm_.prepare(shape_.dtype, p.gain_c, p.bias_c);
      }
      for (int v = 0; v < shape_.vectors; ++v)
        layout_.read_line(vectors_[v], parameters().vectors, shape_.dtype,
                          v * shape_.hidden + units_.first, units_.count);
      body();
    }
  }

  template <class Body>
  void each_block(Body body) {
    const int64_t first = first_rank(plan_, layer_, context_.row_group);
    const int64_t count = first_rank(plan_, layer_, context_.row_group + 1) - first;
    const int blocks = int(divide_up(count, plan_.block_rows));
    for (int i = 0; i < blocks; ++i) {
      block_ = partition_range(count, blocks, i, layout_.scratch_columns(1));
      block_.first += first;
      if (mask_) read_rows(mask_, state(layer_.recurrent_mask, 0), block_.count, shape_.output);
      body();
    }
  }

  // Whether steps should prefetch: a block's rows are scattered runs, in tensors that lie beyond
  // the cache or partly in other cores'.
  bool should_prefetch() const { return should_prefetch_; }

  // The time of the i-th step that this direction takes.
  int64_t time(int64_t i) const { return direction_ ? batch_.seq_len - 1 - i : i; }

  // How many of the block's rows are active at a time.
  int64_t active_size(int64_t t) const {
    const int64_t beyond = batch_.active_size(t) - block_.first;
    return beyond < 0 ? 0 : min_of(beyond, block_.count);
  }

  // The block's rows of a sequence tensor from `feature` on, and of a state from `unit` on.
  Rows sequence(const View& view, int64_t t, int64_t feature, int64_t skipped_rows = 0) const {
    return {view,   shape_.dtype, batch_, batch_.step_start(view, t), block_.first + skipped_rows,
            feature};
  }
  Rows state(const View& view, int64_t unit, bool real = false) const {
    return {view, real ? kDtypeOf<T> : shape_.dtype, batch_, direction_ * view.outer, block_.first,
            unit};
  }

  // This thread's slice of a state, its width in scratch, and where it starts in a sequence.
  Span part(int state) const { return state ? units_ : outputs_; }
  int64_t columns(int state) const { return layout_.scratch_columns(part(state).count); }
  int64_t feature(int state) const {
    return direction_ * shape_.state_size(state) + part(state).first;
  }
  template <class Body>
  SEQEXT_INLINE void each_state(Body body) const {
    for (int s = 0; s < shape_.states; ++s) body(s);
  }
  States<T> states_if(bool enabled) {
    States<T> states;
    if (enabled) each_state([&](int s) { states.of[s] = block_if(true, part(s).count); });
    return states;
  }

  void prefetch_result(const View& view, int64_t t, int64_t feature, int64_t count) const {
    prefetch<true>(sequence(view, t, feature), batch_.packed ? active_size(t) : block_.count,
                   count);
  }

  void zero_padding(const View& view, int64_t t, int64_t feature, int64_t count) const {
    if (batch_.packed || !batch_.offsets) return;
    const int64_t rows = active_size(t);
    write_rows(sequence(view, t, feature, rows), Matrix<T>{}, block_.count - rows, count);
  }

  // The block's saved activations at a time, from one field on; absent when nothing is saved.
  Matrix<T> saved_activations(int64_t t, int64_t field) const {
    if (!layer_.saved) return {};
    const Matrix<T> all{static_cast<T*>(layer_.saved), shape_.saved_size()};
    return all.from(direction_ * layer_.saved_tokens + batch_.tokens_before(t) + block_.first,
                    field);
  }
  // A step's activations where they are too many for `prefetch`, and all this thread's.
  Prefetcher make_saved_prefetcher(int64_t t) const {
    const int64_t bytes = active_size(t) * shape_.saved_size() * sizeof(T);
    return layer_.saved && should_prefetch_ && bytes > kMaxPrefetched
               ? Prefetcher(saved_activations(t, 0).data, bytes)
               : Prefetcher();
  }
  // The block's saved activations for all fields, in the layout of scratch. A spare block stands in
  // where the activations can't serve: when the last line isn't full, and to carry gates across the
  // norm in inference.
  Matrix<T> step_activations(int64_t t, int64_t rows) const {
    if (!layer_.saved || saves_low_precision(rows)) return staged_activations_;
    return {saved_activations(t, 0).data, layout_.scratch_columns(shape_.saved_size())};
  }
  Matrix<T> field(Matrix<T> activations, int64_t offset) const {
    return activations ? activations.from(0, layout_.scratch_columns(offset)) : activations;
  }
  bool saves_low_precision(int64_t rows) const { return layout_.in_lanes() && rows % kLine<T>; }
  void convert_activations(int64_t t, int64_t rows, bool store) const {
    if (!layer_.saved || !saves_low_precision(rows)) return;
    Layout<T>::convert_activations(saved_activations(t, 0).data, staged_activations_, rows,
                                   shape_.saved_size(), store);
  }
  // Layer norm's fields, for the input product (side 0) or the recurrent product (side 1).
  Matrix<T> saved_normal(int64_t t, int side) const {
    return saved_activations(t, shape_.saved_norms() + side * shape_.width());
  }
  Matrix<T> saved_scale(int64_t t, int side) const {
    return saved_activations(
        t, shape_.saved_norms() + 2 * shape_.width() + side * LayerConfig::kScalePadding);
  }

  // Zeroes the rows of a state, or of its gradient, where a reset lies just before step t.
  void cut(int64_t t, Matrix<T> state, int64_t columns) const {
    const int64_t mark = t + direction_;
    if (!layer_.reset.data || !state || mark == batch_.seq_len) return;
    const Rows resets = sequence(layer_.reset, mark, 0);
    for (int64_t r = 0, rows = active_size(mark); r < rows; ++r)
      if (*resets.row<uint8_t>(r)) layout_.zero_row(state, r, columns);
  }

  // Calls body(row, index, mix) for each vector of a state, where mix(previous, new) is its
  // zoneout.
  template <class Body>
  void each_zoneout(int state, int64_t t, int64_t rows, Body body) const {
    const int64_t columns = part(state).count;
    using V = Vec<T>;
    const Matrix<T> keep = zoneout_masks_;
    const T rate = T(layer_.zoneout);
    if (keep)
      read_stored<uint8_t, false>(keep, sequence(layer_.zoneout_masks[state], t, feature(state)),
                                  rows, columns);
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t j = 0; j < columns; j += kLanes<T>)
        body(r, j, [&](V prev_state, V next_state) SEQEXT_LAMBDA {
          return keep ? (load(keep[r] + j) != 0 ? prev_state : next_state)
                      : rate * prev_state + (1 - rate) * next_state;
        });
  }

  const Layer& layer_;
  const LayerConfig& shape_;
  const Batch& batch_;
  const Plan& plan_;
  WorkerContext& context_;
  const Span units_, outputs_;  // this thread's slice of the gates and later states, and of h
  const bool zoneout_, should_prefetch_;
  const Layout<T> layout_;
  const int64_t chunk_rows_;
  int direction_ = 0;
  Span block_;  // of ranks
  Norm<T> input_norm_, recurrent_norm_, cell_state_norm_;
  const Matrix<T> staged_activations_;
  const Matrix<T> mask_;  // the block's recurrent dropout, for all of h

 private:
  bool exceeds_cache(int64_t bytes) const {
    const int64_t per_token = shape_.input + (layer_.saved ? shape_.saved_size() : shape_.output);
    return batch_.tokens() * per_token * int64_t(sizeof(T)) > bytes;
  }

  const Matrix<T> vectors_, zoneout_masks_;
};

}  // namespace
}  // namespace seqext::cpu

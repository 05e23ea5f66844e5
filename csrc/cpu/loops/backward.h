// The backward time loop, for every cell and option. Only the gradient of h goes step by step;
// those of the input and the weights are taken once per chunk of steps, while its values are in
// cache.
#pragma once

#include "cpu/loops/gates.h"
#include "cpu/loops/worker.h"
#include "cpu/matmul/backward.h"
#include "cpu/matmul/batch_vectorized.h"

namespace seqext::cpu {
namespace {

template <class T>
class BackwardWorker : Worker<T> {
  using Base = Worker<T>;
  using Base::batch_, Base::block_, Base::chunk_rows_, Base::direction_, Base::layer_, Base::mask_,
      Base::outputs_, Base::plan_, Base::context_, Base::shape_, Base::units_, Base::layout_,
      Base::zoneout_;
  using Base::block_if, Base::columns, Base::each_state, Base::feature, Base::field,
      Base::active_size, Base::part, Base::sequence, Base::state, Base::time;

 public:
  BackwardWorker(const Job& job, const BackwardParams& io, WorkerContext& context)
      : Base(job, context),
        io_(io),
        enabled_(io.d_parameters[0]),
        inputs_(io.d_input.data && !shape_.has_precomputed_input ? this->slice(shape_.input)
                                                                 : Span{}),
        input_(job, context.thread_arena, shape_.width(), shape_.input,
               layout_.in_lanes() ? Span{} : inputs_, plan_.input, chunk_rows_),
        recurrent_(job, context.thread_arena, shape_.width(), shape_.weight_hh_columns(),
                   layout_.in_lanes() || !shape_.recurrent ? Span{}
                   : shape_.head_size                      ? Span{0, shape_.head_size}
                                                           : outputs_,
                   plan_.recurrent, plan_.block_rows),
        lane_input_(job, context.thread_arena, inputs_.count ? shape_.width() : 0, shape_.input),
        lane_recurrent_(job, context.thread_arena, shape_.recurrent ? shape_.width() : 0,
                        shape_.output),
        projection_(job, context.thread_arena, shape_.output, shape_.hidden,
                    shape_.projected ? units_ : Span{}, plan_.projection, plan_.block_rows),
        d_weight_ih_(job, context, enabled_.weight_ih ? shape_.width() : 0, shape_.input),
        d_weight_hh_(job, context, enabled_.weight_hh ? shape_.width() : 0,
                     shape_.weight_hh_columns()),
        d_weight_hr_(job, context, enabled_.weight_hr ? shape_.output : 0, shape_.hidden),
        d_bias_ih_(job, context, bool(enabled_.bias_ih), shape_.width()),
        d_bias_hh_(job, context, bool(enabled_.bias_hh), shape_.width()),
        d_gain_ih_(job, context, bool(enabled_.gain_ih), shape_.width()),
        d_gain_hh_(job, context, bool(enabled_.gain_hh), shape_.width()),
        d_gain_c_(job, context, bool(enabled_.gain_c), shape_.hidden),
        d_bias_c_(job, context, bool(enabled_.bias_c), shape_.hidden),
        d_vectors_(job, context, bool(enabled_.vectors), shape_.vectors * shape_.hidden),
        d_(this->states_if(true)),
        zoneout_grads_(this->states_if(zoneout_)),
        d_unprojected_(block_if(shape_.projected, units_.count)),
        normalized_c_(block_if(shape_.projected || this->normalizes_cell_state(), units_.count)),
        normal_(block_if(this->normalizes_cell_state(), shape_.hidden)),
        scale_(block_if(this->normalizes_cell_state(), 1)),
        spare_(
            block_if(mask_ || this->normalizes_cell_state() || layout_.in_lanes(), shape_.hidden)),
        lane_d_x_product_(block_if(layout_.in_lanes(), shape_.width())),
        lane_d_h_product_(separate() ? block_if(layout_.in_lanes(), shape_.width())
                                     : lane_d_x_product_),
        lane_d_x_(block_if(bool(lane_input_), shape_.input)),
        vector_terms_(block_if(enabled_.vectors, shape_.vectors * units_.count)),
        vector_rows_(context.thread_arena.matrix_if<T>(
            vector_terms_ && layout_.in_lanes(), plan_.block_rows, shape_.vectors * shape_.hidden)),
        x_(context.thread_arena.matrix_if<T>(!shape_.has_precomputed_input, chunk_rows_,
                                             shape_.input)),
        operand_(context.thread_arena.matrix<T>(chunk_rows_, shape_.output)),
        d_x_(context.thread_arena.matrix<T>(chunk_rows_, inputs_.count)),
        d_x_product_(context.group_arena.matrix<T>(chunk_rows_, shape_.width())),
        d_h_product_(separate() ? context.group_arena.matrix<T>(chunk_rows_, shape_.width())
                                : d_x_product_),
        d_projected_(
            context.group_arena.matrix_if<T>(shape_.projected, chunk_rows_, shape_.output)),
        unprojected_(
            context.group_arena.matrix_if<T>(shape_.projected, chunk_rows_, shape_.hidden)),
        reverse_d_x_(context.global_arena.matrix_if<T>(
            io.d_input.data && !shape_.has_precomputed_input && plan_.direction_groups == 2,
            batch_.tokens(), shape_.input)) {}

  void run() {
    this->each_direction([&] {
      const Parameters& p = this->parameters();
      input_.prepare(p.weight_ih, p.transposed_ih);
      recurrent_.prepare(p.weight_hh, p.transposed_hh);
      if (lane_input_) lane_input_.prepare(p.weight_ih, nullptr, p.transposed_ih);
      if (lane_recurrent_) lane_recurrent_.prepare(p.weight_hh, nullptr, p.transposed_hh);
      projection_.prepare(p.weight_hr);
      start_gradients();
      this->each_block([&] { run_block(); });
      if (untouched_) add_weight_gradients(0);
      finish_gradients();
    });
    if (reverse_d_x_) add_reverse_input_gradient();
  }

 private:
  bool separate() const { return shape_.recurrent && (!shape_.sums_products || shape_.layer_norm); }
  bool needs_weight_grad() const { return enabled_.weight_ih || enabled_.bias_ih; }

  void run_block() {
    each_state([&](int s) {
      layout_.read(d_[s], state(io_.d_final[s], part(s).first), block_.count, part(s).count);
    });
    for (int64_t end = batch_.seq_len; end > 0; end -= plan_.chunk_steps) {
      const int64_t first = end - min_of(end, plan_.chunk_steps);
      int64_t tokens = 0;
      for (int64_t i = end; i-- > first;) {
        const int64_t t = time(i), rows = active_size(t);
        if (i && this->should_prefetch()) prefetch_step(time(i - 1));
        if (this->should_prefetch())
          this->prefetch_result(io_.d_input, t, inputs_.first, inputs_.count);
        if (rows) layout_.sparing_idle_rows(d_.of, shape_, rows, [&] { step(t, rows, tokens, i); });
        tokens += rows;
      }
      if (!shape_.recurrent) context_.group_barrier.wait();  // otherwise every step has
      if (needs_weight_grad() && tokens) add_weight_gradients(tokens);
      if (shape_.has_precomputed_input) write_product_gradient(first, end);
      if (inputs_.count) write_input_gradient(first, end, tokens);
      // The next chunk overwrites what the other threads may still be reading.
      if (first || block_.end() < batch_.size || shape_.directions > 1)
        context_.group_barrier.wait();
    }
    if (io_.clips_initial) clip(block_.count);
    each_state([&](int s) {
      layout_.write(state(io_.d_initial[s], part(s).first), d_[s], block_.count, part(s).count);
    });
  }

  void prefetch_step(int64_t t) const {
    prefetch(sequence(io_.d_history[0], t, feature(0)), active_size(t), outputs_.count);
    prefetch(this->saved_activations(t, 0), active_size(t), shape_.saved_size());
    prefetch(sequence(layer_.input, t, 0), active_size(t), shape_.input);
  }

  // `token` is where this step's rows start in the chunk, and `left` how many steps come after it.
  void step(int64_t t, int64_t rows, int64_t token, int64_t left) {
    const Matrix<T> saved = this->step_activations(t, rows);
    this->convert_activations(t, rows, false);
    each_state(
        [&](int s) { add_gradient(d_[s], io_.d_history[s], t, feature(s), rows, part(s).count); });
    clip(rows);
    if (zoneout_) each_state([&](int s) { split(s, t, rows); });
    if (shape_.projected) {
      copy_rows(d_projected_.from(token, outputs_.first), d_[0], rows, outputs_.count);
      context_.group_barrier.wait();
      projection_.apply(d_unprojected_, d_projected_.from(token), rows, false);
    }
    apply_gates(layout_.scratch_rows(rows), token, saved);
    if (vector_terms_) add_vector_gradients(rows);
    const Matrix<T> d_product = d_h_product_.from(token);
    if (shape_.layer_norm) {
      this->input_norm_.backward(d_x_product_.from(token), rows, this->saved_normal(t, 0),
                                 this->saved_scale(t, 0), d_gain_ih_.vector(), d_bias_ih_.vector());
      if (shape_.recurrent)
        this->recurrent_norm_.backward(d_product, rows, this->saved_normal(t, 1),
                                       this->saved_scale(t, 1), d_gain_hh_.vector(),
                                       d_bias_hh_.vector());
    }
    add_to_chunk(t, rows, token, field(saved, shape_.saved_state(0)));
    if (shape_.recurrent) context_.group_barrier.wait();
    if (shape_.recurrent && plan_.threads_per_group > 1)  // the other threads' parts, all at once
      for (int64_t r = 0; r < rows; ++r) {
        prefetch(d_product.from(r), 1, shape_.width());
        if (separate()) prefetch(d_x_product_.from(token + r), 1, shape_.width());
      }
    if (!left && !io_.d_initial[0].data) return;
    const Prefetcher ahead = left ? this->make_saved_prefetcher(time(left - 1)) : Prefetcher();
    const bool add = shape_.reads_h;  // the gates have then left the direct part of h's gradient
    if (lane_recurrent_) {
      lane_recurrent_.apply_transposed(d_[0], lane_d_h_product_, layout_.scratch_rows(rows), add);
    } else if (mask_ && shape_.recurrent) {
      multiply_recurrent(spare_, d_product, rows, false, ahead);
      if (!add) zero_rows(d_[0], rows, outputs_.count);
      add_rows(d_[0], spare_, rows, outputs_.count, mask_.from(0, outputs_.first));
    } else {
      multiply_recurrent(d_[0], d_product, rows, add, ahead);
    }
    each_state([&](int s) {
      if (zoneout_) add_rows(d_[s], zoneout_grads_[s], rows, part(s).count);
      this->cut(t, d_[s], part(s).count);
    });
  }

  void multiply_recurrent(Matrix<T> out, Matrix<T> in, int64_t rows, bool add, Prefetcher ahead) {
    if (shape_.head_size)
      return recurrent_.apply_heads(out, in, rows, add, outputs_, shape_.hidden);
    recurrent_.apply(out, in, rows, add, ahead);
  }

  void add_gradient(Matrix<T> to, const View& from, int64_t t, int64_t feature, int64_t rows,
                    int64_t count) {
    if (!from.data) return;
    if (!layout_.in_lanes()) return read_rows<true>(to, sequence(from, t, feature), rows, count);
    layout_.read(spare_, sequence(from, t, feature), rows, count);
    add_rows(to, spare_, layout_.scratch_rows(rows), layout_.scratch_columns(count));
  }

  // The chunk's matrices have a row per token, whatever the layout of a step.
  void add_to_chunk(int64_t t, int64_t rows, int64_t token, Matrix<T> h) {
    if (lane_input_) {
      lane_input_.apply_transposed(lane_d_x_, lane_d_x_product_, layout_.scratch_rows(rows), false);
      lanes_to_rows(d_x_.from(token), lane_d_x_, rows, shape_.input);
    }
    if (!needs_weight_grad() && !shape_.has_precomputed_input) return;
    if (x_) read_rows(x_.from(token), sequence(layer_.input, t, 0), rows, shape_.input);
    if (layout_.in_lanes()) {
      lanes_to_rows(d_x_product_.from(token), lane_d_x_product_, rows, shape_.width());
      if (separate())
        lanes_to_rows(d_h_product_.from(token), lane_d_h_product_, rows, shape_.width());
    }
    if (!enabled_.weight_hh) return;
    if (layout_.in_lanes()) return lanes_to_rows(operand_.from(token), h, rows, shape_.output);
    copy_rows(operand_.from(token), h, rows, shape_.output, mask_);
  }

  void add_vector_gradients(int64_t rows) {
    if (vector_rows_)
      lanes_to_rows(vector_rows_, vector_terms_, rows, shape_.vectors * shape_.hidden);
    const Matrix<T> terms = vector_rows_ ? vector_rows_ : vector_terms_;
    for (int v = 0; v < shape_.vectors; ++v)
      add_column_sums(d_vectors_.vector() + v * shape_.hidden + units_.first,
                      terms.from(0, v * units_.count), rows, units_.count);
  }

  void apply_gates(int64_t rows, int64_t token, Matrix<T> activations) {
    const int64_t hidden = layout_.scratch_columns(shape_.hidden);
    const GateRows<T> saved{field(activations, units_.first), hidden};
    States<T> prev_state, d = d_;
    for (int s = 0; s < shape_.states; ++s)
      prev_state.of[s] = field(saved.rows, shape_.saved_state(s));
    if (shape_.projected) d.of[0] = d_unprojected_;
    if (normalized_c_)
      Cells::visit(shape_.cell, [&](auto cell) {
        const CellStateGates<T> memory{rows, units_.count, saved};
        memory.cell_state(cell, normalized_c_, prev_state);
        if (normal_) {
          this->cell_state_norm_.forward(normalized_c_, normalized_c_, rows, normal_, scale_);
          memory.output_grad(cell, spare_, normalized_c_, d[0]);
          this->cell_state_norm_.backward(spare_, rows, normal_, scale_, d_gain_c_.vector(),
                                          d_bias_c_.vector());
          add_rows(d_[1], spare_, rows, units_.count);
        }
        if (enabled_.weight_hr)
          memory.output(cell, unprojected_.from(token, units_.first), normalized_c_);
      });
    const Matrix<T> dx =
        layout_.in_lanes() ? lane_d_x_product_ : d_x_product_.from(token, units_.first);
    const Matrix<T> dh =
        layout_.in_lanes() ? lane_d_h_product_ : d_h_product_.from(token, units_.first);
    const int64_t units = layout_.scratch_columns(units_.count);
    run_gates(shape_, GateBackward<T>{rows,
                                      units,
                                      saved,
                                      prev_state,
                                      d,
                                      normal_ ? normalized_c_ : Matrix<T>{},
                                      {dx, hidden},
                                      {separate() ? dh : Matrix<T>{}, hidden},
                                      this->vectors(),
                                      {vector_terms_, units}});
  }

  void clip(int64_t rows) {
    const Vec<T> bound = splat(T(io_.clip));
    if (bound[0] == T(__builtin_inf())) return;
    const auto clamp = [&](Matrix<T> grad, int64_t count) {
      each_in_block<T>(layout_.scratch_rows(rows), count,
                       [&](int64_t r, int64_t j, auto) SEQEXT_LAMBDA {
                         store(grad[r] + j, at_most(at_least(load(grad[r] + j), -bound), bound));
                       });
    };
    each_state([&](int s) { clamp(d_[s], columns(s)); });
  }

  // Moves the part of a state's gradient that zoneout sends straight to the previous state into
  // `kept`.
  void split(int s, int64_t t, int64_t rows) {
    const Matrix<T> grad = d_[s], kept = zoneout_grads_[s];
    this->each_zoneout(s, t, rows, [=](int64_t r, int64_t j, auto mix) {
      const Vec<T> whole = load(grad[r] + j);
      store(kept[r] + j, mix(whole, Vec<T>{}));
      store(grad[r] + j, mix(Vec<T>{}, whole));
    });
  }

  // Calls body(span) for this thread's rows of the gate weights.
  template <class Body>
  void each_gate_span(Body body) const {
    if (plan_.threads_per_group == 1) return body(Span{0, shape_.width()});
    for (int g = 0; g < shape_.gates; ++g)
      body(Span{g * shape_.hidden + units_.first, units_.count});
  }

  template <class Body>
  void each_gradient(Body body) {
    const Parameters& d = io_.d_parameters[direction_];
    body(d_weight_ih_, d.weight_ih), body(d_weight_hh_, d.weight_hh);
    body(d_weight_hr_, d.weight_hr), body(d_bias_ih_, d.bias_ih), body(d_bias_hh_, d.bias_hh);
    body(d_gain_ih_, d.gain_ih), body(d_gain_hh_, d.gain_hh);
    body(d_gain_c_, d.gain_c), body(d_bias_c_, d.bias_c), body(d_vectors_, d.vectors);
  }

  void start_gradients() {
    each_gradient([](Gradient<T>& gradient, void* result) { gradient.start(result); });
    untouched_ = needs_weight_grad();
    const auto clear = [](const Gradient<T>& gradient, Span span) {
      if (T* sums = gradient.vector()) std::memset(sums + span.first, 0, span.count * sizeof(T));
    };
    for (const Gradient<T>* gradient : {&d_bias_ih_, &d_bias_hh_, &d_gain_ih_, &d_gain_hh_})
      each_gate_span([&](Span span) { clear(*gradient, span); });
    clear(d_gain_c_, units_);
    clear(d_bias_c_, units_);
    for (int v = 0; v < shape_.vectors; ++v)
      clear(d_vectors_, {v * shape_.hidden + units_.first, units_.count});
  }

  void add_weight_gradients(int64_t tokens) {
    each_gate_span([&](Span span) {
      if (enabled_.weight_ih) d_weight_ih_.add_products(span, d_x_product_, x_, tokens, untouched_);
      if (enabled_.weight_hh)
        split_span(span, shape_.head_size, [&](Span head) {
          const int64_t size = shape_.head_size,
                        unit = size ? head.first % shape_.hidden / size * size : 0;
          d_weight_hh_.add_products(head, d_h_product_, operand_.from(0, unit), tokens, untouched_);
        });
      if (!enabled_.bias_ih || shape_.layer_norm) return;
      const Matrix<T> ih{d_bias_ih_.vector() + span.first};
      add_column_sums(ih.data, d_x_product_.from(0, span.first), tokens, span.count);
      if (!enabled_.bias_hh) return;
      const Matrix<T> hh{d_bias_hh_.vector() + span.first};
      if (!separate()) return copy_rows(hh, ih, 1, span.count);
      add_column_sums(hh.data, d_h_product_.from(0, span.first), tokens, span.count);
    });
    if (shape_.projected)
      d_weight_hr_.add_products(outputs_, d_projected_, unprojected_, tokens, untouched_);
    untouched_ = false;
  }

  void finish_gradients() {
    bool needed = false;
    each_gradient([&](const Gradient<T>& gradient, void*) { needed |= gradient.needs_finish(); });
    if (!needed) return;
    context_.global_barrier.wait();
    each_gradient([](const Gradient<T>& gradient, void*) { gradient.finish(); });
    if (direction_ + plan_.direction_groups < shape_.directions) context_.global_barrier.wait();
  }

  // The second direction adds to the first's, or leaves its part aside if they run side by side.
  void write_input_gradient(int64_t first, int64_t end, int64_t tokens) {
    input_.apply(d_x_, d_x_product_, tokens, false);
    tokens = 0;
    for (int64_t i = end; i-- > first;) {
      const int64_t t = time(i), rows = active_size(t);
      const Matrix<T> part = d_x_.from(tokens);
      const Rows result = sequence(io_.d_input, t, inputs_.first);
      tokens += rows;
      if (direction_ && reverse_d_x_) {
        const int64_t token = batch_.tokens_before(t) + block_.first;
        if (rows) copy_rows(reverse_d_x_.from(token, inputs_.first), part, rows, inputs_.count);
        continue;
      }
      if (direction_) read_rows<true>(part, result, rows, inputs_.count);
      write_rows(result, part, rows, inputs_.count);
      if (!direction_) this->zero_padding(io_.d_input, t, inputs_.first, inputs_.count);
    }
  }

  // Of a ready-made input product, in which each direction has its own features.
  void write_product_gradient(int64_t first, int64_t end) {
    each_gate_span([&](Span span) {
      const int64_t feature = direction_ * shape_.width() + span.first;
      for (int64_t i = end, token = 0; i-- > first;) {
        const int64_t t = time(i), rows = active_size(t);
        write_rows(sequence(io_.d_input, t, feature), d_x_product_.from(token, span.first), rows,
                   span.count);
        this->zero_padding(io_.d_input, t, feature, span.count);
        token += rows;
      }
    });
  }

  void add_reverse_input_gradient() {
    context_.global_barrier.wait();
    block_ = {0, batch_.size};
    const Span steps = partition_range(batch_.seq_len, plan_.threads(), context_.thread, 1);
    for (int64_t t = steps.first; t < steps.end(); ++t) {
      const Matrix<T> part = reverse_d_x_.from(batch_.tokens_before(t));
      read_rows<true>(part, sequence(io_.d_input, t, 0), active_size(t), shape_.input);
      write_rows(sequence(io_.d_input, t, 0), part, active_size(t), shape_.input);
    }
  }

  const BackwardParams& io_;
  const Parameters& enabled_;  // null where no gradient is asked for
  const Span inputs_;          // this thread's slice of the input's gradient
  BackProduct<T> input_, recurrent_;
  LaneProduct<T> lane_input_, lane_recurrent_;
  BackProduct<T> projection_;
  Gradient<T> d_weight_ih_, d_weight_hh_, d_weight_hr_, d_bias_ih_, d_bias_hh_;
  Gradient<T> d_gain_ih_, d_gain_hh_, d_gain_c_, d_bias_c_, d_vectors_;
  bool untouched_ = false;  // the matrices' sums hold nothing yet
  // For one step, and this thread's slices:
  const States<T> d_, zoneout_grads_;
  const Matrix<T> d_unprojected_;
  const Matrix<T> normalized_c_, normal_,
      scale_;  // c as the output gate saw it, and its norm's values
  const Matrix<T> spare_, lane_d_x_product_, lane_d_h_product_, lane_d_x_;
  const Matrix<T> vector_terms_, vector_rows_;  // of the vectors' gradients; the same, out of lanes
  // For a chunk. The last four are the group's.
  const Matrix<T> x_, operand_, d_x_, d_x_product_, d_h_product_, d_projected_, unprojected_;
  const Matrix<T> reverse_d_x_;  // for all tokens, and everyone's
};

}  // namespace
}  // namespace seqext::cpu

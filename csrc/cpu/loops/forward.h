// The forward time loop, for every cell, option and kind of weights.
#pragma once

#include "cpu/loops/gates.h"
#include "cpu/loops/single_row.h"
#include "cpu/loops/worker.h"
#include "cpu/matmul/forward.h"

namespace seqext::cpu {
namespace {

template <class T>
class ForwardWorker : Worker<T> {
  using Base = Worker<T>;
  using Base::batch_, Base::block_, Base::chunk_rows_, Base::layer_, Base::mask_, Base::outputs_,
      Base::plan_, Base::context_, Base::shape_, Base::units_, Base::layout_, Base::zoneout_;
  using Base::block_if, Base::columns, Base::each_state, Base::feature, Base::field,
      Base::active_size, Base::part, Base::sequence, Base::state, Base::time;

 public:
  ForwardWorker(const Job& job, const ForwardParams& io, WorkerContext& context)
      : Base(job, context),
        io_(io),
        gates_(shape_.gates, layout_.scratch_columns(shape_.hidden),
               {units_.first, layout_.scratch_columns(units_.count)}),
        projected_(1, shape_.output, shape_.projected ? outputs_ : Span{}),
        input_(job, context.thread_arena, shape_.has_precomputed_input ? none() : gates_,
               shape_.input, plan_.input, chunk_rows_),
        recurrent_(job, context.thread_arena, shape_.recurrent ? gates_ : none(),
                   shape_.weight_hh_columns(), plan_.recurrent, plan_.block_rows, shape_.head_size),
        projection_(job, context.thread_arena, projected_, shape_.hidden, plan_.projection,
                    plan_.block_rows),
        x_pairs_(layer_.input.column == 1 ? input_.pairs() : Matrix<T>{}),
        x_(context.thread_arena.matrix_if<T>(!shape_.has_precomputed_input && !x_pairs_,
                                             layout_.scratch_rows(chunk_rows_),
                                             layout_.scratch_columns(shape_.input))),
        x_product_(context.thread_arena.matrix<T>(layout_.scratch_rows(chunk_rows_), gates_.width)),
        precomputed_bias_(context.thread_arena.matrix_if<T>(
            shape_.has_precomputed_input && !shape_.layer_norm, 1, gates_.width)),
        h_product_(
            context.thread_arena.matrix<T>(layout_.scratch_rows(plan_.block_rows), gates_.width)),
        states_(this->states_if(true)),
        next_state_(zoneout_ ? this->states_if(true) : states_),
        normalized_c_(block_if(this->normalizes_cell_state(), shape_.hidden)),
        first_operand_(block_if(plan_.threads_per_group > 1, shape_.output)),
        unprojected_(
            context.group_arena.matrix_if<T>(shape_.projected, plan_.block_rows, shape_.hidden)) {
    for (Matrix<T>& operand : operands_)
      operand = context.group_arena.matrix<T>(plan_.block_rows, shape_.output);
  }

  void run() {
    this->each_direction([&] {
      const Parameters& p = this->parameters();
      input_.prepare(p.weight_ih, shape_.layer_norm ? nullptr : p.bias_ih, p.quantized_ih,
                     p.transposed_ih);
      recurrent_.prepare(p.weight_hh, shape_.layer_norm ? nullptr : p.bias_hh, p.quantized_hh,
                         p.transposed_hh);
      projection_.prepare(p.weight_hr, nullptr, p.quantized_hr);
      if (precomputed_bias_)
        each_run([&](Span run, int64_t column) {
          layout_.read_line(precomputed_bias_.data + column, p.bias_ih, shape_.dtype, run.first,
                            run.count);
        });
      this->each_block([&] { run_block(); });
    });
  }

 private:
  static constexpr int64_t kMaxPlainRows = 8, kMaxFusedInputs = 8;

  // Empty columns, for a product that the layer lacks. Such a layer has no projection.
  const Columns<T>& none() const { return projected_; }

  // Calls body(features, their first column) for this thread's part of a product.
  template <class Body>
  void each_run(Body body) const {
    if (plan_.threads_per_group == 1) return body(Span{0, shape_.width()}, 0);
    for (int r = 0; r < gates_.runs; ++r) body(gates_.run[r], gates_.gate[r] / kLine<T> * kLine<T>);
  }

  void run_block() {
    if (plan_.threads() > 1) {  // these were last touched by another core
      prefetch(initial(0, 0), block_.count, shape_.output);
      for (int s = 1; s < shape_.states; ++s)
        prefetch(initial(s, units_.first), block_.count, units_.count);
      prefetch(sequence(layer_.input, time(0), 0), active_size(time(0)), shape_.input);
    }
    each_state([&](int s) {
      layout_.read(states_[s], initial(s, part(s).first), block_.count, part(s).count);
    });
    const bool has_plain_steps = are_steps_plain();
    for (int64_t first = 0; first < batch_.seq_len; first += plan_.chunk_steps) {
      const int64_t end = min_of(first + plan_.chunk_steps, batch_.seq_len);
      if (has_plain_steps) {
        if (!try_single_row(first, end)) run_plain_steps(first, end);
        continue;
      }
      multiply_input(first, end);
      int64_t scratch_rows = 0;
      for (int64_t i = first; i < end; ++i) {
        const int64_t t = time(i), rows = active_size(t);
        if (this->should_prefetch()) prefetch_ahead(i);
        if (rows)
          layout_.sparing_idle_rows(states_.of, shape_, rows,
                                    [&] { step(t, rows, x_product_.from(scratch_rows)); });
        if (batch_.offsets)
          each_state(
              [&](int s) { this->zero_padding(io_.history[s], t, feature(s), part(s).count); });
        scratch_rows += layout_.scratch_rows(rows);
      }
    }
    each_state([&](int s) {
      const Rows final = state(io_.final[s], part(s).first, io_.final_has_acc_dtype);
      layout_.write(final, states_[s], block_.count, part(s).count);
    });
  }

  // Whether a step is only one product, the gates, and a copy of h to the output.
  bool are_steps_plain() const {
    return shape_.recurrent && recurrent_.is_one_gemm() && plan_.threads_per_group == 1 &&
           block_.count <= kMaxPlainRows &&
           !(shape_.layer_norm || shape_.projected || zoneout_ || mask_ || layer_.reset.data ||
             layer_.saved || batch_.offsets || io_.history[1].data) &&
           io_.history[0].data && shape_.dtype == kDtypeOf<T>;
  }

  // A sequence tensor's block at the i-th step, and the distance to the next step's. It is absent
  // if it needs converting.
  std::pair<Matrix<T>, int64_t> get_steps(const View& view, int64_t i, int64_t feature) const {
    return {sequence(view, time(i), feature).template in_place<T>(),
            (time(1) - time(0)) * view.outer};
  }

  // With few rows a step is one chain of dependent instructions, and `step` takes as many again to
  // find what there is to do. This finds that once for a chunk.
  void run_plain_steps(int64_t first, int64_t end) {
    multiply_input(first, end);
    const int64_t rows = block_.count, hidden = shape_.hidden;
    Gemm<T> product = recurrent_.get_gemm(h_product_, states_[0], rows);
    GateForward<T> gates{rows,    hidden,  x_product_, h_product_,     gates_.gate,
                         states_, states_, {},         this->vectors()};
    const auto [output, output_step] = get_steps(io_.history[0], first, feature(0));
    for (int64_t i = first; i < end; ++i, gates.x = gates.x.from(rows)) {
      product.backwards = i & 1;
      multiply(product);
      run_gates(shape_, gates);
      copy_rows(output.from(0, (i - first) * output_step), states_[0], rows, hidden);
    }
  }

  bool try_single_row(int64_t first, int64_t end) {
    bool has_run = false;
    if (block_.count == 1)
      SingleRowSteps<T>::visit(shape_, [&](auto cell, auto unit_count) {
        const auto [x, x_step] = get_steps(layer_.input, first, 0);
        const auto [output, output_step] = get_steps(io_.history[0], first, feature(0));
        Gemm<T> input = input_.get_gemm({}, {x.data, x_step}, end - first);
        if (!x || !input_.is_one_gemm() || shape_.input > kMaxFusedInputs) {
          multiply_input(first, end);
          input.start = x_product_, input.depth = input.a_row = 0;
        }
        SingleRowSteps<T>{
            input, recurrent_.get_gemm({}, {}, 1), {output.data, output_step}, states_}
            .run(cell, unit_count);
        has_run = true;
      });
    return has_run;
  }

  Rows initial(int s, int64_t unit) const {
    return state(io_.initial[s], unit, io_.initial_has_acc_dtype);
  }

  void multiply_input(int64_t first, int64_t end) {
    if (shape_.has_precomputed_input) return read_product(first, end);
    // The chunk is a matrix already if it has one step or one row.
    const bool is_one_row = block_.count == 1 && !batch_.offsets;
    if ((end - first == 1 || is_one_row) && !layout_.in_lanes())
      if (const auto [x, step] = get_steps(layer_.input, first, 0); x)
        return input_.apply(x_product_, {x.data, is_one_row ? step : x.stride},
                            (end - first) * active_size(time(first)));
    int64_t scratch_rows = 0;
    for (int64_t i = first; i < end; ++i) {
      const int64_t t = time(i), rows = active_size(t);
      const Rows x = sequence(layer_.input, t, 0);
      if (x_pairs_) {
        copy_pairs(x_pairs_.from(scratch_rows), x, rows, shape_.input);
      } else {
        layout_.read(x_.from(scratch_rows), x, rows, shape_.input);
      }
      scratch_rows += layout_.scratch_rows(rows);
    }
    input_.apply(x_product_, x_, scratch_rows);
  }

  void read_product(int64_t first, int64_t end) {
    each_run([&](Span run, int64_t column) {
      const int64_t feature = this->direction_ * shape_.width() + run.first;
      Matrix<T> to = x_product_.from(0, column);
      for (int64_t i = first; i < end; ++i) {
        const int64_t t = time(i), rows = active_size(t), scratch_rows = layout_.scratch_rows(rows);
        layout_.read(to, sequence(layer_.input, t, feature), rows, run.count);
        if (precomputed_bias_)
          add_rows(to, {precomputed_bias_.data + column, 0}, scratch_rows,
                   layout_.scratch_columns(run.count));
        to = to.from(scratch_rows);
      }
    });
  }

  void prefetch_ahead(int64_t i) const {
    if (const int64_t next = i + plan_.chunk_steps; next < batch_.seq_len)
      prefetch(sequence(layer_.input, time(next), 0), active_size(time(next)), shape_.input);
    if (i + 1 == batch_.seq_len) return;
    const int64_t t = time(i + 1);
    this->prefetch_result(io_.history[0], t, feature(0), outputs_.count);
    prefetch<true>(this->saved_activations(t, 0), active_size(t), shape_.saved_size());
  }

  void step(int64_t t, int64_t rows, Matrix<T> x_product) {
    const int64_t scratch_rows = layout_.scratch_rows(rows);
    const Matrix<T> saved = this->step_activations(t, rows);
    if (layer_.reset.data) each_state([&](int s) { this->cut(t, states_[s], part(s).count); });
    if (shape_.recurrent)
      recurrent_.apply(h_product_, operand(rows), scratch_rows, this->make_saved_prefetcher(t));
    if (layer_.saved)
      each_state([&](int s) {
        copy_rows(field(saved, shape_.saved_state(s) + part(s).first), states_[s], scratch_rows,
                  columns(s));
      });

    if (shape_.layer_norm) {
      this->input_norm_.forward(x_product, x_product, rows, this->saved_normal(t, 0),
                                this->saved_scale(t, 0));
      if (shape_.recurrent)
        this->recurrent_norm_.forward(h_product_, h_product_, rows, this->saved_normal(t, 1),
                                      this->saved_scale(t, 1));
    }
    apply_gates(scratch_rows, x_product, saved);
    this->convert_activations(t, rows, true);
    if (shape_.projected) {
      context_.group_barrier.wait();
      projection_.apply(next_state_[0], unprojected_, rows);
      if (batch_.seq_len == 1)
        context_.group_barrier.wait();  // otherwise the next operand's barrier serves
    }
    if (zoneout_) each_state([&](int s) { zone_out(s, t, rows); });
    each_state([&](int s) {
      if (io_.history[s].data)
        layout_.write(sequence(io_.history[s], t, feature(s)), states_[s], rows, part(s).count);
    });
  }

  // All of h, as the recurrent product takes it. Two buffers take turns, so that a thread may write
  // the next while another still reads this one, and one barrier a step is enough.
  Matrix<T> operand(int64_t rows) {
    if (plan_.threads_per_group == 1 && !mask_) return states_[0];
    if (plan_.threads_per_group > 1 &&
        batch_.seq_len == 1) {  // every thread can read h0 for itself
      read_rows(first_operand_, initial(0, 0), rows, shape_.output);
      this->cut(0, first_operand_, shape_.output);
      if (mask_) copy_rows(first_operand_, first_operand_, rows, shape_.output, mask_);
      return first_operand_;
    }
    const Matrix<T> whole = operands_[turn_ ^= 1];
    copy_rows(whole.from(0, outputs_.first), states_[0], rows, outputs_.count,
              mask_ ? mask_.from(0, outputs_.first) : mask_);
    context_.group_barrier.wait();
    if (plan_.threads_per_group > 1) prefetch(whole, rows, shape_.output);
    return whole;
  }

  void apply_gates(int64_t rows, Matrix<T> x_product, Matrix<T> activations) {
    const GateRows<T> saved{field(activations, units_.first),
                            layout_.scratch_columns(shape_.hidden)};
    const Matrix<T> output = shape_.projected ? unprojected_.from(0, units_.first) : next_state_[0];
    GateForward<T> gates{rows,           layout_.scratch_columns(units_.count),
                         x_product,      h_product_,
                         gates_.gate,    states_,
                         next_state_,    saved,
                         this->vectors()};
    gates.next_state.of[0] = normalized_c_ ? Matrix<T>{} : output;
    run_gates(shape_, gates);
    if (!normalized_c_) return;
    this->cell_state_norm_.forward(normalized_c_, next_state_[1], rows, {}, {});
    Cells::visit(shape_.cell, [&](auto cell) {
      CellStateGates<T>{rows, units_.count, saved}.output(cell, output, normalized_c_);
    });
  }

  void zone_out(int s, int64_t t, int64_t rows) {
    const Matrix<T> prev_state = states_[s], next_state = next_state_[s];
    this->each_zoneout(s, t, rows, [=](int64_t r, int64_t j, auto mix) {
      store(prev_state[r] + j, mix(load(prev_state[r] + j), load(next_state[r] + j)));
    });
  }

  const ForwardParams& io_;
  const Columns<T> gates_, projected_;
  Product<T> input_, recurrent_, projection_;
  const Matrix<T> x_pairs_;  // in place of x_, where bfloat16 needs no widening
  const Matrix<T> x_, x_product_, precomputed_bias_, h_product_;
  const States<T> states_;        // this thread's slices
  const States<T> next_state_;    // before zoneout; without it, the states themselves
  const Matrix<T> normalized_c_;  // the memory after layer norm
  const Matrix<T> first_operand_;
  const Matrix<T> unprojected_;  // the group's
  Matrix<T> operands_[2];        // the group's
  int turn_ = 0;
};

}  // namespace
}  // namespace seqext::cpu

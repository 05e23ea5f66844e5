// What every kernel shares: number types, activations, and where a batch row's values lie.
#pragma once

#include "cuda/device.h"
#include "cuda/kernels.h"
#include "cuda/launch.h"

#define SEQEXT_DEVICE __device__ __forceinline__
// A loop that is unrolled, so that arrays which it indexes stay in registers.
#define SEQEXT_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace seqext::cuda {

template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The one switch from a storage type to T: calls visitor(T{}).
template <class Visitor>
void visit_type(Dtype dtype, Visitor&& visitor) {
  if (dtype == Dtype::kFloat32) visitor(float{});
  if (dtype == Dtype::kFloat64) visitor(double{});
  if (dtype == Dtype::kFloat16) visitor(__half{});
  if (dtype == Dtype::kBFloat16) visitor(__nv_bfloat16{});
}

// Calls visitor(Cell{}, T{}).
template <class Visitor>
void visit_cell_and_type(const LayerConfig& shape, Visitor&& visitor) {
  Cells::visit(shape.cell, [&](auto cell) {
    visit_type(shape.dtype, [&](auto type) { visitor(cell, type); });
  });
}

// Good to a few units in the last place at every precision; tanh.approx has only 11 bits.
struct Math {
  static SEQEXT_INLINE float sigmoid(float v) {
#ifdef __CUDA_ARCH__
    // A full division has a branch, which would keep a unit's gates from overlapping.
    return __fdividef(1, 1 + expf(-v));
#else
    return 1 / (1 + expf(-v));
#endif
  }
  static SEQEXT_INLINE double sigmoid(double v) { return 1 / (1 + exp(-v)); }
  static SEQEXT_INLINE float tanh(float v) { return tanhf(v); }
  static SEQEXT_INLINE double tanh(double v) { return ::tanh(v); }
  template <class V>
  static SEQEXT_INLINE V zero_unless_positive(V test, V v) {
    return test <= 0 ? 0 : v;
  }

  template <class V>
  static SEQEXT_INLINE V constant(double value) {
    return V(value);
  }
#define SEQEXT_FUNCTION(name, plain)                                 \
  static SEQEXT_INLINE float name(float v) { return ::plain##f(v); } \
  static SEQEXT_INLINE double name(double v) { return ::plain(v); }
  SEQEXT_FUNCTION(abs, fabs)
  SEQEXT_FUNCTION(sqrt, sqrt)
  SEQEXT_FUNCTION(exp, exp)
  SEQEXT_FUNCTION(expm1, expm1)
  SEQEXT_FUNCTION(log, log)
  SEQEXT_FUNCTION(log1p, log1p)
  SEQEXT_FUNCTION(erf, erf)
  SEQEXT_FUNCTION(exp2, exp2)
  SEQEXT_FUNCTION(sin, sin)
  SEQEXT_FUNCTION(cos, cos)
  SEQEXT_FUNCTION(atan, atan)
  SEQEXT_FUNCTION(round, rint)
  SEQEXT_FUNCTION(floor, floor)
#undef SEQEXT_FUNCTION
  static SEQEXT_INLINE double round_to_float32(double v) { return float(v); }
  static SEQEXT_INLINE float pow(float a, float b) { return powf(a, b); }
  static SEQEXT_INLINE double pow(double a, double b) { return ::pow(a, b); }
};

constexpr uint32_t kAllLanes = 0xffffffff;

// The sum over each aligned group of kLanes lanes, with the same bits in all of them.
template <int kLanes = kWarp, class V>
SEQEXT_DEVICE V warp_sum(V value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Passes NaN on, as fmin and fmax would not.
template <class V>
SEQEXT_DEVICE V clamp(V value, V bound) {
  return value > bound ? bound : value < -bound ? -bound : value;
}

// Zoneout, by mask or by expectation: `keep` is false without masks, and `rate` is 0 with them.
template <class V>
SEQEXT_DEVICE V zone(bool keep, V rate, V prev_state, V next_state) {
  return keep ? prev_state : rate > 0 ? rate * prev_state + (1 - rate) * next_state : next_state;
}

template <class V>
struct ZoneGradient {
  V prev_state, next_state;
  SEQEXT_DEVICE ZoneGradient(bool keep, V rate, V d)
      : prev_state(zone<V>(keep, rate, d, 0)), next_state(zone<V>(keep, rate, 0, d)) {}
};

template <class T>
SEQEXT_DEVICE Real<T> parameter(const void* data, int64_t index) {
  return data ? Real<T>(static_cast<const T*>(data)[index]) : 0;
}

// A place in time. Ints will do, since a call has fewer than 2^31 tokens.
struct Token {
  int before;    // the tokens at earlier times: the line of rank 0 in a buffer
  int position;  // what a sequence's outer stride multiplies: the time, or if packed `before`
};

// One batch row in one direction. Its steps count from its own start, which in reverse is its last
// token, so in both directions the rows active at step s are the ranks below active_size(s).
template <class T>
struct Row {
  using V = Real<T>;
  const Problem& problem;
  int direction, length;
  int64_t rank, row;

  SEQEXT_DEVICE Row(const Problem& problem, int direction, int64_t rank)
      : problem(problem),
        direction(direction),
        length(int(problem.lengths ? problem.lengths[rank] : problem.batch.seq_len)),
        rank(rank),
        row(problem.batch.row(rank)) {}

  // Of a call with one direction and one step, at which all rows are active.
  SEQEXT_DEVICE Row(const Problem& problem, int64_t row)
      : problem(problem), direction(0), length(1), rank(row), row(row) {}

  SEQEXT_DEVICE const Parameters& parameters() const { return problem.parameters[direction]; }
  SEQEXT_DEVICE bool is_active(int step) const { return unsigned(step) < unsigned(length); }
  SEQEXT_DEVICE int time(int step) const { return direction ? length - 1 - step : step; }
  SEQEXT_DEVICE int tokens_before(int step) const {
    return int(problem.batch.tokens_before(time(step)));
  }
  SEQEXT_DEVICE Token token(int step, int before) const {
    return {before, problem.batch.packed ? before : time(step)};
  }
  SEQEXT_DEVICE Token token(int step) const { return token(step, tokens_before(step)); }

  // Whether a reset clears the state that enters this active step. A reset at time t cuts between
  // t - 1 and t, which in reverse is after its own step.
  SEQEXT_DEVICE bool is_reset(int step) const {
    return problem.reset.data && step >= direction &&
           in_sequence<uint8_t>(problem.reset, token(step - direction), 0);
  }

  template <class E = T>
  SEQEXT_DEVICE E& in_sequence(const View& view, Token token, int64_t column) const {
    return static_cast<E*>(
        view.data)[token.position * view.outer + row * view.row + column * view.column];
  }
  template <class E = T>
  SEQEXT_DEVICE E& in_state(const View& view, int64_t unit) const {
    return static_cast<E*>(view.data)[direction * view.outer + row * view.row + unit * view.column];
  }
  template <class E = V>
  SEQEXT_DEVICE E* line(const View& buffer, Token token) const {
    return static_cast<E*>(buffer.data) + direction * buffer.outer +
           (token.before + rank) * buffer.row;
  }
  // In a buffer that has a line for each rank.
  template <class E = V>
  SEQEXT_DEVICE E* line(const View& buffer) const {
    return line<E>(buffer, Token{0, 0});
  }

  // A value of a buffer of saved_type(), for kernels that don't know which that is.
  SEQEXT_DEVICE V recall(const View& buffer, Token token, int64_t column) const {
    if (sizeof(T) == 2 && problem.shape.saves_acc_dtype()) return line(buffer, token)[column];
    return V(line<T>(buffer, token)[column]);
  }
  SEQEXT_DEVICE void save(const View& buffer, Token token, int64_t column, V value) const {
    if (sizeof(T) == 2 && problem.shape.saves_acc_dtype())
      return void(line(buffer, token)[column] = value);
    line<T>(buffer, token)[column] = T(value);
  }

  // These treat an absent view as zeros, or as a result that nobody wants. Sequences have `size`
  // units for each direction.
  template <class E = T>
  SEQEXT_DEVICE E read(const View& view, Token token, int64_t size, int64_t unit) const {
    return view.data ? in_sequence<E>(view, token, direction * size + unit) : E{};
  }
  SEQEXT_DEVICE void write(const View& view, Token token, int64_t size, int64_t unit, V v) const {
    if (view.data) in_sequence(view, token, direction * size + unit) = T(v);
  }
  SEQEXT_DEVICE V read(const View& state, int64_t unit) const {
    return state.data ? V(in_state(state, unit)) : 0;
  }
  SEQEXT_DEVICE void write(const View& state, int64_t unit, V value) const {
    if (state.data) in_state(state, unit) = T(value);
  }

  SEQEXT_DEVICE V initial(const ForwardParams& io, int state, int64_t unit) const {
    return io.initial_has_acc_dtype ? in_state<V>(io.initial[state], unit)
                                    : read(io.initial[state], unit);
  }
  SEQEXT_DEVICE void write_final(const ForwardParams& io, int state, int64_t unit, V value) const {
    if (!io.final_has_acc_dtype) return write(io.final[state], unit, value);
    in_state<V>(io.final[state], unit) = value;
  }

  SEQEXT_DEVICE V mask(int64_t unit) const {
    return problem.recurrent_mask.data ? V(in_state(problem.recurrent_mask, unit)) : 1;
  }
};

}  // namespace seqext::cuda

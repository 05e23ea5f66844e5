// What run.cpp asks of the kernels' files.
//
// A buffer is a View of (direction, line, column) with unit column stride. A token's line is
// tokens_before(t) + rank, so buffers hold no padding. "Real" is acc_dtype_of() of the storage
// type.
#pragma once

#include <cmath>
#include <vector>

#include "cuda/blas.h"
#include "cuda/run.h"

namespace seqext::cuda {

// The two products of a step, as an index.
enum Side { kInput, kRecurrent };

// Converted on the host: ptxas would convert again at every step, slowly where doubles are slow.
struct Scalar {
  double wide;
  float narrow;
  Scalar(double value = 0) : wide(value), narrow(float(value)) {}

  template <class V>
  SEQEXT_INLINE V as() const {
    return sizeof(V) == sizeof wide ? V(wide) : V(narrow);
  }
};

// A layer as the device sees it: the batch's arrays are in device memory.
struct Problem : Layer {
  const int64_t* lengths = nullptr;  // of each rank; null if all are batch.seq_len
  Scalar rate = zoneout;
  // Layer::saved as buffers of saved_type(), which cuBLAS can address. All are absent if it is.
  View gates, prev_state[kMaxStates], normalized[2], inverse_deviations;
};

struct ForwardProblem : Problem, ForwardParams {
  // The input product, of saved_type(). It may be the saved buffer that replaces it value by value.
  View input_product;
};

struct BackwardProblem : Problem, BackwardParams {
  Scalar bound = clip;
  Scalar initial_bound = clips_initial ? clip : double(INFINITY);
  // Planes that the time loop fills for the products and sums that follow it. Where the two sides'
  // are equal they are one buffer.
  View d_products[2];
  View d_gates[2];                // layer norm: Real, the gradient after the gain and bias
  View d_normalized_c, d_gain_c;  // layer norm: Real, the terms of bias_c's and gain_c's gradients
  View d_vectors;                 // Real, the terms of the vectors' gradients
  View unprojected, d_projected;  // projection: its input, and its result's gradient
};

inline Matrix matrix(const View& buffer, int direction, Dtype dtype) {
  return {static_cast<char*>(buffer.data) + direction * buffer.outer * size_of(dtype), buffer.row};
}

// single_step.cu. These do the whole call.
void run_single_step(const Context& context, const ForwardProblem& problem);
void run_single_step(const Context& context, const BackwardProblem& problem);

// per_step.cu. `batch` has its arrays in host memory.
void run_per_step(const Context& context, const Blas& blas, const Batch& batch,
                  const ForwardProblem& problem);
void run_per_step(const Context& context, const Blas& blas, const Batch& batch,
                  const BackwardProblem& problem);

// persistent.cu. False, with nothing done, if the device rejects the launch.
bool run_persistent(const Context& context, const Plan& plan, const ForwardProblem& problem);
bool run_persistent(const Context& context, const Plan& plan, const BackwardProblem& problem);

// copy_and_reduce.cu
int code_architecture();
const int64_t* upload(const Context& context, const std::vector<int64_t>& values);

// Copies a contiguous matrix of bfloat16 to one of float32.
void widen(const Context& context, const void* from, Matrix to, int64_t rows, int64_t columns);

enum class Move {
  kGather,   // from a sequence tensor to a buffer of one direction
  kScatter,  // the reverse
  kMask,     // from a saved buffer to a buffer, times the recurrent mask
};
void move_tokens(const Context& context, const Problem& problem, Move move, View from, View to,
                 int64_t columns);

// The sum over a matrix's rows of `terms`, or of terms times factors, in a fixed order.
struct ColumnSum {
  Matrix terms, factors;  // factors are Real, or null
  bool acc_terms;
  int64_t columns;
  void* results[2];  // of the storage type; the second, if not null, gets a copy
};
void sum_columns(const Context& context, Dtype dtype, int64_t rows,
                 const std::vector<ColumnSum>& sums);

}  // namespace seqext::cuda

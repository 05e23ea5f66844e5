// A call from end to end: its buffers, the large products before and after the time loop, and the
// choice of time loop.
#include "cuda/run.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace seqext::cuda {
namespace {

std::atomic<int64_t> served[int(KernelVariant::kCount)][2];

void count(KernelVariant variant, Pass pass) {
  served[int(variant)][int(pass)].fetch_add(1, std::memory_order_relaxed);
}

// Turns the records of Layer::saved inside out: a buffer for each of their fields.
void lay_out_saved(Problem& problem) {
  const LayerConfig& shape = problem.shape;
  char* next = static_cast<char*>(problem.saved);
  if (!next) return;
  const auto take = [&](int64_t columns) {
    const View buffer{next, problem.saved_tokens * columns, columns, 1};
    next += shape.directions * buffer.outer * size_of(saved_type(shape));
    return buffer;
  };
  problem.gates = take(shape.saved_gates * shape.hidden);
  for (int s = 0; s < shape.states; ++s) problem.prev_state[s] = take(shape.state_size(s));
  if (!shape.layer_norm) return;
  for (View& buffer : problem.normalized) buffer = take(shape.width());
  problem.inverse_deviations = take(2);
}

void upload_batch(const Context& context, Problem& problem) {
  const Batch host = problem.batch;
  if (!host.offsets) return;
  std::vector<int64_t> values(host.offsets, host.offsets + host.seq_len + 1);
  for (int64_t rank = 0, length = host.seq_len; rank < host.size; ++rank) {
    while (length && host.active_size(length - 1) <= rank) --length;
    values.push_back(length);
  }
  if (host.order) values.insert(values.end(), host.order, host.order + host.size);
  problem.batch.offsets = upload(context, values);
  problem.lengths = problem.batch.offsets + host.seq_len + 1;
  if (host.order) problem.batch.order = problem.lengths + host.size;
}

// Lets kernels find a token of any sequence as position * outer; see Token.
void address_packed_tokens(const Batch& batch, View* sequences, int count = kMaxStates) {
  for (int i = 0; batch.packed && i < count; ++i) sequences[i].outer = sequences[i].row;
}

// What both passes need of a call that takes more than one launch.
class Sequence {
 public:
  Sequence(const Context& context, Problem& problem)
      : context_(context),
        problem_(problem),
        shape_(problem.shape),
        batch_(problem.batch),
        tokens_(batch_.tokens()),
        hardware_(get_device_properties()),
        blas_(context, shape_.dtype, hardware_.architecture, tokens_ * shape_.width()) {
    if (std::max({tokens_, batch_.seq_len + 3, batch_.size}) > std::numeric_limits<int>::max())
      throw std::invalid_argument("seqext: on CUDA, a call must have fewer than 2^31 tokens");
    upload_batch(context, problem);
    for (View* view : {&problem.input, &problem.reset}) address_packed_tokens(batch_, view, 1);
    address_packed_tokens(batch_, problem.zoneout_masks);
  }

  void forward(ForwardProblem& problem) const {
    address_packed_tokens(batch_, problem.history);
    if (!shape_.has_precomputed_input) multiply_input(problem);
    for (int s = 0; s < shape_.states; ++s)
      clear_padding(problem.history[s], shape_.directions * shape_.state_size(s));
    time_loop(problem, Pass::kForward);
  }

  void backward(BackwardProblem& problem) const {
    address_packed_tokens(batch_, problem.d_history);
    const auto both_sides = [&](View(&planes)[2], Dtype dtype, bool equal) {
      planes[kInput] = buffer(shape_.width(), dtype);
      planes[kRecurrent] = equal ? planes[kInput] : buffer(shape_.width(), dtype);
    };
    both_sides(problem.d_products, shape_.dtype, shape_.sums_products && !shape_.layer_norm);
    if (shape_.layer_norm) both_sides(problem.d_gates, real(), shape_.sums_products);
    if (shape_.layer_norm && shape_.has_output_gate) {
      problem.d_normalized_c = buffer(shape_.hidden, real());
      problem.d_gain_c = buffer(shape_.hidden, real());
    }
    if (shape_.projected) {
      problem.unprojected = buffer(shape_.hidden, shape_.dtype);
      problem.d_projected = buffer(shape_.output, shape_.dtype);
    }
    if (shape_.vectors) problem.d_vectors = buffer(shape_.vectors * shape_.hidden, real());
    if (shape_.has_precomputed_input) {  // the time loop then writes the input's gradient
      address_packed_tokens(batch_, &problem.d_input, 1);
      clear_padding(problem.d_input, shape_.input);
    }
    time_loop(problem, Pass::kBackward);
    if (problem.d_input.data && !shape_.has_precomputed_input) input_gradient(problem);
    if (!problem.d_parameters[0].weight_ih && !problem.d_parameters[0].bias_ih) return;
    weight_gradients(problem);
    vector_gradients(problem);
  }

 private:
  Dtype real() const { return acc_dtype_of(shape_.dtype); }
  bool padded() const { return batch_.offsets && !batch_.packed; }
  View buffer(int64_t columns, Dtype dtype) const {
    return allocate_buffer(context_, shape_.directions, tokens_, columns, dtype);
  }
  View input_buffer() const {
    return allocate_buffer(context_, 1, tokens_, shape_.input, shape_.dtype);
  }

  void clear_padding(const View& result, int64_t columns) const {
    if (padded())
      clear(context_, result.data, batch_.seq_len * batch_.size * columns * size_of(shape_.dtype));
  }

  void multiply_input(ForwardProblem& problem) const {
    if (shape_.layer_norm) {
      problem.input_product = problem.normalized[kInput];
    } else if (shape_.saved_gates >= shape_.gates) {
      problem.input_product = problem.gates;
    }
    if (!problem.input_product.data)
      problem.input_product = buffer(shape_.width(), saved_type(shape_));
    const Matrix input = input_matrix();
    for (int d = 0; d < shape_.directions; ++d)
      blas_.multiply(tokens_, shape_.width(), shape_.input, input,
                     Matrix{problem.parameters[d].weight_ih, shape_.input}.t(),
                     matrix(problem.input_product, d, saved_type(shape_)),
                     shape_.saves_acc_dtype() ? Blas::kSetAcc : Blas::kSetStorage);
  }

  // The input with a line for each token: itself if it lies that way, otherwise a copy.
  Matrix input_matrix() const {
    const View& input = problem_.input;
    const bool even =
        batch_.packed || batch_.seq_len == 1 || input.outer == batch_.size * input.row;
    if (!padded() && even && input.column == 1 && input.row >= shape_.input &&
        input.row <= std::numeric_limits<int>::max())
      return {input.data, input.row};
    const View copy = input_buffer();
    move_tokens(context_, problem_, Move::kGather, input, copy, shape_.input);
    return {copy.data, copy.row};
  }

  template <class PassProblem>
  void time_loop(const PassProblem& problem, Pass pass) const {
    const Plan plan = make_plan(shape_, batch_, pass, context_.request, hardware_);
    if (plan.variant != KernelVariant::kPerStep && run_persistent(context_, plan, problem))
      return count(plan.variant, pass);
    run_per_step(context_, blas_, batch_, problem);
    count(KernelVariant::kPerStep, pass);
  }

  void input_gradient(const BackwardProblem& problem) const {
    const View result = padded() ? input_buffer() : problem.d_input;
    for (int d = 0; d < shape_.directions; ++d)
      blas_.multiply(tokens_, shape_.input, shape_.width(),
                     matrix(problem.d_products[kInput], d, shape_.dtype),
                     {problem.parameters[d].weight_ih, shape_.input}, {result.data, shape_.input},
                     d ? Blas::kAddStorage : Blas::kSetStorage);
    if (!padded()) return;
    clear_padding(problem.d_input, shape_.input);
    move_tokens(context_, problem, Move::kScatter, result, problem.d_input, shape_.input);
  }

  void weight_gradients(const BackwardProblem& problem) const {
    const Matrix input = shape_.has_precomputed_input ? Matrix{} : input_matrix();
    View operand = problem.prev_state[0];
    if (shape_.recurrent && (problem.recurrent_mask.data || shape_.dtype != saved_type(shape_))) {
      operand = buffer(shape_.output, shape_.dtype);
      move_tokens(context_, problem, Move::kMask, problem.prev_state[0], operand, shape_.output);
    }
    for (int d = 0; d < shape_.directions; ++d) {
      const auto gradient = [&](void* result, const View& d_product, Matrix from, int64_t inputs) {
        if (result)
          blas_.multiply(d_product.row, inputs, tokens_, matrix(d_product, d, shape_.dtype).t(),
                         from, {result, inputs}, Blas::kSetStorage);
      };
      const Parameters& results = problem.d_parameters[d];
      gradient(results.weight_ih, problem.d_products[kInput], input, shape_.input);
      gradient(results.weight_hh, problem.d_products[kRecurrent], matrix(operand, d, shape_.dtype),
               shape_.output);
      if (shape_.projected)
        gradient(results.weight_hr, problem.d_projected,
                 matrix(problem.unprojected, d, shape_.dtype), shape_.hidden);
    }
  }

  // Of the biases, the gains and the cell's vectors.
  void vector_gradients(const BackwardProblem& problem) const {
    const View* d_gates = shape_.layer_norm ? problem.d_gates : problem.d_products;
    const Dtype dtype = shape_.layer_norm ? real() : shape_.dtype;
    std::vector<ColumnSum> sums;
    for (int d = 0; d < shape_.directions; ++d) {
      const auto add = [&](void* result, void* copy, const View& terms, const View& factors) {
        if (result)
          sums.push_back({matrix(terms, d, dtype),
                          matrix(factors, d, real()),
                          shape_.layer_norm,
                          terms.row,
                          {result, copy}});
      };
      const Parameters& results = problem.d_parameters[d];
      add(results.bias_ih, shape_.sums_products ? results.bias_hh : nullptr, d_gates[kInput], {});
      if (!shape_.sums_products) add(results.bias_hh, nullptr, d_gates[kRecurrent], {});
      add(results.gain_ih, nullptr, d_gates[kInput], problem.normalized[kInput]);
      add(results.gain_hh, nullptr, d_gates[kRecurrent], problem.normalized[kRecurrent]);
      add(results.gain_c, nullptr, problem.d_gain_c, {});
      add(results.bias_c, nullptr, problem.d_normalized_c, {});
      if (const View& terms = problem.d_vectors; results.vectors)
        sums.push_back({matrix(terms, d, real()), {}, true, terms.row, {results.vectors}});
    }
    sum_columns(context_, shape_.dtype, tokens_, sums);
  }

  const Context& context_;
  const Problem& problem_;
  const LayerConfig& shape_;
  const Batch batch_;  // with its arrays in host memory
  const int64_t tokens_;
  const DeviceProperties hardware_;
  const Blas blas_;
};

// Lays out the saved buffers, and runs the whole call if one launch can.
template <class PassProblem>
bool start(const Context& context, PassProblem& problem, Pass pass) {
  lay_out_saved(problem);
  if (!takes_single_step(problem.shape, problem.batch, pass, context.request)) return false;
  run_single_step(context, problem);
  count(KernelVariant::kSingleStep, pass);
  return true;
}

}  // namespace

void forward(const Context& context, const Layer& layer, const ForwardParams& results) {
  ForwardProblem problem{{layer}, results};
  if (!start(context, problem, Pass::kForward)) Sequence(context, problem).forward(problem);
}

void backward(const Context& context, const Layer& layer, const BackwardParams& gradients) {
  BackwardProblem problem{{layer}, gradients};
  if (!start(context, problem, Pass::kBackward)) Sequence(context, problem).backward(problem);
}

bool capturing(const Context& context) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(cudaStream_t(context.stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

DeviceProperties get_device_properties() {
  int device = 0;
  check(cudaGetDevice(&device));
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
  };
  return {code_architecture(), ask(cudaDevAttrMultiProcessorCount),
          ask(cudaDevAttrMaxSharedMemoryPerBlockOptin), ask(cudaDevAttrClusterLaunch) != 0,
          ask(cudaDevAttrCooperativeLaunch) != 0};
}

int64_t get_call_count(KernelVariant variant, Pass pass) { return served[int(variant)][int(pass)]; }

}  // namespace seqext::cuda

// Turns an op's arguments into the kernels' structs, for any device, and checks every
// argument. See ops.cpp for the schemas, and passes.h for what is done with the structs.
#pragma once

#include <vector>

#include "binding/api.h"
#include "binding/flags.h"
#include "binding/tensor.h"
#include "pipeline.h"

namespace seqext::binding {

struct OpArguments {
  std::vector<Tensor> tensors;
  OpScalars scalars;
};

// From and to the dispatcher's stack, for the schemas in ops.cpp.
OpArguments unbox_arguments(Op op, StableIValue* stack);
StableIValue box_results(std::vector<Tensor> results);

// What forward and backward share.
template <class Arguments>
class Call {
 public:
  Device device;
  int64_t flags() const { return flags_; }
  const Layer& first_layer() const { return stages_[0].layer; }
  void allow_tf32() {
    for (auto& stage : stages_) stage.layer.shape.tf32 = true;
  }

 protected:
  Call(std::vector<Tensor> tensors, const OpScalars& scalars);
  ~Call();
  // Everything but the tensors that only backward has. A frozen stack states its sizes.
  void parse(const int64_t* frozen_sizes = nullptr);
  void check_all_tensors_parsed() const;

  Tensor& next(const char* name);
  Tensor& next(const char* name, const Sizes& sizes, int32_t dtype);
  void check(const Tensor& tensor, const char* name, const Sizes& sizes, int32_t dtype) const;
  Tensor& result(Tensor tensor) { return results_.emplace_back(std::move(tensor)); }
  Tensor& result(const Sizes& sizes) { return result(Tensor::empty(sizes, dtype_, device)); }

  const LayerConfig& shape() const { return stages_[0].layer.shape; }
  Sizes sequence_sizes(int state) const;
  Sizes state_sizes(int state) const;
  Sizes saved_sizes() const;
  int32_t saved_dtype() const;
  // Gives each stage its own layer's part of a tensor of states.
  void split_states_by_layer(const Tensor& states, int state, View (Arguments::*views)[kMaxStates]);
  // Calls visit(stage, direction, field, name, sizes) for each weight, in the list's order.
  template <class Visit>
  void each_weight(Visit visit);

  std::vector<Tensor> tensors_, results_;
  const int64_t flags_;
  const double zoneout_;
  int32_t dtype_ = 0;
  Sizes tokens_ = {};  // the input's sizes but the last
  std::vector<Stage<Arguments>> stages_;
  std::vector<const Tensor*> dropouts_;  // the factors on the input of each layer after the first
  std::vector<int64_t> head_sizes_;      // of each weight_hh of a generated cell; 0 if it is dense

 private:
  Layer parse_input();
  void parse_sizes(LayerConfig& shape, const int64_t* frozen_sizes);
  void parse_weights();
  const int64_t* host_integers(Tensor& tensor, const char* name) const;
  void parse_packing(Batch& batch);
  void parse_lengths(Batch& batch);
  void parse_masks();

  size_t taken_ = 0;  // of the tensors
  std::vector<int64_t> offsets_, order_;
};

template <class A>
template <class Visit>
void Call<A>::each_weight(Visit visit) {
  using P = Parameters;
  const int64_t width = shape().width(), hidden = shape().hidden, output = shape().output;
  for (int norms = 0; norms <= shape().layer_norm; ++norms)
    for (Stage<A>& stage : stages_)
      for (int d = 0; d < shape().directions; ++d) {
        if (norms) {
          visit(stage, d, &P::gain_ih, "ln_gain_ih", Sizes{width});
          if (shape().recurrent) visit(stage, d, &P::gain_hh, "ln_gain_hh", Sizes{width});
          if (!shape().has_output_gate) continue;
          visit(stage, d, &P::gain_c, "ln_gain_c", Sizes{hidden});
          visit(stage, d, &P::bias_c, "ln_bias_c", Sizes{hidden});
          continue;
        }
        if (!shape().has_precomputed_input)
          visit(stage, d, &P::weight_ih, "weight_ih", Sizes{width, stage.layer.shape.input});
        if (shape().recurrent) visit(stage, d, &P::weight_hh, "weight_hh", Sizes{width, output});
        if (flags_ & flags::kBias) {
          visit(stage, d, &P::bias_ih, "bias_ih", Sizes{width});
          if (shape().recurrent) visit(stage, d, &P::bias_hh, "bias_hh", Sizes{width});
        }
        if (shape().projected) visit(stage, d, &P::weight_hr, "weight_hr", Sizes{output, hidden});
        if (shape().vectors)
          visit(stage, d, &P::vectors, "vectors", Sizes{shape().vectors * hidden});
      }
}

}  // namespace seqext::binding

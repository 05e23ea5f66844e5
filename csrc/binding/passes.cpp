#include "binding/passes.h"

namespace seqext::binding {

ForwardCall::ForwardCall(OpArguments arguments, bool frozen)
    : Call(std::move(arguments.tensors), arguments.scalars) {
  parse(frozen ? arguments.scalars.frozen_sizes : nullptr);
  check_all_tensors_parsed();
  if (!(flags_ & flags::kStep))
    stages_.back().arguments.history[0] = result(sequence_sizes(0)).view();
  for (int s = 0; s < shape().states; ++s) {
    if (flags_ & flags::kStates) split_states_by_layer(tensors_[1 + s], s, &ForwardParams::initial);
    split_states_by_layer(result(state_sizes(s)), s, &ForwardParams::final);
  }
}

std::vector<Tensor> ForwardCall::run(Backend& backend) {
  constexpr int64_t kNeedsWholeLayers = flags::kSave | flags::kAllStates | flags::kBidirectional |
                                        flags::kDropout | flags::kZoneoutMask;
  const Batch& batch = stages_[0].layer.batch;
  if (flags_ & kNeedsWholeLayers) {
    run_layer_by_layer(backend);
  } else if (stages_.size() > 1 && (batch.seq_len > 1 || batch.offsets)) {
    backend.run_chunked(stages_);
  } else {  // one layer, or one step, whose output is its final h
    for (size_t i = 0; i < stages_.size(); ++i) {
      if (i) stages_[i].layer.input = stages_[i - 1].arguments.final[0];
      backend.run(stages_[i].layer, stages_[i].arguments);
    }
  }
  return std::move(results_);
}

void ForwardCall::run_layer_by_layer(Backend& backend) {
  const bool returned = flags_ & (flags::kSave | flags::kAllStates);
  const size_t first_intermediate = results_.size();
  for (size_t i = 1; returned && i < stages_.size(); ++i) result(sequence_sizes(0));
  for (int s = 1; flags_ & flags::kAllStates && s < shape().states; ++s)
    for (auto& stage : stages_) stage.arguments.history[s] = result(sequence_sizes(s)).view();
  Tensor input, output;  // where they aren't results
  for (size_t i = 0; i < stages_.size(); ++i) {
    auto& [layer, arguments] = stages_[i];
    if (flags_ & flags::kSave) {
      Tensor saved = backend.saved_tensor(saved_sizes(), saved_dtype(), shape().acc_size());
      if (!saved) saved = Tensor::empty(saved_sizes(), saved_dtype(), device);
      layer.saved = result(std::move(saved)).data();
    }
    if (i + 1 == stages_.size()) return backend.run(layer, arguments);
    if (!returned) output = Tensor::empty(sequence_sizes(0), dtype_, device);
    const Tensor& between = returned ? results_[first_intermediate + i] : output;
    arguments.history[0] = stages_[i + 1].layer.input = between.view();
    backend.run(layer, arguments);
    input = dropouts_.empty() ? std::move(output) : between.mul(*dropouts_[i]);
    if (input) stages_[i + 1].layer.input = input.view();
    output = {};
  }
}

BackwardCall::BackwardCall(OpArguments op_arguments)
    : Call(std::move(op_arguments.tensors), op_arguments.scalars) {
  const double clip = op_arguments.scalars.state_grad_clip;
  if (!(clip > 0)) fail("state_grad_clip must be positive, got ", clip);
  parse();
  const int states = shape().states;
  for (size_t i = 1; i < stages_.size(); ++i)
    intermediate_outputs_.push_back(&next("a layer's output", sequence_sizes(0), dtype_));
  for (auto& [layer, arguments] : stages_) {
    layer.saved = next("saved", saved_sizes(), saved_dtype()).contiguous_data();
    arguments.clip = clip;
    arguments.clips_initial = !(flags_ & flags::kUnclippedInitial);
  }

  const auto given = [&](int index) { return flags_ >> (flags::kGivenShift + index) & 1; };
  const auto sequence = [&](int s) { return &next("a gradient", sequence_sizes(s), dtype_); };
  if (given(0)) stages_.back().arguments.d_history[0] = sequence(0)->view();
  for (int s = 0; s < states; ++s)
    if (given(1 + s))
      split_states_by_layer(next("a gradient", state_sizes(s), dtype_), s,
                            &BackwardParams::d_final);
  for (size_t i = 1; given(1 + states) && i < stages_.size(); ++i)
    d_intermediate_outputs_.push_back(sequence(0));
  for (int s = 1; s < states; ++s)
    if (given(1 + states + s))
      for (auto& stage : stages_) stage.arguments.d_history[s] = sequence(s)->view();
  check_all_tensors_parsed();

  if (flags_ & flags::kInputGrad)
    stages_[0].arguments.d_input = result(tokens_.with(shape().input)).view();
  for (int s = 0; flags_ & flags::kStateGrad && s < states; ++s)
    split_states_by_layer(result(state_sizes(s)), s, &BackwardParams::d_initial);
  if (!(flags_ & flags::kWeightGrad)) return;
  auto head_size = head_sizes_.begin();
  each_weight([&](auto& stage, int d, void* Parameters::* field, const char*, const Sizes& sizes) {
    const bool may_have_heads = field == &Parameters::weight_hh && shape().generated();
    const int64_t size = may_have_heads ? *head_size++ : 0;
    const Tensor& grad = result(size ? Sizes{sizes.value[0], size} : sizes);
    const bool is_expanded = size && !stage.layer.shape.head_size;
    if (is_expanded) head_grads_.emplace_back(&grad, Tensor::empty(sizes, dtype_, device));
    stage.arguments.d_parameters[d].*field =
        (is_expanded ? head_grads_.back().second : grad).data();
  });
}

std::vector<Tensor> BackwardCall::run(Backend& backend) {
  Tensor d_output;
  for (size_t i = stages_.size(); --i;) {
    auto& [layer, arguments] = stages_[i];
    const Tensor* dropout = dropouts_.empty() ? nullptr : dropouts_[i - 1];
    layer.input = intermediate_outputs_[i - 1]->view();
    const Tensor input = dropout ? intermediate_outputs_[i - 1]->mul(*dropout) : Tensor();
    if (input) layer.input = input.view();
    Tensor d_input = Tensor::empty(sequence_sizes(0), dtype_, device);
    arguments.d_input = d_input.view();
    backend.run(layer, arguments);
    if (dropout) d_input = d_input.mul(*dropout);
    d_output = d_intermediate_outputs_.empty() ? std::move(d_input)
                                               : d_input.add(*d_intermediate_outputs_[i - 1]);
    stages_[i - 1].arguments.d_history[0] = d_output.view();
  }
  backend.run(stages_[0].layer, stages_[0].arguments);
  for (const auto& [compact, dense] : head_grads_) compact->copy_heads(dense);
  return std::move(results_);
}

}  // namespace seqext::binding

// The forward and backward passes of a checked call: each allocates its results, and hands the
// layers to a device in turn.
#pragma once

#include "binding/call.h"

namespace seqext::binding {

// What a device does with a checked call.
class Backend {
 public:
  virtual void run(const Layer&, const ForwardParams&) = 0;
  virtual void run(const Layer&, const BackwardParams&) = 0;
  // Inference through a one-way stack, as a ChunkedStack.
  virtual void run_chunked(const std::vector<Stage<ForwardParams>>&) = 0;
  // A device may have its own source for saved tensors, which returns none to decline.
  virtual Tensor saved_tensor(const Sizes&, int32_t, int) { return {}; }

 protected:
  ~Backend() = default;
};

class ForwardCall : public Call<ForwardParams> {
 public:
  explicit ForwardCall(OpArguments arguments, bool frozen = false);
  // Returns the op's results.
  std::vector<Tensor> run(Backend& backend);

 private:
  void run_layer_by_layer(Backend& backend);
};

class BackwardCall : public Call<BackwardParams> {
 public:
  explicit BackwardCall(OpArguments arguments);
  std::vector<Tensor> run(Backend& backend);

 private:
  std::vector<const Tensor*> intermediate_outputs_,
      d_intermediate_outputs_;  // the outputs below the top, and any gradients
  // For each weight_hh whose heads were expanded: the result, and the dense gradient to write.
  std::vector<std::pair<const Tensor*, Tensor>> head_grads_;
};

}  // namespace seqext::binding

"""A call as every backend takes it: time-major and batched, with its random masks drawn."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .config import LayerSizes, RNNConfig


class RNNInputs(NamedTuple):
    """`tokens` below is `(seq_len, batch)`, or `(batch,)` for a single step, or `(token_count,)`
    for packed input. A state is `(num_layers * num_directions, batch, size)`, or for a single step
    `(batch, size)`."""

    config: RNNConfig
    input: Tensor  # (*tokens, input_size)
    states: Sequence[Tensor]  # all, or none for zeros
    weights: Sequence[Tensor]  # in the order of `config.weight_keys`
    batch_sizes: Tensor | None = None  # (seq_len,), on the CPU, if the input is packed
    lengths: Tensor | None = None  # (batch,), on the CPU
    reset: Tensor | None = None  # tokens, bool
    # For each layer after the first, the factors on its input: (*tokens, num_directions * size).
    dropout_masks: Sequence[Tensor] = ()
    recurrent_masks: Sequence[Tensor] = ()  # for each layer: (num_directions, batch, output_size)
    # For each layer and state, true to keep the previous value: (*tokens, num_directions * size).
    zoneout_masks: Sequence[Tensor] = ()
    zoneout: float = 0.0  # its expectation, without masks
    state_grad_clip: float = math.inf
    clips_initial_states: bool = (
        True  # false for a chunk: the step before it adds to their gradients
    )
    return_all_states: bool = False
    training: bool = False  # the module's mode, which a trace records
    frozen_sizes: LayerSizes | None = None  # if `weights` are a frozen module's packed buffers
    has_kernels: bool = True  # false for a custom cell that isn't compiled for this call

    def get_initial_states(self, batch_size: int) -> list[Tensor]:
        shapes = self.config.get_state_shapes(batch_size, self.config.infer_sizes(self.weights))
        return list(self.states) or [self.input.new_zeros(shape) for shape in shapes]

    def map_operands(self, function: Callable[[Tensor], Tensor]) -> "RNNInputs":
        """Applies `function` to every tensor that has the input's dtype."""
        return self._replace(
            input=function(self.input),
            states=[function(x) for x in self.states],
            weights=[function(x) for x in self.weights],
            dropout_masks=[function(x) for x in self.dropout_masks],
            recurrent_masks=[function(x) for x in self.recurrent_masks],
        )

    def requires_grad(self) -> bool:
        tensors = *self.weights, self.input, *self.states
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class RNNOutputs(NamedTuple):
    final_states: Sequence[Tensor]
    # For each state, its value at every step in each layer: (*tokens, num_directions * size). There
    # is none for a single step, and only the top layer's h without `return_all_states`.
    histories: Sequence[Sequence[Tensor]] = ()

    def get_output(self) -> Tensor:
        return self.histories[0][-1]

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "RNNOutputs":
        histories = [[function(x) for x in layers] for layers in self.histories]
        return RNNOutputs([function(x) for x in self.final_states], histories)


type Runner = Callable[[RNNInputs], RNNOutputs]


def run_layer_by_layer(inputs: RNNInputs, run: Runner) -> RNNOutputs:
    """Runs a stack with a function that takes stacks of one layer."""
    config, x = inputs.config, inputs.input
    if config.num_layers == 1:
        return run(inputs)
    layer_outputs, directions, count = [], config.num_directions, config.state_count
    keyed_weights = list(zip(config.weight_keys, inputs.weights, strict=True))
    for i in range(config.num_layers):
        layer_inputs = inputs._replace(
            config=config.replace(num_layers=1),
            input=x * inputs.dropout_masks[i - 1] if i and inputs.dropout_masks else x,
            states=[state[i * directions : (i + 1) * directions] for state in inputs.states],
            weights=[weight for key, weight in keyed_weights if key.layer == i],
            dropout_masks=(),
            recurrent_masks=inputs.recurrent_masks[i : i + 1],
            zoneout_masks=inputs.zoneout_masks[i * count : (i + 1) * count],
        )
        layer_outputs.append(run(layer_inputs))
        x = layer_outputs[-1].get_output()
    final_states = [torch.cat([y.final_states[s] for y in layer_outputs]) for s in range(count)]
    if not inputs.return_all_states:
        return RNNOutputs(final_states, [[x]])
    return RNNOutputs(
        final_states, [[y.histories[s][0] for y in layer_outputs] for s in range(count)]
    )

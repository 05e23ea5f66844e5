"""From the layouts that users pass to `RNNInputs`, and from `RNNOutputs` back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.autocast import apply_autocast
from .._core.config import LayerSizes, RNNConfig
from .._core.inputs import RNNInputs, RNNOutputs
from .._core.options import EnabledOptions, check_lengths, check_reset
from .._core.validation import InvalidOptionError
from .._runtime.torch_private import is_tracing
from .checkpoint import run_checkpointed
from .masks import apply_options
from .selection import dispatch

type Input = Tensor | PackedSequence
type Lengths = Tensor | Sequence[int] | None
# Both depend on the cell, as in torch.nn, whose `forward` they must be able to override.
type State = Any  # a tensor, or a tuple with one for each state; None for zeros
type ForwardResult = Any  # a cell's State; a layer's output, State, and any history


def run_layers(
    config: RNNConfig,
    weights: Sequence[Tensor],
    input: Input,
    hx: State,
    *,
    batch_first: bool,
    training: bool,
    dropout: float,
    options: EnabledOptions,
    lengths: Lengths,
    reset: Tensor | None,
    return_all_states: bool,
    frozen_sizes: LayerSizes | None = None,
    has_kernels: bool = True,
) -> ForwardResult:
    """Returns what a layer module's forward does. `seqext.LSTM` gives the shapes."""
    count = config.state_count
    states = () if hx is None else (hx,) if count == 1 else _split_states(hx, count, input, 3)
    batch_sizes, is_batched = None, True
    if isinstance(input, PackedSequence):
        given = {"lengths": lengths, "reset": reset, "return_all_states": return_all_states or None}
        for name, value in given.items():
            if value is not None:
                raise InvalidOptionError(
                    f"{name} can't be used with a PackedSequence; pass padded input"
                )
        x, batch_sizes = input.data, input.batch_sizes
        states = _sort_states(states, input.sorted_indices, config)
    else:
        x, reset = input, None if reset is None else check_reset(reset, input)
        if x.dim() != 3:
            if x.dim() != 2:
                raise ValueError(f"input should be 2-D or 3-D, got {x.dim()}-D")
            is_batched = False
            x, states = x.unsqueeze(1), [state.unsqueeze(1) for state in states]
            reset = None if reset is None else reset.unsqueeze(1)
        elif batch_first:
            x, reset = x.transpose(0, 1), None if reset is None else reset.transpose(0, 1)

    inputs = RNNInputs(
        config,
        x,
        states,
        weights,
        batch_sizes=batch_sizes,
        lengths=None if lengths is None else check_lengths(lengths, x.shape[1]),
        reset=reset,
        return_all_states=return_all_states,
        training=training,
        frozen_sizes=frozen_sizes,
        has_kernels=has_kernels,
    )
    inputs, dtypes = apply_autocast(inputs)
    if options or (training and config.num_layers > 1 and dropout):
        inputs = apply_options(inputs, dropout, options)
    if "checkpoint_steps" in options:
        outputs = run_checkpointed(inputs, options["checkpoint_steps"])
    else:
        outputs = dispatch(inputs)
    outputs = dtypes.cast(outputs) if dtypes else outputs

    y, final_states = outputs.get_output(), outputs.final_states
    output: Input = y
    if isinstance(input, PackedSequence):
        output = PackedSequence(y, input[1], input[2], input[3])
        if input.unsorted_indices is not None:
            final_states = [x.index_select(1, input.unsorted_indices) for x in final_states]
    elif not is_batched:
        output, final_states = y.squeeze(1), [state.squeeze(1) for state in final_states]
    elif batch_first:
        output = y.transpose(0, 1)
    if not return_all_states:
        return output, _join_states(final_states)
    histories = [x if is_batched else x.squeeze(2) for x in _stack_histories(config, outputs)]
    return output, _join_states(final_states), _join_states(histories)


def run_step(
    config: RNNConfig,
    weights: Sequence[Tensor],
    input: Tensor,
    hx: State,
    frozen_sizes: LayerSizes | None = None,
) -> ForwardResult:
    """Returns what a cell module's forward does. `seqext.LSTMCell` gives the shapes."""
    count = config.state_count
    states = () if hx is None else (hx,) if count == 1 else _split_states(hx, count, input, 2)
    is_unbatched = input.dim() == 1
    if is_unbatched:
        input, states = input[None], [state.unsqueeze(0) for state in states]
    inputs, dtypes = apply_autocast(
        RNNInputs(config, input, states, weights, frozen_sizes=frozen_sizes)
    )
    results = (dtypes.cast(dispatch(inputs)) if dtypes else dispatch(inputs)).final_states
    return _join_states([state.squeeze(0) for state in results] if is_unbatched else results)


def _split_states(hx: State, count: int, input: Input, batched_dims: int) -> Sequence[Tensor]:
    """torch takes an LSTM's states stacked in one tensor only if they are unbatched."""
    if type(hx) is tuple and len(hx) == count:
        return hx
    is_stacked = (
        isinstance(hx, Tensor) and isinstance(input, Tensor) and input.dim() == batched_dims
    )
    if len(hx) != count or is_stacked:
        actual = f"a {type(hx).__name__} of length {len(hx)}"
        raise ValueError(f"the state should be a tuple of {count} tensors, got {actual}")
    return tuple(hx)


def _join_states(states: Sequence[Tensor]) -> State:
    return states[0] if len(states) == 1 else tuple(states)


def _sort_states(
    states: Sequence[Tensor], order: Tensor | None, config: RNNConfig
) -> Sequence[Tensor]:
    """Checks the batch size first, since any rows beyond it would be dropped."""
    if order is None:
        return states
    leading = (config.num_layers * config.num_directions, order.shape[0])
    for name, state in zip(config.cell.states, () if is_tracing() else states, strict=False):
        if state.shape[:2] != leading:
            raise ValueError(
                f"{name}0's shape should start with {leading}, got {tuple(state.shape)}"
            )
    return [state.index_select(1, order) for state in states]


def _stack_histories(config: RNNConfig, outputs: RNNOutputs) -> list[Tensor]:
    """Returns each state as `(num_layers * num_directions, seq_len, batch, size)`."""
    return [
        torch.stack([part for layer in layers for part in layer.chunk(config.num_directions, -1)])
        for layers in outputs.histories
    ]

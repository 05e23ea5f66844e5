"""`checkpoint_steps`: forward saves the states between chunks, and backward recomputes each chunk.

Every chunk goes through `dispatch`, so this works on any backend. The random masks are those of
the whole call, so a seed gives the same results as without the option.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._autograd import gradients, saving
from .._autograd.saving import Context
from .._core.autocast import disable_autocast
from .._core.chunks import Chunk, Direction
from .._core.inputs import RNNInputs, RNNOutputs, run_layer_by_layer
from .._core.options import check_checkpoint_steps
from .._core.validation import check_inputs, has_values
from .._ops import encoding
from .._ops.encoding import INPUT, Grads, OpSettings
from .._runtime.native import native
from .._runtime.torch_private import is_export_active, is_functorch_active, is_tracing
from .selection import dispatch


def run_checkpointed(inputs: RNNInputs, checkpoint_steps: object) -> RNNOutputs:
    """Exported programs, traces and transforms take the whole call, as without the option."""
    if not inputs.requires_grad() or is_export_active() or is_functorch_active():
        return dispatch(inputs)
    if is_dynamo_compiling():  # a graph would unroll the loops over chunks
        reason = "seqext runs a layer with checkpoint_steps between two graphs"
        return torch.compiler.disable(run_checkpointed, reason=reason)(inputs, checkpoint_steps)
    if is_tracing() or not has_values(inputs.input):
        return dispatch(inputs)
    chunk_steps = check_checkpoint_steps(checkpoint_steps)
    check_inputs(inputs)
    seq_len = len(inputs.input if inputs.batch_sizes is None else inputs.batch_sizes)
    if seq_len <= chunk_steps or not inputs.input.numel():
        return dispatch(inputs)
    if inputs.config.bidirectional:  # a layer needs the whole output of the one below
        return run_layer_by_layer(inputs, lambda layer: _apply_node(layer, chunk_steps))
    return _apply_node(inputs, chunk_steps)


def _apply_node(inputs: RNNInputs, chunk_steps: int) -> RNNOutputs:
    sizes = inputs.batch_sizes
    states = inputs.get_initial_states(inputs.input.shape[1] if sizes is None else int(sizes[0]))
    settings, tensors = encoding.encode_inputs(inputs._replace(states=states))
    saving.clone_mutable_inputs(settings, tensors)
    _accumulators = saving.hold_grad_accumulators(tensors)
    results = _Checkpointed.apply(settings, inputs.has_kernels, chunk_steps, *tensors)
    return encoding.decode_outputs(inputs.config, results)


_SCALAR_COUNT = 3  # of `_Checkpointed`'s arguments


class _Checkpointed(torch.autograd.Function):
    """Takes the op's tensors, with initial states, and returns the op's results."""

    @staticmethod
    def forward(
        ctx: Context, settings: OpSettings, has_kernels: bool, chunk_steps: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.settings, ctx.has_kernels, ctx.chunk_steps = settings, has_kernels, chunk_steps
        ctx.set_materialize_grads(False)
        inputs = _decode_inputs(ctx, tensors)
        outputs, checkpoints = _allocate_outputs(inputs), []
        with disable_autocast(inputs.input):
            for index in range(inputs.config.num_directions):
                checkpoints += _run_forward(Direction(inputs, index), chunk_steps, outputs)
        arguments = list(tensors)
        arguments[settings.weights] = saving.detach_weights(inputs.weights)
        ctx.save_for_backward(*arguments, *checkpoints)
        return tuple(encoding.encode_outputs(outputs))

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor | None) -> Grads:
        needs_grad, saved = ctx.needs_input_grad[_SCALAR_COUNT:], ctx.saved_tensors
        tensors, checkpoints = saved[: len(needs_grad)], saved[len(needs_grad) :]
        with disable_autocast(tensors[INPUT]):
            if torch.is_grad_enabled():
                tensors = saving.reattach_to_graph(ctx, tensors, needs_grad)
            elif not (is_functorch_active() or gradients.is_any_batched(grad_outputs)):
                grads = _compute_grads(ctx, tensors, checkpoints, grad_outputs)
                return *[None] * _SCALAR_COUNT, *grads

            # These gradients need a derivative or a batching rule, so the whole call runs again.
            def run_whole_call(*tensors: Tensor) -> list[Tensor]:
                return encoding.encode_outputs(dispatch(_decode_inputs(ctx, tensors)))

            grads = gradients.compute_vjp(run_whole_call, tensors, needs_grad, grad_outputs)
            return *[None] * _SCALAR_COUNT, *grads


def _decode_inputs(ctx: Context, tensors: Sequence[Tensor]) -> RNNInputs:
    return encoding.decode_inputs(ctx.settings, tensors)._replace(has_kernels=ctx.has_kernels)


def _allocate_sequence(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As for the op's results: faults on small pages would add a tenth to the time of training."""
    sequence = like.new_empty(shape)
    if type(sequence) is Tensor and sequence.is_cpu:
        native.prefer_large_pages(sequence.data_ptr(), sequence.nbytes)
    return sequence


def _allocate_outputs(inputs: RNNInputs) -> RNNOutputs:
    config, input = inputs.config, inputs.input
    states = inputs.states if inputs.return_all_states else inputs.states[:1]
    layer_count = config.num_layers if inputs.return_all_states else 1
    shapes = [(*input.shape[:-1], config.num_directions * state.shape[-1]) for state in states]
    return RNNOutputs(
        [input.new_empty(state.shape) for state in inputs.states],
        [[_allocate_sequence(input, shape) for _ in range(layer_count)] for shape in shapes],
    )


def _run_forward(direction: Direction, chunk_steps: int, outputs: RNNOutputs) -> list[Tensor]:
    """Writes one direction's part of `outputs`. Returns each state as it enters each chunk, as
    `(chunk_count, num_layers, batch, size)`."""
    chunks, indices = direction.split_steps(chunk_steps), direction.state_indices
    states = [state[indices].to(direction.dtype, copy=True) for state in direction.inputs.states]
    checkpoints = [state.new_empty(len(chunks), *state.shape) for state in states]
    for index, chunk in enumerate(chunks):
        results = dispatch(chunk.make_inputs(states))
        for checkpoint, state, final in zip(checkpoints, states, results.final_states, strict=True):
            checkpoint[index] = state
            state[:, : chunk.batch_size] = final
        for layers, parts in zip(outputs.histories, results.histories, strict=True):
            for history, part in zip(layers, parts, strict=True):
                direction.select_features(history)[chunk.tokens] = chunk.reorder_tokens(part)
    for final, state in zip(outputs.final_states, states, strict=True):
        final[indices] = state
    return checkpoints


def _compute_grads(
    ctx: Context, tensors: Sequence[Tensor], checkpoints: Sequence[Tensor], grad_outputs: Grads
) -> list[Tensor | None]:
    """Returns one gradient for each of the op's `tensors`."""
    settings, needs_grad = ctx.settings, ctx.needs_input_grad[_SCALAR_COUNT:]
    inputs, count = _decode_inputs(ctx, tensors), settings.config.state_count
    final_grads, history_grads = encoding.split_results(inputs.config, grad_outputs)
    input = inputs.input
    input_grad = _allocate_sequence(input, input.shape).zero_() if needs_grad[INPUT] else None
    # Each direction carries its own rows of these from chunk to chunk.
    state_grads = [
        torch.zeros_like(state, dtype=checkpoints[0].dtype) + (0 if grad is None else grad)
        for state, grad in zip(inputs.states, final_grads, strict=True)
    ]
    weight_grads: list[Tensor | None] = [None] * len(inputs.weights)
    for d in range(inputs.config.num_directions):
        direction = Direction(inputs, d)
        needs_weight_grad = [needs_grad[settings.weights][i] for i in direction.weight_indices]
        chunk_needs_grad = [needs_grad[INPUT], *[True] * count, *needs_weight_grad]
        for index, chunk in reversed(list(enumerate(direction.split_steps(ctx.chunk_steps)))):
            states = [saved[index] for saved in checkpoints[d * count : (d + 1) * count]]
            carried = [grad[direction.state_indices, : chunk.batch_size] for grad in state_grads]
            grads = _compute_chunk_grads(chunk, states, chunk_needs_grad, carried, history_grads)
            if input_grad is not None:
                part = direction.select_input(input_grad)[chunk.tokens]
                part += chunk.reorder_tokens(grads[INPUT])
            for state_grad, grad in zip(carried, grads[1:], strict=False):
                state_grad.copy_(grad)
            for i, grad in zip(direction.weight_indices, grads[1 + count :], strict=True):
                total = weight_grads[i]
                weight_grads[i] = grad if total is None else total + grad
    if (clip := inputs.state_grad_clip) != math.inf:
        state_grads = [grad.clamp(-clip, clip) for grad in state_grads]
    return [input_grad, *state_grads, *weight_grads, *[None] * len(tensors[settings.options])]


def _compute_chunk_grads(
    chunk: Chunk,
    states: list[Tensor],
    needs_grad: Sequence[bool],
    final_grads: Sequence[Tensor],
    history_grads: Sequence[Grads],
) -> gradients.Arguments:
    """Recomputes a chunk. Returns the gradients of its input, its states and its weights."""
    inputs, select_features = chunk.make_inputs(states), chunk.direction.select_features

    def run_chunk(input: Tensor, *operands: Tensor) -> list[Tensor]:
        count = len(states)
        outputs = dispatch(
            inputs._replace(input=input, states=operands[:count], weights=operands[count:])
        )
        return [*outputs.final_states, *[x for layers in outputs.histories for x in layers]]

    sequence_grads = [
        None if grad is None else chunk.read_sequence(select_features(grad))
        for layers in history_grads
        for grad in layers
    ]
    operands = inputs.input, *inputs.states, *inputs.weights
    return gradients.compute_vjp(run_chunk, operands, needs_grad, [*final_grads, *sequence_grads])

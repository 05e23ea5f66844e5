"""The ops' math in plain torch, as the independent check of the kernels.

It also runs what they can't: higher-order gradients, transforms, and other devices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .autocast import disable_autocast
from .inputs import RNNInputs, RNNOutputs, run_layer_by_layer

type Named = dict[str, Tensor]
type State = list[Tensor]
# From the states, one step of each sequence and the weights, to the next states and the outputs.
type StepFunction = Callable[[State, Named, Named], tuple[State, State]]
# Has the arguments and the results of `run_python_loop`.
type Loop = Callable[[StepFunction, State, Named, Named, bool], tuple[State, State]]


def run_python_loop(
    run_step: StepFunction, state: State, sequences: Named, weights: Named, reverse: bool
) -> tuple[State, State]:
    """Returns the final states, and each output at every step. Dimension 0 is the step."""
    steps = list(zip(*[sequence.unbind(0) for sequence in sequences.values()], strict=True))
    history = []
    for values in reversed(steps) if reverse else steps:
        state, outputs = run_step(state, dict(zip(sequences, values, strict=True)), weights)
        history.append(outputs)
    if reverse:
        history.reverse()
    return state, [torch.stack(parts) for parts in zip(*history, strict=True)]


def run_reference(inputs: RNNInputs, loop: Loop = run_python_loop) -> RNNOutputs:
    """For inputs that have been checked."""
    with disable_autocast(inputs.input):
        return run_layer_by_layer(inputs, lambda layer: _run_layer(layer, loop))


def get_acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of sums, gates and carried states."""
    return torch.promote_types(dtype, torch.float32)


def _normalize(value: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    if gain is not None:
        # Not F.layer_norm, whose higher derivatives are wrong under forward mode.
        centered = value - value.mean(-1, keepdim=True)
        value = centered * torch.rsqrt(centered.square().mean(-1, keepdim=True) + 1e-5) * gain
    return value if bias is None else value + bias


class _ClipGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, bound: float) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.bound = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.clamp(-ctx.bound, ctx.bound), None

    @staticmethod
    def jvp(ctx: object, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()


def _clip_gradients(state: State, bound: float) -> State:
    return state if bound == math.inf else [_ClipGradient.apply(part, bound) for part in state]


def _project(value: Tensor, weights: Named, side: str) -> Tensor:
    weight = weights.get(f"weight_{side}")  # without one, the projection is precomputed
    projection = value if weight is None else F.linear(value, weight)
    return _normalize(projection, weights.get(f"ln_gain_{side}"), weights.get(f"bias_{side}"))


def _run_step(inputs: RNNInputs, state: State, token: Named, weights: Named) -> tuple[State, State]:
    """Returns the states to carry, and those to output, which are zero in the padding.

    `token` has the input projection "x", and any of the masks "valid" and "reset", `(batch, 1)`,
    and "zoneout_0" on, one for each state. `weights` may include a "recurrent_mask".
    """
    cell, zoneout, x, valid = inputs.config.cell, inputs.zoneout, token["x"], token.get("valid")
    prev = [s.masked_fill(token["reset"], 0) for s in state] if "reset" in token else state
    operand = prev[0] * weights["recurrent_mask"] if "recurrent_mask" in weights else prev[0]
    if valid is not None:
        operand = operand.masked_fill(~valid, 0)
    r = _project(operand, weights, "hh") if cell.recurrent else torch.zeros_like(x)
    projections = x.chunk(cell.gates, -1), r.chunk(cell.gates, -1)
    vectors = weights["vectors"].chunk(len(cell.vectors)) if cell.vectors else ()
    new = list(cell.step(*projections, tuple(prev), vectors))
    if not cell.torch_op:  # a state may be a vector alone, or a constant
        new = [part.to(x.dtype).expand_as(prev[0]) for part in new]
    if cell.output and "ln_gain_c" in weights:
        normalized_c = _normalize(new[1], weights["ln_gain_c"], weights["ln_bias_c"])
        new[0] = cell.output(*projections, normalized_c)
    if "weight_hr" in weights:
        new[0] = F.linear(new[0], weights["weight_hr"])
    if inputs.zoneout_masks:
        new = [torch.where(token[f"zoneout_{i}"], prev[i], part) for i, part in enumerate(new)]
    elif zoneout:
        new = [zoneout * a + (1 - zoneout) * b for a, b in zip(prev, new, strict=True)]
    new = _clip_gradients(new, inputs.state_grad_clip)
    history = new if inputs.return_all_states else new[:1]
    if valid is None:
        return new, history
    carried = [torch.where(valid, a, b) for a, b in zip(new, state, strict=True)]
    return carried, [part.masked_fill(~valid, 0) for part in history]


def get_valid_mask(inputs: RNNInputs) -> Tensor | None:
    """Returns a `(seq_len, batch)` mask of the tokens that aren't padding, if any are."""
    device = inputs.input.device
    if (sizes := inputs.batch_sizes) is not None:
        return (torch.arange(int(sizes[0]), device="cpu") < sizes[:, None]).to(device)
    if inputs.lengths is not None:
        return torch.arange(inputs.input.shape[0], device=device)[:, None] < inputs.lengths.to(
            device
        )
    return None


def shift_resets(reset: Tensor) -> Tensor:
    """In reverse, `reset[t + 1]` applies before step t. Slicing last keeps a length dynamic."""
    flags = reset.int()  # Core ML can't concatenate bools
    return torch.cat([flags, torch.zeros_like(flags[:1])])[1:] != 0


def _run_layer(inputs: RNNInputs, loop: Loop) -> RNNOutputs:
    config, dtype = inputs.config, inputs.input.dtype
    acc_dtype, directions = get_acc_dtype(dtype), config.num_directions
    weights = [weight.to(acc_dtype) for weight in config.expand_heads(inputs.weights)]
    token_mask = get_valid_mask(inputs)
    packing_mask = None if inputs.batch_sizes is None else token_mask

    def pad(sequence: Tensor) -> Tensor:
        if packing_mask is None:
            return sequence[None] if config.is_single_step else sequence
        zeros = sequence.new_zeros(packing_mask.shape + sequence.shape[1:])
        return zeros.index_put((packing_mask,), sequence)

    input = pad(inputs.input).to(acc_dtype)
    valid = None if token_mask is None else token_mask[..., None]
    reset = None if inputs.reset is None else pad(inputs.reset)[..., None]
    if valid is not None:
        input = input.masked_fill(~valid, 0)
        reset = None if reset is None else reset & valid
    initial = inputs.get_initial_states(input.shape[1])
    zoneout_masks = [pad(mask) for mask in inputs.zoneout_masks]

    histories, finals = [], []
    for d in range(directions):
        if reset is not None and d:
            reset = shift_resets(reset)
        direction_weights = config.select_weights(weights, d)
        x = input.chunk(directions, -1)[d] if config.has_precomputed_input else input
        masks = {f"zoneout_{i}": m.chunk(directions, -1)[d] for i, m in enumerate(zoneout_masks)}
        optional = {
            "x": _project(x, direction_weights, "ih"),
            "valid": valid,
            "reset": reset,
            **masks,
        }
        sequences = {name: value for name, value in optional.items() if value is not None}
        step_weights = {
            role: w for role, w in direction_weights.items() if not role.endswith("_ih")
        }
        if inputs.recurrent_masks:
            step_weights["recurrent_mask"] = inputs.recurrent_masks[0][d].to(acc_dtype)
        state = [(part if config.is_single_step else part[d]).to(acc_dtype) for part in initial]
        if inputs.clips_initial_states:
            state = _clip_gradients(state, inputs.state_grad_clip)
        run_step = functools.partial(_run_step, inputs)
        final, history = loop(run_step, state, sequences, step_weights, bool(d))
        histories.append(history)
        finals.append(final)

    if config.is_single_step:
        return RNNOutputs([state.to(dtype) for state in finals[0]])
    outputs = [torch.cat(parts, -1) for parts in zip(*histories, strict=True)]
    if packing_mask is not None:
        outputs = [output[packing_mask] for output in outputs]
    final_states = [torch.stack(parts).to(dtype) for parts in zip(*finals, strict=True)]
    return RNNOutputs(final_states, [[output.to(dtype)] for output in outputs])

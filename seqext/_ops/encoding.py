"""The only module that knows the ops' flag bits and the order of their tensors.

csrc/binding/flags.h defines the bits, and csrc/binding/ops.cpp gives the order. Exported programs
and frozen pickles hold both, so neither may change.
"""

import math
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.cells import CELLS, CUSTOM_CELLS, Cell
from .._core.config import LayerSizes, RNNConfig, get_config
from .._core.inputs import RNNInputs, RNNOutputs
from .._runtime.native import native

type Grads = Sequence[Tensor | None]  # None stands for zeros, or for a gradient that isn't needed

_CELL, _CUSTOM_CELL, _DEPTH_SHIFT = map(
    native.FLAGS.__getitem__, ("cell", "custom_cell", "depth_shift")
)
_BIDIRECTIONAL, _BIAS = native.FLAGS["bidirectional"], native.FLAGS["bias"]
_PROJECTION, _LAYER_NORM = native.FLAGS["projection"], native.FLAGS["layer_norm"]
_STEP, _PRECOMPUTED_INPUT = native.FLAGS["step"], native.FLAGS["precomputed_input"]
_ALL_STATES, _SAVE = native.FLAGS["all_states"], native.FLAGS["save"]
_INPUT_GRAD, _STATE_GRAD = native.FLAGS["input_grad"], native.FLAGS["state_grad"]
_WEIGHT_GRAD, _GIVEN_SHIFT = native.FLAGS["weight_grad"], native.FLAGS["given_shift"]
_STATES, _BATCH_SIZES = native.FLAGS["states"], native.FLAGS["batch_sizes"]
_LENGTHS, _RESET = native.FLAGS["lengths"], native.FLAGS["reset"]
_DROPOUT, _RECURRENT_MASK = native.FLAGS["dropout"], native.FLAGS["recurrent_mask"]
_ZONEOUT_MASK = native.FLAGS["zoneout_mask"]
_UNCLIPPED_INITIAL = _SAVE  # the same bit, in backward
_TF32, _RANKED = native.FLAGS["tf32"], native.FLAGS["ranked"]
_VARIANT_SHIFT = native.FLAGS["variant_shift"]
_CELL_NAMES = tuple(native.CELL_NAMES)

CUSTOM_CELL_SLOTS = 1 << 14  # see csrc/binding/cells.h
# As in csrc/cuda/plan.h. A variant that the device or the layer rules out gives way to per_step.
KERNEL_VARIANTS = ("any", "single_step", "per_step", "block", "cluster", "grid")
INPUT = 0  # the input's index among the op's tensors


def encode_cell(cell: Cell) -> int:
    if cell.slot is None:
        return _CELL_NAMES.index(cell.name)
    return _CUSTOM_CELL | cell.slot & 0x7F | (cell.slot >> 7 & 0x7F) << 56


def replace_cell(flags: int, cell: Cell | None) -> int:
    return flags & ~_CELL | (0 if cell is None else encode_cell(cell))


def _compute_config_flags(config: RNNConfig) -> int:
    flags = encode_cell(config.cell) | (config.num_layers - 1) << _DEPTH_SHIFT
    flags |= _BIDIRECTIONAL * config.bidirectional | _BIAS * config.bias
    flags |= _PROJECTION * config.has_projection | _LAYER_NORM * config.layer_norm
    return flags | _STEP * config.is_single_step | _PRECOMPUTED_INPUT * config.has_precomputed_input


_config_flags: dict[RNNConfig, int] = {}


def encode_config(config: RNNConfig) -> int:
    if is_dynamo_compiling():  # whose configs aren't interned
        return _compute_config_flags(config)
    if config not in _config_flags:
        _config_flags[config] = _compute_config_flags(config)
    return _config_flags[config]


def decode_config(flags: int) -> RNNConfig:
    cell: Cell | None = None
    if flags & _CUSTOM_CELL:
        cell = CUSTOM_CELLS.get(flags & 0x7F | (flags >> 56 & 0x7F) << 7)
    elif flags & _CELL < len(_CELL_NAMES):
        cell = CELLS[_CELL_NAMES[flags & _CELL]]
    if cell is None or not 0 <= flags < 1 << 63:
        raise ValueError(f"seqext: unknown mode {flags}")
    return get_config(
        cell,
        num_layers=1 + (flags >> _DEPTH_SHIFT & 0xFFFF),
        bidirectional=bool(flags & _BIDIRECTIONAL),
        bias=bool(flags & _BIAS),
        has_projection=bool(flags & _PROJECTION),
        layer_norm=bool(flags & _LAYER_NORM),
        is_single_step=bool(flags & _STEP),
        has_precomputed_input=bool(flags & _PRECOMPUTED_INPUT),
    )


def encode_cuda_flags(*, tf32: bool = False, variant: str = "any", plan_rank: int = 0) -> int:
    """`plan_rank` asks for the plan that has this many cheaper ones, in place of a `variant`."""
    choice = _RANKED | plan_rank << _VARIANT_SHIFT if plan_rank else 0
    return _TF32 * tf32 | (choice or KERNEL_VARIANTS.index(variant) << _VARIANT_SHIFT)


def encode_cuda_kernel(config: RNNConfig) -> int:
    """Returns the flags of `config` that bring other code into the CUDA kernels."""
    return encode_config(config) & (_CELL | _LAYER_NORM | _PROJECTION | _PRECOMPUTED_INPUT)


def encode_cuda_plan_query(config: RNNConfig, *, tf32: bool, is_backward: bool) -> int:
    return encode_config(config) | _TF32 * tf32 | _WEIGHT_GRAD * is_backward


class OpSettings:
    """An op's arguments other than its tensors, and where each group lies among those."""

    __slots__ = (
        "clips_initial_states",
        "config",
        "flags",
        "options",
        "state_grad_clip",
        "states",
        "weights",
        "zoneout",
    )

    def __init__(
        self,
        config: RNNConfig,
        flags: int,
        zoneout: float = 0.0,
        state_grad_clip: float = math.inf,
        clips_initial_states: bool = True,
    ) -> None:
        self.config, self.flags = config, flags
        self.zoneout, self.state_grad_clip = zoneout, state_grad_clip
        self.clips_initial_states = clips_initial_states
        first_weight = 1 + config.state_count if flags & _STATES else 1
        self.states = slice(1, first_weight)
        self.weights = slice(first_weight, first_weight + len(config.weight_keys))
        self.options = slice(self.weights.stop, None)

    def with_states(self, has_states: bool) -> "OpSettings":
        flags = self.flags | _STATES if has_states else self.flags & ~_STATES
        return OpSettings(
            self.config, flags, self.zoneout, self.state_grad_clip, self.clips_initial_states
        )

    def get_save_flags(self) -> int:
        """Returns the flags with which forward also returns what backward needs."""
        return self.flags | _SAVE

    def get_layout_flags(self) -> int:
        """Returns the flags without those that can't change which CUDA plan is the fastest."""
        return self.flags & ~_STATES

    def is_packed(self) -> bool:
        """If so, `batch_sizes` is the first of the options."""
        return bool(self.flags & _BATCH_SIZES)

    def returns_all_states(self) -> bool:
        return bool(self.flags & _ALL_STATES)

    def has_options(self) -> bool:
        masks = _DROPOUT | _RECURRENT_MASK | _ZONEOUT_MASK
        return bool(
            self.flags & (_BATCH_SIZES | _LENGTHS | _RESET | masks | _ALL_STATES) or self.zoneout
        )

    def count_featureless_options(self) -> int:
        """Counts `batch_sizes`, `lengths` and `reset`, which are the first options."""
        return (self.flags & (_BATCH_SIZES | _LENGTHS | _RESET)).bit_count()


def has_host_tensors(flags: int) -> bool:
    """Whether the op reads `lengths` or `batch_sizes`, which stay on the CPU."""
    return bool(flags & (_LENGTHS | _BATCH_SIZES))


def is_saving(flags: int) -> bool:
    return bool(flags & _SAVE)


def encode_inputs(inputs: RNNInputs, cuda_flags: int = 0) -> tuple[OpSettings, list[Tensor]]:
    tensors = [inputs.input, *inputs.states, *inputs.weights]
    flags = encode_config(inputs.config) | cuda_flags
    flags |= (_STATES if inputs.states else 0) | (_ALL_STATES if inputs.return_all_states else 0)
    for bit, tensor in (
        (_BATCH_SIZES, inputs.batch_sizes),
        (_LENGTHS, inputs.lengths),
        (_RESET, inputs.reset),
    ):
        if tensor is not None:
            tensors.append(tensor)
            flags |= bit
    for bit, masks in (
        (_DROPOUT, inputs.dropout_masks),
        (_RECURRENT_MASK, inputs.recurrent_masks),
        (_ZONEOUT_MASK, inputs.zoneout_masks),
    ):
        if masks:
            tensors += masks
            flags |= bit
    clip = inputs.state_grad_clip, inputs.clips_initial_states
    return OpSettings(inputs.config, flags, inputs.zoneout, *clip), tensors


def decode_settings(flags: int, zoneout: float = 0.0, clip: float | None = None) -> OpSettings:
    """Takes the scalar arguments of an op, where a `clip` of None means infinity."""
    return OpSettings(decode_config(flags), flags, zoneout, math.inf if clip is None else clip)


def decode_inputs(settings: OpSettings, tensors: Sequence[Tensor | None]) -> RNNInputs:
    """The inverse of `encode_inputs`. Any tensors that follow are left out."""
    config, flags, remaining = settings.config, settings.flags, iter(tensors)

    def take(count: int, is_present: int = True) -> list[Tensor]:
        taken = [x for x in islice(remaining, count if is_present else 0) if x is not None]
        if is_present and len(taken) < count:
            raise ValueError(f"seqext: too few tensors for mode {flags}, got {len(tensors)}")
        return taken

    return RNNInputs(
        config,
        input=take(1)[0],
        states=take(config.state_count, flags & _STATES),
        weights=take(len(config.weight_keys)),
        batch_sizes=take(1)[0] if flags & _BATCH_SIZES else None,
        lengths=take(1)[0] if flags & _LENGTHS else None,
        reset=take(1)[0] if flags & _RESET else None,
        dropout_masks=take(config.num_layers - 1, flags & _DROPOUT),
        recurrent_masks=take(config.num_layers, flags & _RECURRENT_MASK),
        zoneout_masks=take(config.num_layers * config.state_count, flags & _ZONEOUT_MASK),
        zoneout=settings.zoneout,
        state_grad_clip=settings.state_grad_clip,
        clips_initial_states=settings.clips_initial_states,
        return_all_states=settings.returns_all_states(),
    )


def group_frozen_weights(settings: OpSettings, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Returns the frozen op's tensors for each weight: a quantized matrix is followed by its
    scales, and then by any residuals, which are the only float16 tensors."""
    groups, index = [], settings.weights.start
    for _ in settings.config.weight_keys:
        if index >= len(tensors):
            raise ValueError(f"seqext: too few tensors for mode {settings.flags}, got {index}")
        stop = index + (1 if tensors[index].is_floating_point() else 2)
        stop += stop < len(tensors) and tensors[stop].dtype == torch.float16
        groups.append(list(tensors[index:stop]))
        index = stop
    return groups


def replace_frozen_weights(
    settings: OpSettings, tensors: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """Returns `forward`'s tensors, from the frozen op's and the unpacked `weights`."""
    start = settings.weights.start
    stop = start + sum(map(len, group_frozen_weights(settings, tensors)))
    return [*tensors[:start], *weights, *tensors[stop:]]


def encode_outputs(outputs: RNNOutputs) -> list[Tensor]:
    """The order is: the output, the final states, the lower layers' outputs, other histories."""
    if not outputs.histories:
        return list(outputs.final_states)
    *lower_outputs, output = outputs.histories[0]
    others = [x for layers in outputs.histories[1:] for x in layers]
    return [output, *outputs.final_states, *lower_outputs, *others]


def split_results[T](config: RNNConfig, results: Sequence[T]) -> tuple[Sequence[T], list[list[T]]]:
    """Splits forward's results, or their gradients, into the fields of `RNNOutputs`."""
    if config.is_single_step:
        return results, []
    start, layers = 1 + config.state_count, config.num_layers
    if len(results) == start:
        return results[1:], [[results[0]]]
    histories = [[*results[start : start + layers - 1], results[0]]]
    starts = range(start + layers - 1, len(results), layers)
    return results[1:start], histories + [list(results[i : i + layers]) for i in starts]


def decode_outputs(config: RNNConfig, results: Sequence[Tensor]) -> RNNOutputs:
    return RNNOutputs(*split_results(config, results))


def split_saved(settings: OpSettings, results: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Splits what forward returns under `get_save_flags` into its results, and what backward takes
    after forward's tensors: the lower layers' outputs, then each layer's saved activations."""
    config = settings.config
    start, layers = config.state_count + (not config.is_single_step), config.num_layers
    if settings.flags & _ALL_STATES:
        return results[:-layers], results[start : start + layers - 1] + results[-layers:]
    return results[:start], results[start:]


def join_saved(
    outputs: RNNOutputs, lower_outputs: list[Tensor], activations: list[Tensor]
) -> list[Tensor]:
    """The inverse of `split_saved`. `lower_outputs` is left out if `outputs` has them."""
    has_lower_outputs = bool(outputs.histories) and len(outputs.histories[0]) > 1
    return encode_outputs(outputs) + ([] if has_lower_outputs else lower_outputs) + activations


def get_saved_size(config: RNNConfig, sizes: LayerSizes) -> int:
    """Returns one token's count of saved activations. It is linear, so `sizes` may be symbolic."""
    flags = encode_config(config)
    fixed = native.get_saved_size(flags, 0, 0)
    per_unit = native.get_saved_size(flags, 1, 0) - fixed
    per_output = native.get_saved_size(flags, 0, 1) - fixed
    return fixed + per_unit * sizes.hidden_size + per_output * sizes.output_size


def encode_backward(
    settings: OpSettings, tensors: Sequence[Tensor], needs_grad: Sequence[bool], grad_outputs: Grads
) -> tuple[list[Tensor], int]:
    """Returns backward's tensors and flags. `tensors` are forward's, then what it saved."""
    config, flags, arguments = settings.config, settings.flags, list(tensors)
    flags |= _INPUT_GRAD * needs_grad[INPUT] | _STATE_GRAD * (True in needs_grad[settings.states])
    flags |= _WEIGHT_GRAD * (True in needs_grad[settings.weights])
    flags |= 0 if settings.clips_initial_states else _UNCLIPPED_INITIAL
    first_history = config.state_count + (not config.is_single_step)
    bit = 1 << _GIVEN_SHIFT + config.is_single_step
    for grad in grad_outputs[:first_history]:
        if grad is not None:
            arguments.append(grad)
            flags |= bit
        bit <<= 1
    # The op takes one state's history for all the layers or for none.
    for state in range(config.state_count if flags & _ALL_STATES else 0):
        stop = first_history + (state + 1) * config.num_layers - 1
        grads = grad_outputs[max(first_history, stop - config.num_layers) : stop]
        if given := [grad for grad in grads if grad is not None]:
            arguments += [torch.zeros_like(given[0]) if grad is None else grad for grad in grads]
            flags |= bit << state
    return arguments, flags


def decode_grad_groups(flags: int) -> tuple[bool, bool, bool]:
    """Returns whether backward returns the gradients of the input, the states and the weights."""
    return bool(flags & _INPUT_GRAD), bool(flags & _STATE_GRAD), bool(flags & _WEIGHT_GRAD)


def decode_input_grads(
    settings: OpSettings, flags: int, results: Sequence[Tensor], count: int
) -> list[Tensor | None]:
    """Aligns backward's results with the first `count` of forward's tensors."""
    grads: list[Tensor | None] = list(results) if flags & _INPUT_GRAD else [None, *results]
    if not flags & _STATE_GRAD:
        grads[1:1] = [None] * (settings.weights.start - 1)
    return grads + [None] * (count - len(grads))

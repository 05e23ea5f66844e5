"""`Layer`, the base of layers whose cell is written in Python."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from .._backends.tracing import record_fx_node
from .._codegen.declaration import get_step_owner
from .._codegen.pytree import map_leaves
from .._codegen.resolve import ResolvedCell, get_python_cell, resolve_cell
from .._core.autocast import is_autocast_active
from .._core.cells import Cell
from .._core.config import LayerSizes, RNNConfig, Shape, get_config
from .._core.options import EnabledOptions, check_options, check_rate
from .._dispatch.layouts import ForwardResult, Input, Lengths, State, run_layers
from .._runtime.torch_private import get_parameters, inline_or_eager
from .layers import FusedRNNBase
from .options_mixin import OptionsMixin, get_enabled_options


def check_heads(heads: object, hidden_size: int) -> int:
    if type(heads) is not int or heads < 1 or hidden_size % heads:
        raise ValueError(
            f"heads should be an integer that divides {hidden_size} units, got {heads!r}"
        )
    return heads


def check_recurrent_options(cell: Cell, options: EnabledOptions, heads: int) -> None:
    for name in () if cell.recurrent else ("recurrent_dropout", "weight_dropout", "heads"):
        if name in options or (name == "heads" and heads > 1):
            raise ValueError(
                f"{name} has no meaning for {cell.name}: its step never reads r, so it has no "
                "weight_hh"
            )


def get_parameter_shapes(
    config: RNNConfig, input_size: int, hidden_size: int, heads: int
) -> dict[str, Shape]:
    """Returns each parameter's shape by name, in the order of `parameters()`."""
    shapes: dict[str, Shape] = {}
    dense_shapes = config.get_weight_shapes(input_size, LayerSizes(hidden_size, hidden_size))
    for key, name, shape in zip(config.weight_keys, config.weight_names, dense_shapes, strict=True):
        if key.role == "vectors":
            suffix = name.removeprefix(key.role)
            shapes |= {vector + suffix: (hidden_size,) for vector in config.cell.vectors if vector}
        else:
            shapes[name] = (shape[0], hidden_size // heads) if key.role == "weight_hh" else shape
    return shapes


def join_parameters(
    config: RNNConfig,
    parameters: list[Tensor],
    hidden_size: int,
    heads: int,
    constants: Tensor | None = None,
) -> list[Tensor]:
    """The ops take a cell's vectors concatenated, with each of the step's `constants` as one more,
    and infer `heads` from weight_hh's shape."""
    count, weights, index, repeated = len(config.cell.vectors), [], 0, []
    if constants is not None:
        count -= constants.shape[0]
        repeated = [constants[:, None].expand(-1, hidden_size).flatten()]
    for role, _, _ in config.weight_keys:
        if role == "vectors":
            parts = parameters[index : index + count] + repeated
            weights.append(torch.cat(parts) if len(parts) > 1 else parts[0])
            index += count
            continue
        weight = parameters[index]
        if role == "weight_hh" and weight.shape[-1] * heads != hidden_size:
            shape = config.cell.gates * hidden_size, hidden_size // heads
            raise ValueError(
                f"seqext: weight_hh must have shape {shape}, got {tuple(weight.shape)}"
            )
        weights.append(weight)
        index += 1
    return weights


def run_custom_layers(
    resolved: ResolvedCell,
    config: RNNConfig,
    weights: list[Tensor],
    input: Input,
    hx: State,
    **options: Any,
) -> ForwardResult:
    """`run_layers`. The kernels read every tensor in one dtype, and a step's constants must not be
    rounded to 16 bits, so a step that has any runs in float32."""
    options["has_kernels"] = resolved.has_kernels
    data = input.data if isinstance(input, PackedSequence) else input
    if resolved.constants is None or data.dtype is torch.float64:
        return run_layers(config, weights, input, hx, **options)
    dtype, device_type = data.dtype, data.device.type
    if is_autocast_active(data):
        dtype = torch.get_autocast_dtype(device_type)
    elif dtype not in (torch.float16, torch.bfloat16):
        return run_layers(config, weights, input, hx, **options)
    weights, input, hx = _cast_floats((weights, input, hx), torch.float32)
    with torch.autocast(device_type, enabled=False):
        return _cast_floats(run_layers(config, weights, input, hx, **options), dtype)


def _cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda x: x.to(dtype) if x.is_floating_point() else x, tree, "hx")


class Layer(OptionsMixin):
    """A stack of recurrent layers, fused from a subclass's `step`.

    A subclass sets `gates`, and may set `states` and `vectors`. Its method `step(x, r, state, p)`
    returns the next states. `x` and `r` have each gate's input and recurrent projection, `state`
    the previous states, and `p` the vectors; all are `(batch, hidden_size)` or broadcast to that.

    The arguments, the call and the parameters are those of `seqext.GRU`. With `heads`, `weight_hh`
    is block-diagonal, and holds only its blocks.
    """

    gates: ClassVar[int] = 1
    states: ClassVar[tuple[str, ...]] = ("h",)
    vectors: ClassVar[tuple[str, ...]] = ()
    step: ClassVar[Any] = None
    recurrent: ClassVar[bool] = True  # only for a step that is an instance method
    mode = "Layer"  # torch.nn's layers have one, and `freeze` copies it

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        heads: int = 1,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        state_grad_clip: float | None = None,
        checkpoint_steps: int | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} should be a positive integer, got {size!r}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first = bool(bias), bool(batch_first)
        self.dropout, self.bidirectional = check_rate("dropout", dropout), bool(bidirectional)
        self.heads = check_heads(heads, hidden_size)
        options = check_options(
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
            state_grad_clip=state_grad_clip,
            checkpoint_steps=checkpoint_steps,
        )
        vars(self).update(options, _seqext_options=tuple(options))
        cell = self._get_initial_cell(torch.float64 if dtype is torch.float64 else torch.float32)
        check_recurrent_options(cell, options, heads)
        self._recurrent = cell.recurrent
        shapes = get_parameter_shapes(
            self._get_config_with(cell, options), input_size, hidden_size, heads
        )
        self._names = list(shapes)
        for name, shape in shapes.items():
            empty = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        self.reset_parameters()

    def _get_initial_cell(self, dtype: torch.dtype) -> Cell:
        """An instance method may read attributes that a subclass sets only after this constructor,
        so it isn't called yet, and `recurrent` says whether it reads r."""
        owner = get_step_owner(self)
        return get_python_cell(owner, dtype, self.recurrent if owner is self else None)

    def _get_config_with(self, cell: Cell, options: EnabledOptions) -> RNNConfig:
        if cell.recurrent is not self._recurrent:
            raise ValueError(
                f"seqext: {cell.name}.step {'now reads' if cell.recurrent else 'no longer reads'} "
                "r, so this layer has the wrong parameters. Construct it again, and if step is an "
                f"instance method, set `recurrent = {cell.recurrent}` in its class."
            )
        return get_config(
            cell,
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
            bias=self.bias,
            layer_norm="layer_norm" in options,
        )

    def flatten_parameters(self) -> None:
        """Has no effect; code written for torch.nn's layers calls it."""

    def forward(
        self,
        input: Input,
        hx: State = None,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        return_all_states: bool = False,
    ) -> ForwardResult:
        return self._run(input, hx, lengths, reset, return_all_states)  # where Dynamo can start

    forward.__doc__ = FusedRNNBase.forward.__doc__

    @inline_or_eager
    def _run(
        self,
        input: Input,
        hx: State,
        lengths: Lengths,
        reset: Tensor | None,
        return_all_states: bool,
    ) -> ForwardResult:
        if type(input) is not Tensor and isinstance(input, Proxy):
            return record_fx_node(self, input, hx, lengths, reset, return_all_states)
        data = input.data if isinstance(input, PackedSequence) else input
        if not isinstance(data, Tensor):
            raise TypeError(f"input should be a tensor, got {type(input).__name__}")
        resolved = resolve_cell(get_step_owner(self), data, self._recurrent)
        options = get_enabled_options(self) if self._seqext_options else {}
        config = self._get_config_with(resolved.cell, options)
        parameters = get_parameters(self, self._names)
        weights = join_parameters(
            config, parameters, self.hidden_size, self.heads, resolved.constants
        )
        try:
            return run_custom_layers(
                resolved,
                config,
                weights,
                input,
                hx,
                batch_first=self.batch_first,
                training=self.training,
                dropout=self.dropout,
                options=options,
                lengths=lengths,
                reset=reset,
                return_all_states=return_all_states,
            )
        except ValueError:
            if data.dim() < 2 or data.shape[-1] == self.input_size:
                raise
        raise ValueError(
            f"seqext: input should have {self.input_size} features, got shape {tuple(data.shape)}"
        )

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0.0}
        defaults |= {"bidirectional": False, "heads": 1}
        changed = [name for name, value in defaults.items() if getattr(self, name) != value]
        settings = "".join(f", {name}={getattr(self, name)}" for name in changed)
        return f"{self.input_size}, {self.hidden_size}{settings}{super().extra_repr()}"

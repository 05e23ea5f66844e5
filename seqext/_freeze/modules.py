"""The inference-only modules that `freeze` makes.

They inherit from the unfrozen modules for `isinstance` alone. So they go straight to nn.Module for
what torch's layers override to manage their weights.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .._core.autocast import is_autocast_active
from .._core.config import LayerSizes, RNNConfig, Shape
from .._dispatch.fast_path import ModuleLayout, make_fast_path, make_layout
from .._dispatch.layouts import ForwardResult, Input, Lengths, State, run_layers, run_step
from .._modules.cells import GRUCell, LSTMCell, RNNCell
from .._modules.layers import GRU, LSTM, RNN
from .._modules.options_mixin import get_enabled_options
from .._ops.encoding import decode_config, encode_config
from .._runtime.torch_private import BUFFER_DICT, get_buffers, inline_or_eager, is_tracing
from .panels import FORMAT_VERSION, PackedMatrix, pack, unpack, upgrade

# An empty entry in each state_dict. A model that isn't frozen shows it among the unexpected keys.
_NOTICE = "(frozen weights: load them into seqext's freeze(model))"
# An empty parameter in the original's dtype, for `next(module.parameters()).device` and the like.
_PLACEHOLDER = "placeholder"
_NO_EXPORT = (
    "seqext: TorchScript can't express a frozen module's packed weights. Export the model that it "
    "was frozen from, or use torch.export or ONNX export with dynamo=True."
)


def _get_buffer_names(name: str) -> list[str]:
    """Returns the name of each field of a `PackedMatrix`. For a vector, all are its own name."""
    return [name.replace("weight", field) for field in PackedMatrix._fields]


def _name_buffers(name: str, packed: PackedMatrix) -> dict[str, Tensor]:
    return {key: x for key, x in zip(_get_buffer_names(name), packed, strict=True) if x is not None}


def _has_residual(name: str) -> bool:
    return name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0")


def _get_layout(
    config: RNNConfig,
    names: tuple[str, ...],
    hidden_size: int,
    proj_size: int,
    batch_first: bool,
    options: object,
) -> ModuleLayout | None:
    sizes = hidden_size, proj_size or hidden_size
    return (
        None
        if options
        else make_layout(config, weight_names=names, batch_first=batch_first, frozen_sizes=sizes)
    )


_try_fast_path = make_fast_path(
    ("_config", "_names", "hidden_size", "proj_size", "batch_first", "_seqext_options"),
    _get_layout,
    BUFFER_DICT,
)


class Frozen(nn.Module):
    """Owns packed copies of a module's weights, as buffers."""

    _seqext_options: tuple[str, ...] = ()
    _seqext_is_frozen = True

    def __init__(
        self, source: Any, config: RNNConfig, weights: Mapping[str, Tensor], precision: str
    ) -> None:
        nn.Module.__init__(self)
        self.training = False
        self.precision = precision
        self.input_size: int = source.input_size
        self.hidden_size: int = source.hidden_size
        self.proj_size: int = getattr(source, "proj_size", 0)
        self.bias: bool = source.bias
        if isinstance(source, nn.RNN | nn.RNNCell):
            self.nonlinearity = source.nonlinearity
        self._config = config
        self._description = f"{type(source).__name__}({source.extra_repr()})"
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION, device="cpu"))
        for name in config.weight_names:
            for key, tensor in self._pack_weight(name, weights[name]).items():
                self.register_buffer(key, tensor)
        self._add_placeholder(weights[config.weight_names[0]].dtype)
        self._list_buffers()

    def _pack_weight(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        weight = weight.detach().to("cpu", copy=True)
        if weight.dim() != 2:
            return {name: weight.float()}
        return _name_buffers(name, pack(weight, self.precision, _has_residual(name)))

    def _add_placeholder(self, dtype: torch.dtype) -> None:
        empty = torch.empty(0, dtype=dtype, device="cpu")
        self.register_parameter(_PLACEHOLDER, nn.Parameter(empty, requires_grad=False))

    def _get_sizes(self) -> LayerSizes:
        return LayerSizes(self.hidden_size, self.proj_size or self.hidden_size)

    def _get_weight_shapes(self) -> dict[str, Shape]:
        shapes = self._config.get_weight_shapes(self.input_size, self._get_sizes())
        return dict(zip(self._config.weight_names, shapes, strict=True))

    def __getattr__(self, name: str) -> Any:
        """A `weight_*` attribute is a copy, which is unpacked when it is first read."""
        if not (name.startswith("weight_") and name in self._config.weight_names):
            return nn.Module.__getattr__(self, name)
        with torch.inference_mode(False):
            panels, *others = _get_buffer_names(name)
            packed = PackedMatrix(
                getattr(self, panels), *[getattr(self, key, None) for key in others]
            )
            weight = unpack(packed, *self._get_weight_shapes()[name]).to(
                getattr(self, _PLACEHOLDER).dtype
            )
        if not is_compiling():
            vars(self)[name] = weight
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("weight_") and name in self._config.weight_names:
            raise AttributeError(
                f"seqext: a frozen module would ignore a new {name}. Set it in the original model, "
                "and freeze that again."
            )
        nn.Module.__setattr__(self, name, value)

    def _list_buffers(self) -> None:
        """Stores the buffers' names in the op's order."""
        names = (
            key
            for name in self._config.weight_names
            for key in dict.fromkeys(_get_buffer_names(name))
        )
        self._names = tuple(key for key in names if hasattr(self, key))

    def __getstate__(self) -> dict[str, Any]:
        state = nn.Module.__getstate__(self)
        state = {key: value for key, value in state.items() if key not in self._config.weight_names}
        state["_seqext_options"] = self._seqext_options
        state["_mode"] = encode_config(state.pop("_config"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        config = decode_config(state.pop("_mode"))
        if "_layers" in state:  # format version 1, whose flags are those of one layer
            config = config.replace(num_layers=len(state.pop("_layers")))
        options = ("zoneout",) if state.get("zoneout") else ()  # before they were listed
        state = {"_config": config, "_seqext_options": options, **state}
        nn.Module.__setstate__(self, state)
        if type(self) in (FrozenLayers, FrozenCell):  # as the first pickles have it
            name = self._config.cell.name.partition("_")[0] + "Cell" * self._config.is_single_step
            self.__class__ = FROZEN_CLASSES.get(name, type(self))
        if not hasattr(self, _PLACEHOLDER):
            self._add_placeholder(torch.float32)
        for name, tensor in self._upgrade_buffers(dict(self.named_buffers()), "").items():
            self.register_buffer(name, tensor)
        self._list_buffers()

    def _upgrade_buffers(self, stored: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Returns the tensors that replace those of an earlier format."""
        version = stored.get(prefix + "format_version")
        if version is None or version.is_meta or int(version) == FORMAT_VERSION:
            return {}
        if int(version) not in range(1, FORMAT_VERSION):
            raise RuntimeError(
                f"seqext: these frozen weights have format version {int(version)}, and this "
                f"release reads versions up to {FORMAT_VERSION}. Upgrade seqext."
            )
        changed = {prefix + "format_version": torch.full_like(version, FORMAT_VERSION)}
        for name, shape in self._get_weight_shapes().items():
            panels, scale, _ = (stored.get(prefix + key) for key in _get_buffer_names(name))
            if len(shape) == 2 and panels is not None and scale is not None:
                old = PackedMatrix(panels, scale)
                new = _name_buffers(name, upgrade(old, int(version), shape[1], _has_residual(name)))
                changed |= {prefix + key: tensor for key, tensor in new.items()}
        return changed

    def _check_input(self, input: Tensor) -> None:
        if is_tracing():
            raise NotImplementedError(_NO_EXPORT)
        if not input.is_cpu:
            raise ValueError(
                f"seqext: a frozen module runs on the CPU, and its input is on {input.device}. "
                "Move the input with .cpu(), or use the original model on that device."
            )
        if not input.dim() or input.shape[-1] != self.input_size:
            raise ValueError(
                f"seqext: input should have {self.input_size} features, "
                f"got shape {tuple(input.shape)}"
            )

    def __prepare_scriptable__(self) -> nn.Module:
        raise NotImplementedError(_NO_EXPORT)

    def train(self, mode: bool = True) -> Self:
        """A frozen module is always in eval mode."""
        return nn.Module.train(self, False)

    def extra_repr(self) -> str:
        return f"{self._description}, precision={self.precision}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, dtype=torch.float32, device="cpu"))
        if not probe.is_cpu or probe.dtype != torch.float32:
            raise RuntimeError(
                f"seqext: a frozen module's weights are packed for the CPU, and can't become "
                f"{probe.dtype} on {probe.device}. Move or cast the original model instead."
            )
        return nn.Module._apply(self, fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + _NOTICE] = torch.empty(0, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + _PLACEHOLDER]

    def _pack_unfrozen_weights(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Makes the checkpoint of a model that isn't frozen into that of its frozen copy."""
        state_dict[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        for name, shape in self._get_weight_shapes().items():
            weight = state_dict.pop(prefix + name, None)
            if weight is None and not self.bias and name.startswith("bias"):  # a cell's zeros
                weight = getattr(self, name)
            if weight is None:
                continue
            if weight.shape != shape:
                raise RuntimeError(
                    f"seqext: size mismatch for {prefix}{name}: the checkpoint has "
                    f"{tuple(weight.shape)}, and this module {shape}"
                )
            state_dict.update({prefix + k: x for k, x in self._pack_weight(name, weight).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        state_dict.pop(prefix + _NOTICE, None)
        state_dict[prefix + _PLACEHOLDER] = getattr(self, _PLACEHOLDER)
        for name in self._config.weight_names:
            vars(self).pop(name, None)  # an unpacked copy
        if prefix + self._config.weight_names[0] in state_dict:
            self._pack_unfrozen_weights(state_dict, prefix)
        state_dict.update(
            self._upgrade_buffers(state_dict, prefix)
        )  # torch has made this copy for us
        for name, buffer in self.named_buffers():
            stored = state_dict.get(prefix + name)
            if name.startswith("panels") and stored is not None and stored.dtype != buffer.dtype:
                raise RuntimeError(
                    f"seqext: {prefix}{name} is stored as {stored.dtype}, and this module has "
                    f"{buffer.dtype}. Load it into a model frozen with the same precision."
                )
        super()._load_from_state_dict(state_dict, prefix, *args)


class FrozenLayers(Frozen):
    """A frozen LSTM, GRU or RNN."""

    def __init__(
        self, source: Any, config: RNNConfig, weights: Mapping[str, Tensor], precision: str
    ) -> None:
        super().__init__(source, config, weights, precision)
        self.mode: str = source.mode
        self.num_layers: int = source.num_layers
        self.bidirectional: bool = source.bidirectional
        self.batch_first: bool = source.batch_first
        self.dropout = 0.0
        if zoneout := get_enabled_options(source).get("zoneout"):
            self.zoneout, self._seqext_options = zoneout, ("zoneout",)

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
        if (
            lengths is None
            and reset is None
            and return_all_states is False
            and not is_dynamo_compiling()
        ):
            result = _try_fast_path(self, input, hx)
            if result is not None:
                return result
        return self._run(input, hx, lengths, reset, return_all_states)  # where Dynamo can start

    @inline_or_eager
    def _run(
        self,
        input: Input,
        hx: State,
        lengths: Lengths,
        reset: Tensor | None,
        return_all_states: bool,
    ) -> ForwardResult:
        options = get_enabled_options(self) if self._seqext_options else {}
        weights = get_buffers(self, self._names)
        self._check_input(data := input.data if isinstance(input, PackedSequence) else input)
        if is_autocast_active(data):  # which would reject stacking states of the other 16-bit dtype
            with torch.autocast("cpu", enabled=False):
                return self._run(input, hx, lengths, reset, return_all_states)
        return run_layers(
            self._config,
            weights,
            input,
            hx,
            batch_first=self.batch_first,
            training=False,
            dropout=0.0,
            options=options,
            lengths=lengths,
            reset=reset,
            return_all_states=return_all_states,
            frozen_sizes=self._get_sizes(),
        )


class FrozenCell(Frozen):
    """A frozen LSTMCell, GRUCell or RNNCell."""

    def forward(self, input: Tensor, hx: State = None) -> ForwardResult:
        result = None if is_dynamo_compiling() else _try_fast_path(self, input, hx)
        return self._run(input, hx) if result is None else result

    @inline_or_eager
    def _run(self, input: Tensor, hx: State) -> ForwardResult:
        weights = get_buffers(self, self._names)
        self._check_input(input)
        return run_step(self._config, weights, input, hx, self._get_sizes())


class FrozenLSTM(FrozenLayers, LSTM):  # type: ignore[misc]
    pass


class FrozenGRU(FrozenLayers, GRU):  # type: ignore[misc]
    pass


class FrozenRNN(FrozenLayers, RNN):  # type: ignore[misc]
    pass


class FrozenLSTMCell(FrozenCell, LSTMCell):  # type: ignore[misc]
    pass


class FrozenGRUCell(FrozenCell, GRUCell):  # type: ignore[misc]
    pass


class FrozenRNNCell(FrozenCell, RNNCell):  # type: ignore[misc]
    pass


# By the name of the unfrozen module.
FROZEN_CLASSES: dict[str, type[Frozen]] = {
    cls.__name__.removeprefix("Frozen"): cls
    for cls in (FrozenLSTM, FrozenGRU, FrozenRNN, FrozenLSTMCell, FrozenGRUCell, FrozenRNNCell)
}

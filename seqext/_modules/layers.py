"""LSTM, GRU and RNN."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.types import Device

from .._backends.amx import HAS_AMX
from .._backends.tracing import ignore_tracer_warnings, record_fx_node
from .._core.cells import CELLS
from .._core.config import RNNConfig, get_config
from .._core.options import LayerOptions, check_options
from .._dispatch.errors import check_safe_for_torch, is_bad_argument
from .._dispatch.fast_path import ModuleLayout, make_fast_path, make_layout
from .._dispatch.layouts import ForwardResult, Input, Lengths, State, run_layers
from .._runtime.torch_private import (
    FLAT_WEIGHT_LISTS,
    PARAMETER_DICT,
    get_layer_weights,
    inline_or_eager,
    is_expanded_weight,
    is_tracing,
)
from .options_mixin import OptionsMixin, get_enabled_options


def get_layer_config(module: nn.RNNBase, layer_norm: bool = False) -> RNNConfig:
    """Takes a module of seqext's or of torch's."""
    return get_config(
        CELLS[module.mode],
        num_layers=module.num_layers,
        bidirectional=module.bidirectional,
        bias=module.bias,
        has_projection=module.proj_size > 0,
        layer_norm=layer_norm,
    )


_LAYOUT_ATTRIBUTES = (
    *("mode", "num_layers", "bidirectional", "bias", "proj_size"),
    *("batch_first", "dropout", "training", "_seqext_options"),
)


def _get_layout(*values: object) -> ModuleLayout | None:
    module: Any = SimpleNamespace(**dict(zip(_LAYOUT_ATTRIBUTES, values, strict=True)))
    if None in values[:-1] or module._seqext_options or (module.dropout and module.training):
        return None
    return make_layout(get_layer_config(module), batch_first=module.batch_first)


_try_fast_path = make_fast_path(_LAYOUT_ATTRIBUTES, _get_layout, PARAMETER_DICT, FLAT_WEIGHT_LISTS)


def _try_fast_path_with_amx(module: nn.Module, input: object, hx: object) -> ForwardResult:
    """Leaves bfloat16 to the selection, which may prefer torch's kernel."""
    is_bfloat16 = isinstance(input, Tensor) and input.dtype is torch.bfloat16
    return None if is_bfloat16 else _try_fast_path(module, input, hx)


try_layer_fast_path = _try_fast_path_with_amx if HAS_AMX else _try_fast_path


class FusedRNNBase(OptionsMixin, nn.RNNBase):
    """What the three modules add to torch's. It keeps nothing that is derived from the weights."""

    def __init__(self, options: LayerOptions, /, *args: Any, **kwargs: Any) -> None:
        """Takes seqext's options, then torch's arguments."""
        enabled_options = check_options(**options)
        super().__init__(*args, **kwargs)
        self._register_options(enabled_options, self.get_parameter("weight_hh_l0"))

    def _get_config(self) -> RNNConfig:
        return get_layer_config(self, "layer_norm" in get_enabled_options(self))

    def forward(
        self,
        input: Input,
        hx: State = None,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        return_all_states: bool = False,
    ) -> ForwardResult:
        """Runs the stack over a batch of sequences.

        Below, `D` is 2 if bidirectional and otherwise 1, and `size` is `proj_size` for an LSTM's h
        if that is set and otherwise `hidden_size`. `batch_first` swaps `seq_len` and `batch` in
        `input`, `reset` and `output`. Unbatched input has no `batch` dimension anywhere.

        Args:
            input: `(seq_len, batch, input_size)`, or a `PackedSequence`.
            hx: The initial state, `(D * num_layers, batch, size)`; an LSTM takes the tuple
                `(h_0, c_0)`. Defaults to zeros.
            lengths: `(batch,)` integers, for padded input. Beyond its length a row's output is zero
                and its state stays as it is.
            reset: `(seq_len, batch)` bools. Where true, the state is zeroed before that step.
            return_all_states: Also return every state at every step.

        Returns:
            `output`, `(seq_len, batch, D * size)`, and the final state, shaped like `hx`. With
            `return_all_states`, also each state as `(D * num_layers, seq_len, batch, size)`.
        """
        if (
            lengths is None
            and reset is None
            and return_all_states is False
            and not is_dynamo_compiling()
        ):
            result = try_layer_fast_path(self, input, hx)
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
        if type(input) is not Tensor and isinstance(input, Proxy):
            return record_fx_node(self, input, hx, lengths, reset, return_all_states)
        if return_all_states is not False and is_tracing():
            with ignore_tracer_warnings():  # the legacy ONNX exporter makes a tensor of a default
                return_all_states = bool(return_all_states)
        options = get_enabled_options(self) if self._seqext_options else {}
        config = get_layer_config(self, "layer_norm" in options)
        weights = get_layer_weights(self, config.weight_names)
        is_torch_call = lengths is None and reset is None and not (options or return_all_states)
        try:
            return run_layers(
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
        except Exception as error:
            if not is_bad_argument(error):
                raise
            original_error = error
        try:
            if is_torch_call and any(map(is_expanded_weight, weights)):
                return super().forward(input, hx)
            check_safe_for_torch(self, config, weights, input, hx)
            super().forward(input, hx)
            raise original_error
        finally:
            del original_error  # whose traceback holds this frame


_DOCSTRING = """`torch.nn.{0}` on fused kernels, with the same arguments, parameters and results.

Checkpoints load in either direction. `forward` gives the shapes, and the options of a call.

Args:
    input_size, hidden_size, num_layers, {1}bias, batch_first, dropout, bidirectional,
        {2}device, dtype: As in `torch.nn.{0}`.
    recurrent_dropout: Dropout on h before `weight_hh`, with one mask for all the steps.
    weight_dropout: Dropout on `weight_hh` itself, with one mask for each call.
    zoneout: The probability that a unit keeps its previous state at a step. Eval mode uses the
        expectation.
    layer_norm: Normalize the input and recurrent projections{3}. Adds the `ln_*` parameters.
    state_grad_clip: Clamp each state's gradient to this magnitude at every step.
    checkpoint_steps: Save the states only once in this many steps, and recompute each chunk of
        steps in backward.

Example:
    >>> layer = seqext.{0}(10, 20, num_layers=2)
    >>> output, state = layer(torch.randn(5, 3, 10), lengths=[5, 2, 4])
    >>> output.shape
    torch.Size([5, 3, 20])
"""


class LSTM(FusedRNNBase, nn.LSTM):  # type: ignore[misc]
    __doc__ = _DOCSTRING.format("LSTM", "", "proj_size, ", ", and c")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        state_grad_clip: float | None = None,
        checkpoint_steps: int | None = None,
    ) -> None:
        options = LayerOptions(
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
            state_grad_clip=state_grad_clip,
            checkpoint_steps=checkpoint_steps,
        )
        sizes = input_size, hidden_size, num_layers
        layout = bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(options, *sizes, *layout, device=device, dtype=dtype)


class GRU(FusedRNNBase, nn.GRU):  # type: ignore[misc]
    __doc__ = _DOCSTRING.format("GRU", "", "", "")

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
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        state_grad_clip: float | None = None,
        checkpoint_steps: int | None = None,
        **kwargs: object,  # torch has its own message for proj_size
    ) -> None:
        options = LayerOptions(
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
            state_grad_clip=state_grad_clip,
            checkpoint_steps=checkpoint_steps,
        )
        sizes = input_size, hidden_size, num_layers
        layout = bias, batch_first, dropout, bidirectional
        super().__init__(options, *sizes, *layout, device=device, dtype=dtype, **kwargs)


class RNN(FusedRNNBase, nn.RNN):  # type: ignore[misc]
    __doc__ = _DOCSTRING.format("RNN", "nonlinearity, ", "", "")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        state_grad_clip: float | None = None,
        checkpoint_steps: int | None = None,
        **kwargs: object,  # torch has its own message for proj_size
    ) -> None:
        options = LayerOptions(
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
            state_grad_clip=state_grad_clip,
            checkpoint_steps=checkpoint_steps,
        )
        sizes = input_size, hidden_size, num_layers, nonlinearity
        layout = bias, batch_first, dropout, bidirectional
        super().__init__(options, *sizes, *layout, device=device, dtype=dtype, **kwargs)

"""LSTMCell, GRUCell and RNNCell: a layer of one step."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.types import Device

from .._backends.tracing import record_fx_node
from .._core.cells import CELLS
from .._core.config import RNNConfig, get_config
from .._core.options import check_options
from .._dispatch.errors import is_bad_argument
from .._dispatch.fast_path import FastPath, ModuleLayout, make_fast_path, make_layout
from .._dispatch.layouts import ForwardResult, State, run_step
from .._runtime.torch_private import PARAMETER_DICT, get_parameters, inline_or_eager
from .options_mixin import OptionsMixin, get_enabled_options

_LSTM, _GRU, _TANH, _RELU = (
    get_config(CELLS[name], is_single_step=True) for name in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
)


def get_cell_config(module: nn.RNNCellBase) -> RNNConfig:
    """Takes a module of seqext's or of torch's. The result has biases, and no layer norm."""
    if not isinstance(module, nn.RNNCell):
        return _LSTM if isinstance(module, nn.LSTMCell) else _GRU
    if module.nonlinearity not in ("tanh", "relu"):
        raise RuntimeError(f"Unknown nonlinearity: {module.nonlinearity}")
    return _TANH if module.nonlinearity == "tanh" else _RELU


def _make_cell_fast_path(configs: dict[str | None, RNNConfig]) -> FastPath:
    """`configs` is by nonlinearity, which only an RNNCell has."""

    def get_layout(nonlinearity: str | None, bias: bool, options: object) -> ModuleLayout | None:
        if options or nonlinearity not in configs:
            return None
        absent_names = () if bias else ("bias_ih", "bias_hh")
        return make_layout(configs[nonlinearity].replace(bias=bias), absent_names=absent_names)

    return make_fast_path(("nonlinearity", "bias", "_seqext_options"), get_layout, PARAMETER_DICT)


CELL_FAST_PATHS: dict[Any, FastPath] = {
    nn.LSTMCell: _make_cell_fast_path({None: _LSTM}),
    nn.GRUCell: _make_cell_fast_path({None: _GRU}),
    nn.RNNCell: _make_cell_fast_path({"tanh": _TANH, "relu": _RELU}),
}


class FusedCellBase(OptionsMixin, nn.RNNCellBase):
    """What the three cells add to torch's."""

    _seqext_fast_path: ClassVar[Callable[..., ForwardResult]]

    def __init__(self, *args: Any, layer_norm: bool = False) -> None:
        options = check_options(layer_norm=layer_norm)
        super().__init__(*args)
        self._register_options(options, self.weight_hh)

    def _get_config(self) -> RNNConfig:
        return get_cell_config(self).replace(layer_norm=bool(get_enabled_options(self)))

    def forward(self, input: Tensor, hx: State = None) -> ForwardResult:
        """Runs one step. Unbatched input has no `batch` dimension anywhere.

        Args:
            input: `(batch, input_size)`.
            hx: The state, `(batch, hidden_size)`; an LSTMCell takes the tuple `(h, c)`. Defaults to
                zeros.

        Returns:
            The next state, shaped like `hx`.
        """
        result = None if is_dynamo_compiling() else type(self)._seqext_fast_path(self, input, hx)
        return self._run(input, hx) if result is None else result

    @inline_or_eager
    def _run(self, input: Tensor, hx: State) -> ForwardResult:
        if type(input) is not Tensor and isinstance(input, Proxy):
            return record_fx_node(self, input, hx)
        config = self._get_config() if self._seqext_options else get_cell_config(self)
        weights = get_parameters(self, config.weight_names)
        if weights[2] is None or weights[3] is None:  # the ops take both biases or neither
            bias = weights[3] if weights[2] is None else weights[2]
            if bias is None:
                config, weights = config.replace(bias=False), weights[:2] + weights[4:]
            weights = [bias * 0 if weight is None else weight for weight in weights]
        try:
            return run_step(config, weights, input, hx)
        except Exception as error:
            if not is_bad_argument(error):
                raise
            original_error = error
        try:
            super().forward(input, hx)
            raise original_error
        finally:
            del original_error  # whose traceback holds this frame


_DOCSTRING = """`torch.nn.{0}` on fused kernels, with the same arguments, parameters and results.

`layer_norm=True` normalizes as in `seqext.{1}`, and adds the `ln_*` parameters. `forward` gives the
shapes.
"""


class LSTMCell(FusedCellBase, nn.LSTMCell):  # type: ignore[misc]
    __doc__ = _DOCSTRING.format("LSTMCell", "LSTM")
    _seqext_fast_path = staticmethod(CELL_FAST_PATHS[nn.LSTMCell])

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype, layer_norm=layer_norm)


class GRUCell(FusedCellBase, nn.GRUCell):  # type: ignore[misc]
    __doc__ = _DOCSTRING.format("GRUCell", "GRU")
    _seqext_fast_path = staticmethod(CELL_FAST_PATHS[nn.GRUCell])

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype, layer_norm=layer_norm)


class RNNCell(FusedCellBase, nn.RNNCell):  # type: ignore[misc]
    __doc__ = _DOCSTRING.format("RNNCell", "RNN")
    _seqext_fast_path = staticmethod(CELL_FAST_PATHS[nn.RNNCell])

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            input_size, hidden_size, bias, nonlinearity, device, dtype, layer_norm=layer_norm
        )

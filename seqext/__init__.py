"""Fused LSTM, GRU and RNN kernels behind drop-in replacements for torch.nn's modules."""

from ._runtime import affinity

# isort: split
from . import _serialization, functional
from ._dispatch import stack_op
from ._freeze.freeze import freeze
from ._modules.builtin_cells import SLSTM, IndRNN, LiGRU, MinGRU
from ._modules.cells import GRUCell, LSTMCell, RNNCell
from ._modules.custom import Layer
from ._modules.layers import GRU, LSTM, RNN
from ._ops import fake, flops
from ._patch.convert import convert, revert
from ._patch.enable import disable, enable
from ._program.compile_step import CompiledStep, compile_step
from ._program.unroll import unroll
from ._runtime.native import build_info
from ._runtime.version import __version__

_serialization.register_stored_names()
flops.register_flop_formulas()
del affinity, fake, flops, stack_op

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SLSTM",
    "CompiledStep",
    "GRUCell",
    "IndRNN",
    "LSTMCell",
    "Layer",
    "LiGRU",
    "MinGRU",
    "RNNCell",
    "__version__",
    "build_info",
    "compile_step",
    "convert",
    "disable",
    "enable",
    "freeze",
    "functional",
    "revert",
    "unroll",
]

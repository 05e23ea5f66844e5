"""Each type of cell: its constants, its step in plain torch, and its names elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Sequence[Tensor]
# From the input and recurrent projections by gate, the states and the vectors, to the new states.
Step = Callable[[Tensors, Tensors, Tensors, Tensors], Tensors]


@dataclass(frozen=True, eq=False)
class Cell:
    name: str  # in csrc/cells, and torch's `mode`; or of a user's class
    gates: int
    states: tuple[str, ...]  # the first is the output, and is what weight_hh multiplies
    step: Step
    # h from the projections and the second state, where layer norm or a projection may follow that.
    output: Callable[[Tensors, Tensors, Tensor], Tensor] | None = None
    torch_op: str | None = None
    # ONNX's operator, torch's gates in its order, and one direction's activations.
    onnx_node: tuple[str, tuple[int, ...], tuple[str, ...]] | None = None
    vectors: tuple[str, ...] = ()  # learned, one value for each unit
    recurrent: bool = True  # whether the step reads the recurrent projection
    slot: int | None = None  # of a custom cell, in the table of csrc/binding/cells.h


def _compute_lstm_output(x: Tensors, r: Tensors, c: Tensor) -> Tensor:
    return (x[3] + r[3]).sigmoid() * c.tanh()


def _step_lstm(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    c = (x[1] + r[1]).sigmoid() * state[1] + (x[0] + r[0]).sigmoid() * (x[2] + r[2]).tanh()
    return _compute_lstm_output(x, r, c), c


def _step_gru(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    z = (x[1] + r[1]).sigmoid()
    return (z * state[0] + (1 - z) * (x[2] + (x[0] + r[0]).sigmoid() * r[2]).tanh(),)


def _step_tanh(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    return ((x[0] + r[0]).tanh(),)


def _step_relu(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    return ((x[0] + r[0]).relu(),)


# csrc/cells/generated.h is written from the next four.
def _step_slstm(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    _, c, n, m = state
    log_i, log_f = x[0] + r[0], m + F.logsigmoid(x[1] + r[1])
    # The stabilizer m keeps both exponents at or below 0. An empty memory has no scale to keep.
    m = torch.where(n == 0, log_i, torch.maximum(log_i, log_f))
    i, f = (log_i - m).exp(), (log_f - m).clamp(max=0).exp()
    c, n = f * c + i * (x[2] + r[2]).tanh(), f * n + i
    return (x[3] + r[3]).sigmoid() * (c / n), c, n, m


def _step_ligru(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    z = (x[1] + r[1]).sigmoid()
    return (z * state[0] + (1 - z) * (x[0] + r[0]).relu(),)


def _step_indrnn(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    return ((x[0] + p[0] * state[0]).relu(),)


def _step_mingru(x: Tensors, r: Tensors, state: Tensors, p: Tensors) -> Tensors:
    z = x[1].sigmoid()
    return ((1 - z) * state[0] + z * torch.where(x[0] >= 0, x[0] + 0.5, x[0].sigmoid()),)


CELLS = {
    cell.name: cell
    for cell in (
        Cell(
            "LSTM",
            4,
            ("h", "c"),
            _step_lstm,
            _compute_lstm_output,
            "lstm",
            ("LSTM", (0, 3, 1, 2), ()),
        ),
        Cell("GRU", 3, ("h",), _step_gru, None, "gru", ("GRU", (1, 0, 2), ())),
        Cell("RNN_TANH", 1, ("h",), _step_tanh, None, "rnn_tanh", ("RNN", (0,), ("Tanh",))),
        Cell("RNN_RELU", 1, ("h",), _step_relu, None, "rnn_relu", ("RNN", (0,), ("Relu",))),
        Cell("SLSTM", 4, ("h", "c", "n", "m"), _step_slstm),
        Cell("LiGRU", 2, ("h",), _step_ligru),
        Cell("IndRNN", 1, ("h",), _step_indrnn, vectors=("u",), recurrent=False),
        Cell("MinGRU", 2, ("h",), _step_mingru, recurrent=False),
    )
}

NO_SLOT = -1  # of a custom cell that can't be compiled
# The custom cells in this process, by slot.
CUSTOM_CELLS: dict[int, Cell] = {}

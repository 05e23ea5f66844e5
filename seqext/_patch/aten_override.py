"""From the arguments of aten's recurrent ops to `RNNInputs`, for `enable`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import DispatchKeySet, Tensor

from .._core.cells import CELLS, Cell
from .._core.config import get_config
from .._core.inputs import RNNInputs, RNNOutputs
from .._dispatch.layouts import State
from .profiling import CallDescription, describe_layer

_PYTHON_KEY = torch.DispatchKey.Python  # a dispatch mode is on, or a tensor has its own dispatch
_WRONG_COUNT = "the weights or states are not those of such a layer"

type Outcome = Tensor | Sequence[Tensor] | str
type TryRun = Callable[[RNNInputs, float, bool], RNNOutputs | str]  # a function of `fused_call`


class AtenOp(NamedTuple):
    overload: Any
    cell: Cell
    form: str  # "dense", "packed" or "cell"
    # Takes a `TryRun`, the dispatch keys, then the op's arguments. Returns the op's results, or a
    # string that says why the call is left to torch's kernel.
    try_call: Callable[..., Outcome]

    def describe_call(self, *args: Any) -> CallDescription:
        """Takes the arguments of a call that succeeded."""
        x, notes = args[0], []
        name = self.cell.name.removesuffix("_TANH").removesuffix("_RELU")
        if self.form == "cell":
            name, weight, batch_size, seq_len = name + "Cell", args[2], x.shape[0], 1
        else:
            weights, _, layers, _, _, bidirectional = args[2 + (self.form == "packed") :][:6]
            weight = weights[0]
            if self.form == "packed":
                batch_size, seq_len = int(args[1][0]), len(args[1])
            else:
                batch_size, seq_len = x.shape[:2] if args[-1] else x.shape[1::-1]
            notes = [f"{layers} layers"] * (layers > 1) + ["bidirectional"] * bidirectional
            notes += ["packed"] * (self.form == "packed")
        notes += ["relu"] * self.cell.name.endswith("RELU")
        layer = describe_layer(name, x, weight.shape[0] // self.cell.gates, notes)
        return CallDescription(layer, batch_size, seq_len)


def _make_ops(cell: Cell) -> list[AtenOp]:
    count = len(cell.states)
    with_bias, without_bias = (get_config(cell, bias=b, is_single_step=True) for b in (True, False))

    def try_step(
        try_run: TryRun,
        keys: DispatchKeySet,
        x: Tensor,
        hx: State,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Outcome:
        states = (hx,) if count == 1 else hx
        if len(states) != count:
            return _WRONG_COUNT
        if b_ih is not None and b_hh is not None:
            inputs = RNNInputs(with_bias, x, states, (w_ih, w_hh, b_ih, b_hh))
        elif b_ih is b_hh:
            inputs = RNNInputs(without_bias, x, states, (w_ih, w_hh))
        else:
            return "the kernels take both biases or neither"
        outputs = try_run(inputs, 0.0, keys.has(_PYTHON_KEY))
        if isinstance(outputs, str):
            return outputs
        return outputs.final_states[0] if count == 1 else outputs.final_states

    def try_layers(
        try_run: TryRun,
        keys: DispatchKeySet,
        x: Tensor,
        hx: State,
        weights: list[Tensor],
        bias: bool,
        num_layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool = False,
        *,
        batch_sizes: Tensor | None = None,
    ) -> Outcome:
        states, stacked = (hx,) if count == 1 else hx, num_layers * (1 + bidirectional)
        projections = len(weights) - stacked * (2 + 2 * bias)
        if num_layers < 1 or len(states) != count or projections not in (0, stacked * (count > 1)):
            return _WRONG_COUNT
        config = get_config(
            cell,
            num_layers=num_layers,
            bidirectional=bidirectional,
            bias=bias,
            has_projection=projections > 0,
        )
        if batch_first and x.dim() == 3:
            x = x.transpose(0, 1)
        inputs = RNNInputs(config, x, states, weights, batch_sizes=batch_sizes, training=training)
        dropout = dropout if training and num_layers > 1 else 0.0
        outputs = try_run(inputs, dropout, keys.has(_PYTHON_KEY))
        if isinstance(outputs, str):
            return outputs
        output = outputs.get_output()
        return output.transpose(0, 1) if batch_first else output, *outputs.final_states

    def try_packed(
        try_run: TryRun, keys: DispatchKeySet, x: Tensor, batch_sizes: Tensor, *rest: Any
    ) -> Outcome:
        return try_layers(try_run, keys, x, *rest, batch_sizes=batch_sizes)

    packet = getattr(torch.ops.aten, f"{cell.torch_op}")
    return [
        AtenOp(packet.input, cell, "dense", try_layers),
        AtenOp(packet.data, cell, "packed", try_packed),
        AtenOp(getattr(torch.ops.aten, f"{cell.torch_op}_cell").default, cell, "cell", try_step),
    ]


OPS = [op for cell in CELLS.values() if cell.torch_op for op in _make_ops(cell)]

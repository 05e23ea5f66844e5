"""Models with every eval-mode option and cell, for the tests of exporters and their runtimes."""

from dataclasses import dataclass, field

import pytest
import torch
from cells_support import Peephole
from support import as_hx, flatten
from torch import nn
from torch.export import Dim

import seqext

STACK = {"num_layers": 2, "bidirectional": True}
EVAL_OPTIONS = {"layer_norm": True, "zoneout": 0.2, "state_grad_clip": 0.1}
CALL_OPTIONS = ("lengths", "reset", "return_all_states")


class LeakyLayer(seqext.Layer):
    """Its step reads a buffer and a number from the module."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = 1.5
        self.register_buffer("leak", torch.tensor(0.25))

    def step(self, x, r, state, p):
        return (self.leak * state[0] + (self.gain * (x[0] + r[0])).tanh(),)


@dataclass
class Scenario:
    layer_class: type
    arguments: dict = field(default_factory=dict)
    call_options: tuple = ()
    precision: str | None = None  # to freeze it with
    input_size: int = 5
    hidden_size: int = 6
    is_slow: bool = True

    def make_model(self):
        torch.manual_seed(1)
        layer = self.layer_class(self.input_size, self.hidden_size, **self.arguments)
        for name, parameter in layer.named_parameters():  # none is left at 0, or at 1
            parameter.data.uniform_(-1, 1).mul_(self.hidden_size**-0.5).add_("ln_gain" in name)
        model = FlatModel(layer, self.call_options).eval()
        return seqext.freeze(model, precision=self.precision) if self.precision else model

    def make_inputs(self, seq_len, batch_size):
        """Returns the input, the states, then any lengths and resets. The padding holds NaN."""
        get = self.arguments.get
        x, options = torch.randn(seq_len, batch_size, self.input_size), []
        state_count = len(getattr(self.layer_class, "states", "h")) + (
            self.layer_class is seqext.LSTM
        )
        sizes = [get("proj_size", self.hidden_size)] + [self.hidden_size] * (state_count - 1)
        leading = get("num_layers", 1) * (1 + get("bidirectional", False)), batch_size
        if "lengths" in self.call_options:
            options.append((torch.arange(batch_size) * (seq_len - 1) + 1) % (seq_len + 1))
            options[0][-1] = 0
            x[torch.arange(seq_len)[:, None] >= options[0]] = torch.nan
        if "reset" in self.call_options:
            options.append(torch.rand(seq_len, batch_size) < 0.3)
        return x, *[torch.rand(*leading, size) + 0.5 for size in sizes], *options

    def make_dynamic_shapes(self, has_dynamic_length=True):
        """The batch size is always dynamic."""
        tokens = {0: Dim.DYNAMIC if has_dynamic_length else Dim.STATIC, 1: Dim.DYNAMIC}
        shapes = {1: {0: Dim.DYNAMIC}, 2: tokens, 3: {1: Dim.DYNAMIC}}
        return ((tokens, *[shapes[x.dim()] for x in self.make_inputs(2, 2)[1:]]),)

    def compute_expected(self, model, inputs):
        """Runs the kernels. An exported frozen module multiplies its stored weights in float32."""
        if self.precision not in (None, "float32"):
            frozen, model = model, Scenario(**vars(self) | {"precision": None}).make_model()
            for name, parameter in model.layer.named_parameters():
                parameter.data = getattr(frozen.layer, name)
        with torch.no_grad():
            return list(model(*inputs))


class FlatModel(nn.Module):
    """Takes and returns plain tensors."""

    def __init__(self, layer, call_options):
        super().__init__()
        self.layer = layer
        self.keywords = [name for name in CALL_OPTIONS[:2] if name in call_options]
        self.return_all_states = "return_all_states" in call_options

    def forward(self, *tensors):
        x, *states = tensors[: len(tensors) - len(self.keywords)]
        options = dict(zip(self.keywords, tensors[1 + len(states) :], strict=True))
        results = self.layer(x, as_hx(states), return_all_states=self.return_all_states, **options)
        return tuple(flatten(results))


EVERYTHING = STACK | EVAL_OPTIONS
SCENARIOS = {
    "LSTM-everything": Scenario(
        seqext.LSTM,
        EVAL_OPTIONS | {"proj_size": 3},
        CALL_OPTIONS,
        is_slow=False,
    ),
    "LSTM-stack": Scenario(seqext.LSTM, EVERYTHING | {"proj_size": 3}, CALL_OPTIONS),
    "GRU-everything": Scenario(seqext.GRU, EVERYTHING, CALL_OPTIONS),
    "RNN-everything": Scenario(seqext.RNN, EVERYTHING | {"nonlinearity": "relu"}, CALL_OPTIONS),
    "LSTM-lengths": Scenario(seqext.LSTM, {"bidirectional": True}, ("lengths",), is_slow=False),
    "GRU-lengths": Scenario(seqext.GRU, STACK, ("lengths",)),
    "RNN-lengths": Scenario(seqext.RNN, STACK, ("lengths",)),
    "proj_size": Scenario(seqext.LSTM, {"proj_size": 3, "bias": False}),
    "layer_norm": Scenario(seqext.GRU, {"layer_norm": True}),
    "zoneout": Scenario(seqext.LSTM, {"zoneout": 0.2}),
    "reset": Scenario(seqext.GRU, call_options=("reset",)),
    "return_all_states": Scenario(seqext.LSTM, call_options=("return_all_states",)),
    "SLSTM": Scenario(seqext.SLSTM, {"heads": 2}),
    "SLSTM-everything": Scenario(seqext.SLSTM, EVERYTHING | {"heads": 2}, CALL_OPTIONS),
    "LiGRU": Scenario(seqext.LiGRU, STACK),
    "IndRNN": Scenario(seqext.IndRNN, STACK),
    "MinGRU": Scenario(seqext.MinGRU, STACK, ("lengths",)),
    "Layer": Scenario(Peephole, is_slow=False),
    "Layer-instance": Scenario(LeakyLayer, {"bidirectional": True}),
    "Layer-everything": Scenario(Peephole, EVERYTHING, CALL_OPTIONS),
    "frozen-float32": Scenario(seqext.LSTM, EVERYTHING, CALL_OPTIONS, "float32"),
    "frozen-int16": Scenario(seqext.GRU, {}, ("lengths",), "int16", 45, 70, is_slow=False),
    "frozen-int8": Scenario(seqext.LSTM, {"num_layers": 2}, (), "int8", 70, 66),
    "frozen-Layer": Scenario(Peephole, {"zoneout": 0.2}, ("reset",), "float32"),
    "frozen-MinGRU": Scenario(seqext.MinGRU, STACK, (), "int16", 64, 64),
}
each_scenario = pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(scenario, id=name, marks=[pytest.mark.slow] * scenario.is_slow)
        for name, scenario in SCENARIOS.items()
    ],
)

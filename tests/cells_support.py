"""Cells that tests write for themselves, and a loop over a step that shares no code with seqext."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import Case, assert_uses_fused_op, flatten

import seqext
from seqext._codegen.declaration import get_declared_cell
from seqext._codegen.registry import record_layer

SHIPPED = [seqext.SLSTM, seqext.LiGRU, seqext.IndRNN, seqext.MinGRU]


class Peephole(seqext.Layer):
    gates, states, vectors = 4, ("h", "c"), ("p_i", "p_f", "p_o")

    @staticmethod
    def step(x, r, state, p):
        _, c = state
        i, f = torch.sigmoid(x[0] + r[0] + p[0] * c), torch.sigmoid(x[1] + r[1] + p[1] * c)
        c = f * c + i * torch.tanh(x[2] + r[2])
        return torch.sigmoid(x[3] + r[3] + p[2] * c) * torch.tanh(c), c


class Gru(seqext.Layer):
    gates = 3

    @staticmethod
    def step(x, r, state):
        z = (x[1] + r[1]).sigmoid()
        return (z * state[0] + (1 - z) * (x[2] + (x[0] + r[0]).sigmoid() * r[2]).tanh(),)


def layer_of(step, gates=1, states=1, vectors=0):
    fields = {"step": staticmethod(step), "gates": gates, "states": tuple("hcnm"[:states])}
    return type("Mine", (seqext.Layer,), fields | {"vectors": tuple("uvw"[:vectors])})


def get_compiled_cell(layer_class, dtype=torch.float32):
    return record_layer(layer_class, get_declared_cell(layer_class), dtype).compiled


def assign_masked(a, b):
    result = a * 2
    result[b > 0.5] = 0.25
    return result


# Of two values. These keep a recurrence finite.
TAME = {
    "sigmoid": lambda a, b: a.sigmoid(),
    "tanh": lambda a, b: torch.tanh(a),
    "relu": lambda a, b: F.relu(a),
    "abs": lambda a, b: abs(a),
    "arithmetic": lambda a, b: (1 - a) * b - torch.add(-a, b, alpha=0.5) / 3,
    "clamp": lambda a, b: a.clamp(-1, 1),
    "clamp by a tensor": lambda a, b: a.clamp(min=b),
    "maximum": torch.maximum,
    "minimum": lambda a, b: a.min(b),
    "where": lambda a, b: torch.where((a > b) & ~(a == 1) | (b <= -3), a, 0.25),
    "comparison": lambda a, b: (a >= b).to(a.dtype) * b + (a != 0) * a,
    "lerp": lambda a, b: torch.lerp(a, b, 0.25),
    "lerp by a tensor": lambda a, b: torch.lerp(a, b, b.sigmoid()),
    "softplus": lambda a, b: F.softplus(a, beta=2),
    "logsigmoid": lambda a, b: F.logsigmoid(a),
    "silu": lambda a, b: F.silu(a),
    "gelu": lambda a, b: F.gelu(a),
    "gelu by tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "hardsigmoid": lambda a, b: F.hardsigmoid(a),
    "hardswish": lambda a, b: F.hardswish(a),
    "hardtanh": lambda a, b: F.hardtanh(a) + F.relu6(b),
    "threshold": lambda a, b: F.threshold(a, 0.5, 2) + F.celu(b),
    "leaky_relu": lambda a, b: F.leaky_relu(a, 0.25),
    "elu": lambda a, b: F.elu(a),
    "mish": lambda a, b: F.mish(a),
    "erf": lambda a, b: a.erf(),
    "sign": lambda a, b: a.sign() * b,
    "detach": lambda a, b: a.detach() * b + torch.ones_like(a),
    "in place": lambda a, b: F.relu((a * 2).add_(b), inplace=True).masked_fill(b > 1, 2),
    "sin": lambda a, b: a.sin(),
    "cos": lambda a, b: torch.cos(a),
    "atan": lambda a, b: a.atan(),
    "round": lambda a, b: a.round() * b,
    "floor": lambda a, b: a.floor() * b + b.ceil(),
    "softshrink": lambda a, b: F.softshrink(a) + F.softsign(b),
    "selu": lambda a, b: F.selu(a) + F.tanhshrink(b),
    "logaddexp": torch.logaddexp,
    "masked assignment": assign_masked,
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.5).addcdiv(a, 1 + b.square()),
}
OPERATIONS = TAME | {
    "exp": lambda a, b: a.exp(),
    "exp2": lambda a, b: a.exp2(),
    "expm1": lambda a, b: a.expm1(),
    "log": lambda a, b: a.log(),
    "log1p": lambda a, b: a.log1p(),
    "sqrt": lambda a, b: a.sqrt(),
    "rsqrt": lambda a, b: a.rsqrt(),
    "divide": lambda a, b: a / b,
    "reciprocal": lambda a, b: 1 / a,
    "cube": lambda a, b: a**3,
    "inverse square": lambda a, b: a**-2,
    "power": lambda a, b: a**1.25,
    "power of 2": lambda a, b: 2**a,
    "power of tensors": lambda a, b: a**b,
}


def each_unit_its_own_operation(x, r, state, p):
    result = state[0]
    for index, operation in enumerate(OPERATIONS.values()):
        mine = p[0] == index
        a, b = (torch.where(mine, value, 0.5) for value in x)  # the others' gradients stay finite
        result = torch.where(mine, operation(a, b), result)
    return (result,)


Everything = layer_of(each_unit_its_own_operation, gates=2, vectors=1)


@dataclass
class LayerCase(Case):
    """Its cell_type is a subclass of Layer."""

    def __post_init__(self):
        self.states = len(self.cell_type.states)

    def module(self, library=seqext):
        torch.manual_seed(1)
        module = self.cell_type(self.input, self.hidden, **self.arguments)
        for name, parameter in module.named_parameters():  # none is left at 0, or at 1
            parameter.data.uniform_(-1, 1).mul_(self.hidden**-0.5).add_("ln_gain" in name)
        return module.to(self.device, self.dtype)

    def tensors(self):
        tensors = super().tensors()
        if self.cell_type is seqext.SLSTM and self.state:
            tensors[3] = tensors[3].abs() + 1  # the normaliser
        return tensors

    def run(self, module, apply=None):
        like = next(module.parameters())
        leaves = [tensor.to(like).requires_grad_() for tensor in self.tensors()]
        results = (apply or self.apply)(module, *leaves)
        generator = torch.Generator().manual_seed(5)
        seeds = [torch.randn(y.shape, generator=generator).to(self.dtype).to(y) for y in results]
        inputs = {f"argument {i}": x for i, x in enumerate(leaves)} | dict(
            module.named_parameters()
        )
        total = sum((y * seed).sum() for y, seed in zip(results, seeds, strict=True))
        actual = torch.autograd.grad(total, list(inputs.values()), materialize_grads=True)
        named = {f"result {i}": result.detach() for i, result in enumerate(results)}
        return named | {f"d_{name}": grad for name, grad in zip(inputs, actual, strict=True)}

    def check_against_loop(self):
        """In float64, for a layer with no options."""
        module = self.module().double()
        with assert_uses_fused_op():
            actual = self.run(module)
        torch.testing.assert_close(
            actual, self.run(module, run_reference_loop), rtol=1e-9, atol=1e-10
        )


def run_reference_loop(layer, x, *states):
    """What a user would write in place of the layer."""
    directions, finals = 1 + layer.bidirectional, []
    for depth in range(layer.num_layers):
        outputs = []
        for d in range(directions):

            def get(name, suffix=f"_l{depth}" + "_reverse" * d):
                return getattr(layer, name + suffix, None)

            zeros = [x.new_zeros(x.shape[1], layer.hidden_size)] * len(layer.states)
            state = [part[depth * directions + d] for part in states] or zeros
            history = []
            for token in x.flip(0) if d else x:
                product = F.linear(token, get("weight_ih"), get("bias_ih"))
                r = None
                if get("weight_hh") is not None:
                    gates = get("weight_hh").chunk(layer.gates)
                    dense = torch.cat([torch.block_diag(*w.chunk(layer.heads)) for w in gates])
                    r = F.linear(state[0], dense, get("bias_hh"))
                    r = r.chunk(layer.gates, -1)
                arguments = product.chunk(layer.gates, -1), r, state, [*map(get, layer.vectors)]
                state = layer.step(*arguments[: layer.step.__code__.co_argcount])
                history.append(state[0])
            outputs.append(torch.stack(history[::-1] if d else history))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return flatten([x, [torch.stack(parts) for parts in zip(*finals, strict=True)]])

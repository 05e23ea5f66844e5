"""The first and second derivatives of torch's cells, for `double_backward.py`.

Each class is made from the activations that its header in csrc/cells saves, and the previous
states, of all the tokens at once; `compute_activations` finds those from the projections. `jvp` and
`vjp` apply the step's Jacobian and its transpose, given some tokens' part of `factors`.
`jvp_of_vjp` is how `vjp` changes along a tangent. A name that starts with `t_` is a tangent, and
one with `d_` a gradient. Where a cell only adds its two projections, `t_r` is their sum's and `t_x`
is None.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, addcmul, cat

Tensors = Sequence[Tensor]
# The gradients of the input and recurrent projections, and of the previous states by other paths.
StepGrads = tuple[Tensor | None, Tensor, Sequence[Any]]


class Lstm:
    sums_projections = True

    @staticmethod
    def compute_activations(x: Tensor, r: Tensor) -> Tensor:
        i, f, g, o = (x + r).chunk(4, 1)
        return cat([i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()], 1)

    def __init__(self, gates: Tensor, prev: Tensors) -> None:
        i, f, g, self.o = gates.chunk(4, 1)
        # tanh' is (1 - g) (1 + g), and a sigmoid's is (1 - y) y.
        complement, multiplier = torch.rsub(gates, 1), cat([i, f, g + 1, self.o], 1)
        slopes = complement * multiplier
        self.curvatures = complement.sub_(multiplier)  # each second derivative over the first
        self.tanh_c = addcmul(i * g, f, prev[1]).tanh_()
        self.slopes, self.tanh_c_slope = slopes, torch.rsub(self.tanh_c * self.tanh_c, 1)
        self.factors = (
            cat([g, prev[1], i, self.tanh_c], 1).mul_(slopes),
            f,
            self.o * self.tanh_c_slope,
        )

    def get_unprojected_output(self) -> Tensor:
        return self.o * self.tanh_c

    @staticmethod
    def jvp(factors: Tensors, t_x: None, t_r: Tensor, t_prev: Tensors) -> Tensors:
        by_gate, f, by_c = factors
        t_i, t_f, t_g, t_o = (by_gate * t_r).chunk(4, 1)
        t_c = addcmul(t_i, f, t_prev[1]).add_(t_f).add_(t_g)
        return addcmul(t_o, by_c, t_c), t_c

    @staticmethod
    def vjp(factors: Tensors, d_new: Tensors) -> StepGrads:
        by_gate, f, by_c = factors
        d_c = addcmul(d_new[1], by_c, d_new[0])
        return None, cat([d_c, d_c, d_c, d_new[0]], 1).mul_(by_gate), (None, f * d_c)

    def jvp_of_vjp(
        self, t_x: None, t_r: Tensor, t_prev: Tensors, t_new: Tensors, d_new: Tensors, d_r: Tensor
    ) -> StepGrads:
        by_gate, f, by_c = self.factors
        t_i, t_f, t_g, t_o = (self.slopes * t_r).chunk(4, 1)
        d_c, through_h = addcmul(d_new[1], by_c, d_new[0]), self.tanh_c_slope * d_new[0]
        t_d_c = addcmul(t_o * through_h, self.tanh_c * by_c, t_new[1] * d_new[0], value=-2)
        t_d_gates = cat([t_g * d_c, t_prev[1] * d_c, t_i * d_c, t_new[1] * through_h], 1)
        t_d_gates.mul_(self.slopes).addcmul_(d_r, self.curvatures * t_r)
        t_d_gates.addcmul_(cat([t_d_c, t_d_c, t_d_c, torch.zeros_like(t_d_c)], 1), by_gate)
        return None, t_d_gates, (None, addcmul(t_f * d_c, f, t_d_c))


class Gru:
    sums_projections = False

    @staticmethod
    def compute_activations(x: Tensor, r: Tensor) -> Tensor:
        (x_reset, x_z, x_n), (r_reset, r_z, r_n) = x.chunk(3, 1), r.chunk(3, 1)
        reset = (x_reset + r_reset).sigmoid()
        return cat([reset, (x_z + r_z).sigmoid(), addcmul(x_n, reset, r_n).tanh(), r_n], 1)

    def __init__(self, activations: Tensor, prev: Tensors) -> None:
        self.sizes = [2 * prev[0].shape[1], prev[0].shape[1]]
        self.gates, self.n, self.r_n = activations.split_with_sizes([*self.sizes, self.sizes[1]], 1)
        self.slopes = addcmul(self.gates, self.gates, self.gates, value=-1)
        self.reset, z = self.gates.chunk(2, 1)
        self.n_slope = torch.rsub(self.n * self.n, 1)
        self.by_n = addcmul(self.n_slope, z, self.n_slope, value=-1)
        self.by_gates = cat([self.by_n * self.r_n, prev[0] - self.n], 1).mul_(self.slopes)
        by_r = cat([self.by_gates, self.by_n * self.reset], 1)
        self.factors = cat([self.by_gates, self.by_n], 1), by_r, z

    @staticmethod
    def jvp(factors: Tensors, t_x: Tensor, t_r: Tensor, t_prev: Tensors) -> Tensors:
        by_x, by_r, z = factors
        t_reset, t_z, t_n = (by_x * t_x).addcmul_(by_r, t_r).chunk(3, 1)
        return (addcmul(t_n, z, t_prev[0]).add_(t_reset).add_(t_z),)

    @staticmethod
    def vjp(factors: Tensors, d_new: Tensors) -> StepGrads:
        by_x, by_r, z = factors
        thrice = cat([d_new[0]] * 3, 1)
        return by_x * thrice, by_r * thrice, (z * d_new[0],)

    def jvp_of_vjp(
        self, t_x: Tensor, t_r: Tensor, t_prev: Tensors, t_new: Tensors, d_new: Tensors, d_r: Tensor
    ) -> StepGrads:
        (t_sums, t_x_n), (t_more, t_r_n) = (y.split_with_sizes(self.sizes, 1) for y in (t_x, t_r))
        t_sums, d_h = t_sums + t_more, d_new[0]
        t_reset, t_z = (self.slopes * t_sums).chunk(2, 1)
        t_inner = addcmul(t_x_n, t_reset, self.r_n).addcmul_(self.reset, t_r_n)
        d_n, d_z = self.by_n * d_h, t_z * d_h
        t_d_n = (self.n * t_inner).mul_(d_n).mul_(-2).addcmul_(d_z, self.n_slope, value=-1)
        t_gap = addcmul(t_prev[0], self.n_slope, t_inner, value=-1)
        gates = cat([addcmul(t_d_n * self.r_n, d_n, t_r_n), t_gap.mul_(d_h)], 1).mul_(self.slopes)
        gates.addcmul_(d_r[:, : self.sizes[0]], addcmul(t_sums, self.gates, t_sums, value=-2))
        t_d_r = cat([gates, addcmul(t_d_n * self.reset, d_n, t_reset)], 1)
        return cat([gates, t_d_n], 1), t_d_r, (d_z,)


class Tanh:
    sums_projections = True

    @staticmethod
    def compute_activations(x: Tensor, r: Tensor) -> Tensor:
        return (x + r).tanh()

    def __init__(self, h: Tensor, prev: Tensors) -> None:
        self.h, self.factors = h, (torch.rsub(h * h, 1),)

    @staticmethod
    def jvp(factors: Tensors, t_x: None, t_r: Tensor, t_prev: Tensors) -> Tensors:
        return (factors[0] * t_r,)

    @staticmethod
    def vjp(factors: Tensors, d_new: Tensors) -> StepGrads:
        return None, factors[0] * d_new[0], (None,)

    def jvp_of_vjp(
        self, t_x: None, t_r: Tensor, t_prev: Tensors, t_new: Tensors, d_new: Tensors, d_r: Tensor
    ) -> StepGrads:
        return None, (self.h * t_r).mul_(d_r).mul_(-2), (None,)


class Relu(Tanh):
    @staticmethod
    def compute_activations(x: Tensor, r: Tensor) -> Tensor:
        return (x + r).relu()

    def __init__(self, h: Tensor, prev: Tensors) -> None:
        self.factors = (h.sign(),)

    def jvp_of_vjp(
        self, t_x: None, t_r: Tensor, t_prev: Tensors, t_new: Tensors, d_new: Tensors, d_r: Tensor
    ) -> StepGrads:
        return None, torch.zeros_like(d_r), (None,)


BY_TORCH_OP: dict[str, Any] = {"lstm": Lstm, "gru": Gru, "rnn_tanh": Tanh, "rnn_relu": Relu}

"""Cells from the literature, whose kernels are built with seqext.

Their steps are in _core/cells.py.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._core.cells import CELLS
from .custom import Layer


def _get_parameters_by_role(layer: Layer, role: str) -> Iterator[Tensor]:
    """Yields that parameter of every layer and direction."""
    return (getattr(layer, name) for name in layer._names if name.startswith(role))


class SLSTM(Layer):
    """The scalar LSTM of xLSTM (Beck et al., 2024): exponential input gate, normalizer and
    stabilizer. The gates are i, f, z and o."""

    gates, states = 4, ("h", "c", "n", "m")
    step = staticmethod(CELLS["SLSTM"].step)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As the authors' code: in each head, the forget gates' biases fall from 5 to -7."""
        super().reset_parameters()
        for weight in _get_parameters_by_role(self, "weight_ih"):
            nn.init.normal_(weight, std=math.sqrt(2 / (5 * weight.shape[1])))
        for parameter in (
            *_get_parameters_by_role(self, "weight_hh"),
            *_get_parameters_by_role(self, "bias"),
        ):
            parameter.zero_()
        for index, bias in enumerate(_get_parameters_by_role(self, "bias_ih")):
            depth = index // (1 + self.bidirectional) / max(self.num_layers - 1, 1)
            ramp = torch.linspace(0, 1, self.hidden_size // self.heads, device=bias.device)
            bias.view(4, self.heads, -1)[1] = 5 - 12 * ramp ** (0.3 + 1.3 * depth)


class LiGRU(Layer):
    """The light GRU (Ravanelli et al., 2018): no reset gate, and relu. The gates are the candidate
    and z. The paper's batch norm goes through `functional.recur`."""

    gates = 2
    step = staticmethod(CELLS["LiGRU"].step)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Glorot's for the input, and orthogonal for the recurrence."""
        super().reset_parameters()
        for weight in _get_parameters_by_role(self, "weight_ih"):
            nn.init.xavier_uniform_(weight)
        for weight in _get_parameters_by_role(self, "weight_hh"):
            for block in weight.chunk(2 * self.heads):  # QR has no half types
                block.copy_(nn.init.orthogonal_(torch.empty_like(block, dtype=torch.float32)))
        for bias in _get_parameters_by_role(self, "bias"):
            bias.zero_()


class IndRNN(Layer):
    """The independently recurrent network (Li et al., 2018): h = relu(W x + b + u * h)."""

    vectors = ("u",)
    step = staticmethod(CELLS["IndRNN"].step)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """u is uniform in [0, 1], so that units have memories of every length and none explodes."""
        super().reset_parameters()
        for u in _get_parameters_by_role(self, "u_"):
            u.uniform_(0, 1)
        for bias in _get_parameters_by_role(self, "bias"):
            bias.zero_()


class MinGRU(Layer):
    """minGRU (Feng et al., 2024), whose gates see only the input. They are the candidate, which is
    kept positive as in the paper's log-space form, and z."""

    gates = 2
    step = staticmethod(CELLS["MinGRU"].step)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """nn.Linear's."""
        super().reset_parameters()
        weights = list(_get_parameters_by_role(self, "weight_ih"))
        for group in (weights, _get_parameters_by_role(self, "bias")):
            for parameter, weight in zip(group, weights, strict=False):
                parameter.uniform_(-(weight.shape[1] ** -0.5), weight.shape[1] ** -0.5)

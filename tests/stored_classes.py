"""User classes that the pickles in tests/data name. Their names and equations must not change."""

import torch
from torch import nn

import seqext


class LeakyRNN(seqext.Layer):
    gates, states, vectors = 1, ("h",), ("rate",)

    @staticmethod
    def step(x, r, state, p):
        return (torch.lerp(state[0], torch.tanh(x[0] + r[0]), torch.sigmoid(p[0])),)


class ResidualGRU(nn.GRU):
    def __init__(self, size):
        super().__init__(size, size)
        self.gain = nn.Parameter(torch.rand(size))

    def forward(self, input, hx=None):
        output, state = super().forward(input, hx)
        return input + self.gain * output, state

"""Whole steps of streaming models, for `compile_step` and its libraries."""

import torch
from torch import nn

import seqext


class Enhancer(nn.Module):
    def __init__(self, bins=37, size=70):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(bins, size), nn.LayerNorm(size), nn.ReLU())
        self.gru, self.decoder = nn.GRU(size, size, 2), nn.Linear(size, bins)

    def forward(self, frame, h):
        features, h = self.gru(self.encoder(frame)[None], h)
        return self.decoder(features[0]).sigmoid(), h


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.cell = nn.Embedding(50, 8), seqext.GRUCell(8, 24)
        self.head = nn.Linear(24, 50)

    def forward(self, _, state):
        h = self.cell(self.embedding(state["token"]) * 3, state["h"])
        token = self.head(h).argmax(-1)
        return (token, h, token > 20), {"token": token, "h": h}

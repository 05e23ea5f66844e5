"""Write a cell in Python and train it fused: add the two marked numbers of a long sequence."""

import time

import torch
from torch import Tensor, nn

import seqext
from common import options

LENGTH, HIDDEN, BATCH = 200, 32, 64


class Leaky(seqext.Layer):
    """One forget gate, which also looks at the unit's own value."""

    gates = 2
    vectors = ("peephole",)

    @staticmethod
    def step(x, r, state, p):
        (h,) = state
        keep = torch.sigmoid(x[0] + r[0] + p[0] * h)
        return (torch.lerp(torch.tanh(x[1] + r[1]), h, keep),)

    def reset_parameters(self) -> None:
        """Units start with memories of every length up to the sequence's."""
        super().reset_parameters()
        with torch.no_grad():
            self.bias_ih_l0[: self.hidden_size].uniform_(1, LENGTH).log_()


def problems() -> tuple[Tensor, Tensor]:
    numbers, marks = torch.rand(LENGTH, BATCH), torch.zeros(LENGTH, BATCH)
    for half in marks.chunk(2):
        half[torch.randint(len(half), (BATCH,)), torch.arange(BATCH)] = 1
    return torch.stack([numbers, marks], -1), (numbers * marks).sum(0)


def main(arguments: list[str] | None = None) -> None:
    args = options(__doc__, steps=600).parse_args(arguments)
    for kind in (Leaky, nn.GRU) if args.compare else (Leaky,):
        torch.manual_seed(args.seed)
        layer, head = kind(2, HIDDEN), nn.Linear(HIDDEN, 1)
        optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], lr=0.01)
        start = time.perf_counter()
        for _ in range(args.steps):
            x, sums = problems()  # always new, so the last loss is a held-out one
            loss = nn.functional.mse_loss(head(layer(x)[1][0])[:, 0], sums)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        seconds = time.perf_counter() - start
        print(f"{kind.__name__}: error {loss.item():.4f} in {seconds:.1f} s (guessing gives 0.167)")


if __name__ == "__main__":
    main()

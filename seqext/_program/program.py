"""A step as a graph over rows, which `unroll` and `compile_step` both run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._codegen.evaluate import evaluate
from .._codegen.graph import Value


@dataclass(frozen=True)
class Program:
    """Each operand belongs to a group, and an argument of the graph names its group and its index.

    | Group  | Shape                 | Holds                                  |
    |--------|-----------------------|----------------------------------------|
    | state  | (batch, width)        | An initial state. These come first     |
    | input  | (steps, batch, width) | Inputs, masks and random numbers       |
    | row    | (batch, width)        | What the step captures for each row    |
    | vector | (width,)              | What it captures for all rows alike    |
    | matrix | (outputs, inputs)     | The weight of a product                |
    | table  | (entries, width)      | The weight of an embedding             |
    """

    dtype: torch.dtype  # of the arithmetic
    groups: tuple[str, ...]
    widths: tuple[int, ...]  # each operand's last size
    states: tuple[Value, ...]
    next_states: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def run_reference(
        self, operands: Sequence[Tensor], step_count: int, reverse: bool
    ) -> list[Tensor]:
        """Returns the outputs and then the final states, as the kernels do, by torch's ops."""
        arguments = {(group, i): operands[i] for i, group in enumerate(self.groups)}
        inputs = {key: x.unbind() for key, x in arguments.items() if key[0] == "input"}
        like, count, history = operands[0], len(self.outputs), []
        for step in reversed(range(step_count)) if reverse else range(step_count):
            arguments |= {key: sequence[step] for key, sequence in inputs.items()}
            results = evaluate([*self.outputs, *self.next_states], arguments, like)
            results = [result.expand(like.shape[0], -1) for result in results]
            arguments |= {("state", i): state for i, state in enumerate(results[count:])}
            history.append(results[:count])
        sequences = zip(*history[:: -1 if reverse else 1], strict=True)
        return [*map(torch.stack, sequences), *results[count:]]

"""The arguments of `unroll`, and the Python loop that defines its result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._codegen.pytree import Structure, Tree, flatten, flatten_like, get_leaf_names, unflatten
from .._core.options import check_lengths, check_reset
from .._dispatch.layouts import Lengths

type Step = Callable[[Tree, Tree], tuple[Tree, Tree]]


def find_state_axes(states: Sequence[Tensor], names: Sequence[str], row_count: int) -> list[int]:
    """The batch is a state's first dimension, or else its second, as in torch's layers."""
    for state, name in zip(states, names, strict=True):
        if row_count not in state.shape[:2]:
            raise ValueError(
                f"seqext: {name} should have the batch's {row_count} rows as its first or second "
                f"dimension, got shape {tuple(state.shape)}"
            )
    return [state.shape.index(row_count) for state in states]


def infer_row_count(states: Sequence[Tensor]) -> int:
    """Without inputs. A layer's state, whose batch comes second, has more dimensions."""
    shape = min((state.shape for state in states), key=len)
    return shape[0] if shape else 1


def apply_mask(mask: Tensor, if_true: Tensor, if_false: Tensor | float) -> Tensor:
    """`mask` has the first dimensions of `if_true`."""
    return torch.where(
        mask.reshape(*mask.shape, *[1] * (if_true.dim() - mask.dim())), if_true, if_false
    )


def split_result(
    result: object, state_structure: Structure, states: Sequence[Tensor]
) -> tuple[list[Tensor], Structure, list[Tensor]]:
    """Returns the outputs, their structure and the next states, from what a step returned."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        actual = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"seqext: step should return (output, state), got {actual}")
    next_states = flatten_like(result[1], state_structure, "the returned state")
    for index, (state, next_state) in enumerate(zip(states, next_states, strict=True)):
        if state.shape != next_state.shape:
            name = get_leaf_names(state_structure, "state")[index]
            raise ValueError(
                f"seqext: step was given {name} of shape {tuple(state.shape)}, and returned shape "
                f"{tuple(next_state.shape)}"
            )
    return *flatten(result[0], "the step's output"), next_states


class Loop:
    """Checks the arguments, and runs the steps one by one.

    The steps that `unroll` records are the first of this loop. If they can't be compiled, it goes
    on from there, so that a step with side effects still runs exactly once for each input.
    """

    def __init__(
        self,
        inputs: Tree,
        state: Tree,
        length: int | None,
        reverse: bool,
        lengths: Lengths,
        reset: Tensor | None,
    ) -> None:
        self.inputs, self.input_structure = flatten(inputs, "inputs")
        self.initial_states, self.state_structure = flatten(state, "state")
        if not self.initial_states:
            raise ValueError("seqext: state should hold at least one tensor")
        self.step_count, self.row_count = self._check_sizes(length)
        names = get_leaf_names(self.state_structure, "state")
        self.state_axes = find_state_axes(self.initial_states, names, self.row_count)
        if any(self.state_axes) and not (lengths is None and reset is None):
            raise ValueError(
                f"seqext: with lengths or reset, {names[self.state_axes.index(1)]} should have the "
                f"batch's {self.row_count} rows as its first dimension"
            )
        self.reverse = bool(reverse)
        self.valid = None if lengths is None else self._get_valid_mask(lengths)
        self.reset = None if reset is None else self._check_reset(reset)
        if (valid := self.valid) is not None:
            # Padding may hold anything. A row's first input keeps the unused steps finite.
            firsts = [apply_mask(valid[0], x[0].detach(), x.new_zeros(())) for x in self.inputs]
            self.inputs = [apply_mask(valid, *x) for x in zip(self.inputs, firsts, strict=True)]
            self.reset = None if self.reset is None else self.reset & valid
        self.states = self.initial_states
        self.history: list[list[Tensor]] = []
        self.output_structure: Structure = None

    def _check_sizes(self, length: int | None) -> tuple[int, int]:
        if length is not None and (type(length) is not int or length < 1):
            raise ValueError(f"seqext: length should be a positive integer, got {length!r}")
        if not self.inputs:
            if length is None:
                raise ValueError("seqext: without inputs, length is required")
            return length, infer_row_count(self.initial_states)
        sizes = self.inputs[0].shape[:2]
        for index, input in enumerate(self.inputs):
            if (
                input.dim() < 2
                or input.shape[:2] != sizes
                or not (length or sizes[0]) == sizes[0] > 0
            ):
                expected = (
                    f"({length or sizes[0]}, {sizes[1]}, ...)"
                    if index or (length and input.dim() > 1)
                    else "(steps > 0, batch, ...)"
                )
                raise ValueError(
                    f"seqext: {get_leaf_names(self.input_structure, 'inputs')[index]} should have "
                    f"shape {expected}, got {tuple(input.shape)}"
                )
        return sizes[0], sizes[1]

    def _get_valid_mask(self, lengths: Tensor | Sequence[int]) -> Tensor:
        lengths = check_lengths(lengths, self.row_count)
        values = torch.func.debug_unwrap(lengths)
        if len(others := values[(values < 0) | (values > self.step_count)]):
            raise ValueError(
                f"seqext: lengths should be between 0 and {self.step_count}, got {others[0].item()}"
            )
        valid = torch.arange(self.step_count, device="cpu")[:, None] < lengths
        return valid.to(self.initial_states[0].device)

    def _check_reset(self, reset: Tensor) -> Tensor:
        shape = self.step_count, self.row_count, 0
        return check_reset(reset, self.initial_states[0].new_empty(shape))

    def get_step_index(self) -> int:
        return self.step_count - 1 - len(self.history) if self.reverse else len(self.history)

    def get_states(self) -> list[Tensor]:
        """Returns what the next step is given."""
        if self.reset is None:
            return self.states
        keeps = ~self.reset[self.get_step_index()]
        return [apply_mask(keeps, x, torch.zeros_like(x)) for x in self.states]

    def run_step(
        self, step: Step, inputs: Sequence[Tensor], states: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs and the next states, as the step returned them."""
        result = step(
            unflatten(self.input_structure, inputs), unflatten(self.state_structure, states)
        )
        outputs, structure, next_states = split_result(result, self.state_structure, states)
        if self.history and structure != self.output_structure:
            outputs = flatten_like(result[0], self.output_structure, "each step's output")
        else:
            self.output_structure = structure
        if self.valid is None:
            self.states = next_states
        else:
            valid, pairs = self.valid[self.get_step_index()], zip(next_states, states, strict=True)
            self.states = [apply_mask(valid, *pair) for pair in pairs]
        self.history.append(outputs)
        return outputs, next_states

    def run_remaining_steps(self, step: Step) -> tuple[list[Tensor], list[Tensor]]:
        sequences = [input.unbind() for input in self.inputs]
        while len(self.history) < self.step_count:
            index = self.get_step_index()
            self.run_step(step, [sequence[index] for sequence in sequences], self.get_states())
        steps = zip(*self.history[:: -1 if self.reverse else 1], strict=True)
        return [torch.stack(outputs) for outputs in steps], self.states

    def make_result(self, outputs: Sequence[Tensor], states: Sequence[Tensor]) -> tuple[Tree, Tree]:
        if self.valid is not None:
            for index, output in enumerate(outputs):
                if output.shape[:2] != self.valid.shape:
                    name = get_leaf_names(self.output_structure, "output")[index]
                    raise ValueError(
                        f"seqext: with lengths, {name} "
                        f"should have the batch's {self.row_count} rows as its first dimension, "
                        f"got shape {tuple(output.shape[1:])}"
                    )
            outputs = [apply_mask(self.valid, x, x.new_zeros(())) for x in outputs]
        return unflatten(self.output_structure, outputs), unflatten(self.state_structure, states)

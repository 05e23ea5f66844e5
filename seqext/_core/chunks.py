"""Splits a call into chunks of steps, each of which is a unidirectional call of its own."""

import torch
from torch import Tensor

from .inputs import RNNInputs
from .reference import get_acc_dtype, get_valid_mask, shift_resets


def select_steps(sequence: Tensor, steps: Tensor) -> Tensor:
    """Returns `sequence[steps[t, row], row]`, for `(count, batch)` steps."""
    batch_size = sequence.shape[1]
    tokens = steps * batch_size + torch.arange(batch_size, device=steps.device)
    selected = sequence.flatten(0, 1).index_select(0, tokens.flatten().to(sequence.device))
    return selected.reshape(*steps.shape, *sequence.shape[2:])


def reverse_rows(sequence: Tensor, lengths: Tensor) -> Tensor:
    """Reverses each row of a `(seq_len, batch, ...)` tensor within its length."""
    steps = torch.arange(sequence.shape[0], device=lengths.device)[:, None]
    return select_steps(sequence, torch.where(steps < lengths, lengths - 1 - steps, steps))


class Direction:
    """One direction of a call, which must be unidirectional or have one layer.

    Chunks compute in the dtype of the carried states, so that a 16-bit call rounds no state at a
    boundary between them.
    """

    def __init__(self, inputs: RNNInputs, index: int) -> None:
        config, reset = inputs.config, inputs.reset
        self.inputs, self.index = inputs, index
        self.config = config.replace(bidirectional=False)
        self.dtype = get_acc_dtype(inputs.input.dtype)
        self.state_indices = slice(index, None, config.num_directions)
        self.weight_indices = [
            i for i, key in enumerate(config.weight_keys) if key.direction == index
        ]
        self.weights = [inputs.weights[i].detach().to(self.dtype) for i in self.weight_indices]
        if reset is not None and index:
            valid = get_valid_mask(inputs)
            reset = shift_resets(reset if valid is None else reset & valid)
        self.reset = reset

    def select_features(self, sequence: Tensor) -> Tensor:
        """Returns this direction's part of a `(*tokens, num_directions * size)` tensor."""
        return sequence.chunk(self.inputs.config.num_directions, -1)[self.index]

    def select_input(self, input: Tensor) -> Tensor:
        """Returns the part of the input, or of its gradient, that this direction reads."""
        return self.select_features(input) if self.config.has_precomputed_input else input

    def split_steps(self, chunk_steps: int) -> list["Chunk"]:
        """Returns the chunks in the order in which this direction runs them."""
        input, lengths = self.inputs.input, self.inputs.lengths
        chunks, start = [], 0
        if self.inputs.batch_sizes is None:
            for start in range(0, len(input), chunk_steps):
                stop = min(start + chunk_steps, len(input))
                remaining = None if lengths is None else (lengths - start).clamp(0, stop - start)
                chunks.append(Chunk(self, slice(start, stop), input.shape[1], lengths=remaining))
        else:
            for sizes in self.inputs.batch_sizes.split(chunk_steps):
                if (stop := start + int(sizes.sum())) > start:
                    chunks.append(Chunk(self, slice(start, stop), int(sizes[0]), batch_sizes=sizes))
                start = stop
        return chunks[::-1] if self.index else chunks


class Chunk:
    """The `tokens` along dimension 0 of every sequence, which hold the first `batch_size` rows."""

    def __init__(
        self,
        direction: Direction,
        tokens: slice,
        batch_size: int,
        *,
        lengths: Tensor | None = None,
        batch_sizes: Tensor | None = None,
    ) -> None:
        self.direction, self.tokens, self.batch_size = direction, tokens, batch_size
        self.lengths, self.batch_sizes = lengths, batch_sizes

    def read_sequence(self, sequence: Tensor) -> Tensor:
        """Returns this chunk's part, in the order of its steps and in its dtype."""
        values = self.reorder_tokens(sequence[self.tokens])
        return values if values.dtype == torch.bool else values.to(self.direction.dtype)

    def reorder_tokens(self, values: Tensor) -> Tensor:
        """For the reverse direction, reverses each row within its length. It is its own inverse."""
        if not self.direction.index:
            return values
        if (sizes := self.batch_sizes) is not None:
            valid = torch.arange(self.batch_size, device="cpu") < sizes[:, None]
            steps, rows = valid.nonzero().unbind(1)
            offsets = sizes.cumsum(0) - sizes
            return values[offsets[valid.sum(0)[rows] - 1 - steps] + rows]
        return values.flip(0) if self.lengths is None else reverse_rows(values, self.lengths)

    def make_inputs(self, states: list[Tensor]) -> RNNInputs:
        """Takes each state as `(num_layers, batch, size)`, for the rows of the whole call."""
        direction, inputs, rows = self.direction, self.direction.inputs, slice(self.batch_size)
        return inputs._replace(
            config=direction.config,
            input=self.read_sequence(direction.select_input(inputs.input.detach())),
            states=[state[:, rows] for state in states],
            weights=direction.weights,
            batch_sizes=self.batch_sizes,
            lengths=self.lengths,
            reset=None if direction.reset is None else self.read_sequence(direction.reset),
            dropout_masks=[self.read_sequence(mask) for mask in inputs.dropout_masks],
            recurrent_masks=[
                mask[direction.state_indices, rows].to(direction.dtype)
                for mask in inputs.recurrent_masks
            ],
            zoneout_masks=[
                self.read_sequence(direction.select_features(mask)) for mask in inputs.zoneout_masks
            ],
            clips_initial_states=False,
        )

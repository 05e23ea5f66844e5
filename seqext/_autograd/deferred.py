"""One weight gradient for a whole loop of single steps, in place of one per step.

With a small batch, writing and adding a step's weight gradients takes longer than all the rest of
its backward. So a step whose state comes from an earlier step with the same weights returns no
gradient for them, and passes that step what is needed to compute it. The first step of the loop
then takes them all as one large batch.

Autograd sees the same totals: the earlier step is an ancestor, so it runs later, and it leads to
the same weights, so it runs whenever their gradients are needed.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._ops.encoding import INPUT, OpSettings
from .._runtime.torch_private import get_backward_id, queue_after_backward
from .saving import detach_weights

# A step's input, its lower layers' outputs, its saved activations, and its results' gradients.
type Step = tuple[Tensor, *tuple[Tensor | None, ...]]

MAX_BATCH_SIZE = 32  # a step with more rows has enough work to hide its own weight gradients
# A loop pays about 25 µs for its one batch. That would put a short loop of a small ungated cell
# behind torch.nn, and a long one gains under a tenth.
MIN_UNGATED_WEIGHTS = 1 << 14
_MAX_TOKENS = 2048  # bounds the memory that pending steps hold
_MAX_16_BIT_BYTES = 1 << 21  # of saved activations: whoever trains in 16 bits is saving memory
_MAX_INPUT_VALUES = 1 << 21
_MAX_SEARCHED_NODES = 8  # far enough to look through a mask on the state, or a slice of it
_get_address = Tensor.data_ptr


class _PendingSteps(dict[int, list[Step]]):
    """One backward's steps, by the id of the link that they wait for. Only that backward holds
    this, so they are freed with it if it stops early."""

    def close(self) -> None:
        self.clear()


_pending: "weakref.WeakValueDictionary[int, _PendingSteps]" = weakref.WeakValueDictionary()


class StepLink:
    """A step's position in its loop. It refers to no node, so that graphs are freed as before."""

    __slots__ = ("detached_weights", "has_successor", "key", "max_tokens", "predecessor_id", "refs")
    detached_weights: Sequence[Tensor] | None
    refs: list[weakref.ref[Tensor]]
    max_tokens: int

    def __init__(
        self,
        key: tuple[object, ...],
        predecessor: "StepLink | None",
        weights: Sequence[Tensor],
        activations: Tensor,
    ) -> None:
        self.key, self.has_successor = key, False
        if predecessor:
            predecessor.has_successor = True
            self.predecessor_id, self.max_tokens = id(predecessor), predecessor.max_tokens
            self.detached_weights, self.refs = predecessor.detached_weights, predecessor.refs
        else:
            self.predecessor_id, self.max_tokens = 0, _get_max_tokens(weights[0], activations)
            # The graph keeps leaves alive. Another weight's id identifies it only while it lives.
            self.refs = [weakref.ref(weight) for weight in weights if not weight.is_leaf]
            self.detached_weights = None if self.refs else detach_weights(weights)

    def enqueue_step(self, step: Step) -> list[Step]:
        """Passes this step and those pending on it to the predecessor, or returns them if their
        weight gradients are due."""
        pending = _pending.get(backward_id := get_backward_id())
        if pending is None:
            pending = _pending[backward_id] = _PendingSteps()
            queue_after_backward(pending.close)
        steps = pending.pop(id(self), [])
        steps.append(step)
        if not self.predecessor_id or len(steps) * step[0].shape[-2] >= self.max_tokens:
            return steps
        if self.predecessor_id in pending:  # the state has several successors
            steps += pending[self.predecessor_id]
        pending[self.predecessor_id] = steps
        return []

    def take_pending_steps(self) -> list[Step]:
        pending = _pending.get(get_backward_id())
        return pending.pop(id(self), []) if pending else []


def _get_max_tokens(weight_ih: Tensor, activations: Tensor) -> int:
    # The batch copies its inputs, which may take a few megabytes or as much as weight_ih does.
    rows, input_size = weight_ih.shape[0], weight_ih.shape[-1]
    tokens = min(_MAX_TOKENS, max(rows, _MAX_INPUT_VALUES // input_size))
    if weight_ih.itemsize > 2 and not torch.is_autocast_enabled("cpu"):
        return tokens
    return min(tokens, max(4 * MAX_BATCH_SIZE, _MAX_16_BIT_BYTES // (4 * activations.shape[2])))


def link_step(
    settings: OpSettings, tensors: Sequence[Tensor], activations: Tensor, needs_grad: Sequence[bool]
) -> StepLink | None:
    """Links a small step on the CPU, with no option, whose weights all need gradients.
    `needs_grad` starts with an entry for the settings."""
    config, input, weights = settings.config, tensors[INPUT], tensors[settings.weights]
    if type(activations) is not Tensor:  # a compiler's
        return None
    if not (config.is_single_step or len(input) == 1):
        return None
    if config.cell.gates == 1 and sum(map(Tensor.numel, weights)) < MIN_UNGATED_WEIGHTS:
        return None
    if settings.has_options() or config.bidirectional or False in needs_grad[-len(weights) :]:
        return None
    if not (
        queue_after_backward and activations.is_cpu and 0 < activations.shape[1] <= MAX_BATCH_SIZE
    ):
        return None
    if input.numel() > max(_MAX_INPUT_VALUES // 2, weights[0].numel() // 2):
        return None  # a batch would have only this step
    # `.data` may be swapped, so the key has the addresses too.
    key = (config, settings.state_grad_clip, *map(id, weights), *map(_get_address, weights))
    nodes = [state.grad_fn for state in tensors[settings.states][:1]]
    for node in nodes:
        link = getattr(node, "seqext_link", None)
        if link is not None and link.key == key:
            if not link.refs or all(ref() is not None for ref in link.refs):
                return StepLink(key, link, weights, activations)
        elif node is not None and link is None and len(nodes) < _MAX_SEARCHED_NODES:
            nodes += [parent for parent, _ in node.next_functions[:_MAX_SEARCHED_NODES]]
    return StepLink(key, None, weights, activations)


def concatenate_steps(steps: list[Step]) -> list[Tensor | None]:
    """Returns one step that has the rows of them all. Rows are dimension -2 of every tensor."""
    batch: list[Tensor | None] = []
    for parts in zip(*steps, strict=True):
        like = next((part for part in parts if part is not None), None)
        if like is not None:
            filled = [
                like.new_zeros(*like.shape[:-2], step[0].shape[-2], like.shape[-1])
                if part is None
                else part
                for part, step in zip(parts, steps, strict=True)
            ]
            like = torch.cat(filled, -2)
        batch.append(like)
    return batch

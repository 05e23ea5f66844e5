"""The kernels under `torch.func`'s `grad`, `vjp` and `vmap`, nested in any way.

`vmap`'s samples become more rows of one call where they share the weights and need no gradients of
them. Otherwise each is a call. What forward saves is in the device's own order, and can't be split
among samples, so backward runs forward again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from .._ops.encoding import INPUT, Grads, OpSettings
from .._runtime.torch_private import has_only_transforms, is_functorch_active
from . import gradients
from .gradients import Arguments, BackwardContext
from .node import run_with_autograd
from .saving import Context

# The reference takes about as long over one step of all samples as this many calls of the kernels.
_CALLS_PER_STEP = 64

type Dims = Sequence[int | None]  # where each argument has vmap's dimension


class _VmapInfo(Protocol):
    batch_size: int


def run_transformed(settings: OpSettings, *tensors: Tensor) -> Sequence[Tensor]:
    if is_functorch_active():
        return _Stack.apply(settings, *tensors)
    return run_with_autograd(settings, list(tensors))


def _compute_sample_grads(context: BackwardContext, *arguments: Tensor | None) -> Grads:
    if is_functorch_active() or any(x is not None and x.requires_grad for x in arguments):
        return _Gradients.apply(context, *arguments)
    return context.compute_grads(arguments)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(settings: OpSettings, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run_with_autograd(settings, list(tensors)))

    @staticmethod
    def setup_context(ctx: Context, inputs: Arguments, output: object) -> None:
        ctx.settings = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> Grads:
        context = BackwardContext(ctx.settings, tuple(ctx.needs_input_grad[1:]))
        if not has_only_transforms("Grad", "Vmap") or (
            not is_functorch_active() and gradients.is_any_batched(grads)
        ):
            return None, *context.compute_reference_grads(*ctx.saved_tensors, *grads)
        return None, *_Gradients.apply(context, *ctx.saved_tensors, *grads)

    @staticmethod
    def vmap(
        info: _VmapInfo, dims: Dims, settings: OpSettings, *tensors: Tensor
    ) -> tuple[Grads, Dims]:
        batched = _BatchedArguments(info.batch_size, settings, tensors, dims[1:])
        reference_fn = partial(gradients.run_encoded_reference, settings)
        return batched.run(partial(run_transformed, settings), reference_fn, may_fold=True)


class _Gradients(torch.autograd.Function):
    """`gradients.Gradients`, in the slower form that transforms require."""

    @staticmethod
    def forward(context: BackwardContext, *arguments: Tensor | None) -> Grads:
        return context.compute_grads(arguments)

    @staticmethod
    def setup_context(ctx: Context, inputs: Arguments, output: object) -> None:
        ctx.context = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor | None) -> Grads:
        context, needs_grad = ctx.context, ctx.needs_input_grad[1:]
        return None, *gradients.compute_second_order_grads(
            context, ctx.saved_tensors, needs_grad, cotangents
        )

    @staticmethod
    def vmap(
        info: _VmapInfo, dims: Dims, context: BackwardContext, *arguments: Tensor | None
    ) -> tuple[Grads, Dims]:
        batched = _BatchedArguments(info.batch_size, context.settings, arguments, dims[1:])
        may_fold = True not in context.needs_grad[context.settings.weights]
        return batched.run(
            partial(_compute_sample_grads, context), context.compute_reference_grads, may_fold
        )


class _BatchedArguments:
    """The op's tensors, and any that follow them, as a vmap rule gets them."""

    def __init__(
        self, vmap_size: int, settings: OpSettings, arguments: Arguments, dims: Dims
    ) -> None:
        self.vmap_size, self.settings = vmap_size, settings
        self.arguments, self.dims = arguments, tuple(dims)

    def run(
        self, kernel_fn: Callable[..., Grads], reference_fn: Callable[..., Grads], may_fold: bool
    ) -> tuple[Grads, Dims]:
        """Returns the results of either function, and their dims."""
        weights = self.settings.weights
        shared_dims = self.dims[weights.start : weights.stop + self.settings.is_packed()]
        if may_fold and self.vmap_size and all(dim is None for dim in shared_dims):
            results = [self._unfold(result) for result in kernel_fn(*self._fold())]
        elif 0 < self.vmap_size <= _CALLS_PER_STEP * self._count_reference_steps():
            per_sample = [kernel_fn(*sample) for sample in zip(*self._unbind(), strict=True)]
            per_result = zip(*per_sample, strict=True)
            results = [None if parts[0] is None else torch.stack(parts) for parts in per_result]
        else:
            results = self._map(reference_fn)
        return tuple(results), tuple([None if result is None else 0 for result in results])

    def _count_reference_steps(self) -> int:
        config = self.settings.config
        index = self.settings.options.start if self.settings.is_packed() else INPUT
        seq_len = self.arguments[index].shape[1 if self.dims[index] == 0 else 0]
        return seq_len * config.num_layers * config.num_directions

    def _unbind(self) -> list[Grads]:
        pairs = zip(self.arguments, self.dims, strict=True)
        return [[x] * self.vmap_size if dim is None else x.unbind(dim) for x, dim in pairs]

    def _fold(self) -> Grads:
        """Each row becomes a row for each sample, which keeps a packed batch in order."""
        folded, settings = list(self.arguments), self.settings
        first_option = settings.options.start
        featureless = range(first_option, first_option + settings.count_featureless_options())
        for i, (x, dim) in enumerate(zip(self.arguments, self.dims, strict=True)):
            if x is None or settings.weights.start <= i < first_option:
                continue
            if settings.is_packed() and i == first_option:
                folded[i] = x * self.vmap_size
                continue
            x = x.expand(self.vmap_size, *x.shape) if dim is None else x.movedim(dim, 0)
            inner = -1 if i in featureless else -2
            folded[i] = x.movedim(0, inner).flatten(inner - 1, inner)
        return folded

    def _unfold(self, result: Tensor | None) -> Tensor | None:
        if result is None:
            return None
        sizes = result.shape[-2] // self.vmap_size, self.vmap_size
        return result.unflatten(-2, sizes).movedim(-2, 0)

    def _map(self, function: Callable[..., Grads]) -> list[Tensor | None]:
        """vmap, for a function that returns None too."""
        count = 0

        def run_without_none(*arguments: Tensor | None) -> dict[int, Tensor]:
            nonlocal count
            count = len(results := function(*arguments))
            return {i: result for i, result in enumerate(results) if result is not None}

        by_index = torch.vmap(run_without_none, self.dims)(*self.arguments)
        return [by_index.get(i) for i in range(count)]

"""A stack's gradients, by the kernels or the reference, and as a node with a derivative."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .._core.reference import run_reference
from .._ops import encoding
from .._ops.encoding import Grads, OpSettings
from .._ops.library import run_backward, run_forward
from .._runtime.torch_private import is_functorch_active
from . import double_backward
from .saving import Context, detach_weights, reattach_to_graph

# The op's tensors, then the gradients of its results, of which any may be None.
type Arguments = Sequence[Any]


def run_forward_and_save(
    settings: OpSettings, tensors: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the results, and what backward takes besides `tensors`."""
    results = run_forward(tensors, settings.get_save_flags(), settings.zoneout)
    return encoding.split_saved(settings, results)


def run_encoded_reference(settings: OpSettings, *tensors: Tensor) -> list[Tensor]:
    """The reference, with the op's arguments and results."""
    return encoding.encode_outputs(run_reference(encoding.decode_inputs(settings, tensors)))


def compute_kernel_grads(
    settings: OpSettings, tensors: Sequence[Tensor], needs_grad: Sequence[bool], grad_outputs: Grads
) -> list[Tensor | None]:
    """Returns one entry for each of `needs_grad`. `tensors` ends with what forward saved."""
    arguments, flags = encoding.encode_backward(settings, tensors, needs_grad, grad_outputs)
    results = run_backward(arguments, flags, settings)
    return encoding.decode_input_grads(settings, flags, results, len(needs_grad))


def compute_reference_grads(
    settings: OpSettings, tensors: Sequence[Tensor], needs_grad: Sequence[bool], grad_outputs: Grads
) -> list[Tensor | None]:
    """Runs the stack again. These gradients have every derivative and batching rule."""

    def run(*tensors: Tensor) -> Grads:
        return run_encoded_reference(settings, *tensors)

    return compute_vjp(run, tensors, needs_grad, grad_outputs)


def is_any_batched(grads: Grads) -> bool:
    """Whether `is_grads_batched` made these gradients, which then have no memory of their own."""
    try:
        for grad in grads:
            if type(grad) is Tensor:
                grad.data_ptr()
    except RuntimeError as error:
        if "data pointer" not in str(error):  # a signal handler's, for example
            raise
        return True
    return False


class BackwardContext(NamedTuple):
    settings: OpSettings
    needs_grad: tuple[bool, ...]  # for each of the op's tensors
    saved: Sequence[Tensor] = ()  # by forward; without it, forward runs again

    def compute_grads(self, arguments: Arguments) -> tuple[Tensor | None, ...]:
        """Returns only the gradients that are needed, from the kernels."""
        settings, needs_grad, saved = self
        tensors, grad_outputs = list(arguments[: len(needs_grad)]), arguments[len(needs_grad) :]
        saved = saved or run_forward_and_save(settings, tensors)[1]
        grads = compute_kernel_grads(settings, (*tensors, *saved), needs_grad, grad_outputs)
        return tuple([grad if keep else None for grad, keep in zip(grads, needs_grad, strict=True)])

    def compute_reference_grads(self, *arguments: Tensor) -> Grads:
        count = len(self.needs_grad)
        return compute_reference_grads(
            self.settings, arguments[:count], self.needs_grad, arguments[count:]
        )


class Gradients(torch.autograd.Function):
    """`compute_grads` under `create_graph`: the first derivative still comes from the kernels."""

    @staticmethod
    def forward(ctx: Context, context: BackwardContext, *arguments: Tensor) -> Grads:
        ctx.context = context._replace(saved=())
        ctx.set_materialize_grads(False)
        to_save, weights = list(arguments), context.settings.weights
        to_save[weights] = detach_weights(arguments[weights])
        ctx.save_for_backward(*to_save, *context.saved)
        return context.compute_grads(arguments)

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor | None) -> Grads:
        tensors, needs_grad = ctx.saved_tensors, ctx.needs_input_grad[1:]
        arguments, context = (
            tensors[: len(needs_grad)],
            ctx.context._replace(saved=tensors[len(needs_grad) :]),
        )
        if is_grad_enabled():
            arguments = reattach_to_graph(ctx, arguments, needs_grad[: len(cotangents)])
        return None, *compute_second_order_grads(context, arguments, needs_grad, cotangents)


def compute_second_order_grads(
    context: BackwardContext, arguments: Arguments, needs_grad: Sequence[bool], cotangents: Grads
) -> Grads:
    """Returns the gradients of `compute_grads`' arguments, from those of its results."""
    if all(cotangent is None for cotangent in cotangents):
        return [None] * len(needs_grad)
    if not (is_grad_enabled() or is_functorch_active() or is_any_batched(cotangents)):
        inputs = encoding.decode_inputs(context.settings, arguments)
        if double_backward.is_supported(inputs):
            grad_outputs = arguments[len(context.needs_grad) :]
            return double_backward.run(inputs, context.saved, grad_outputs, cotangents, needs_grad)
    return compute_vjp(context.compute_reference_grads, arguments, needs_grad, cotangents)


class _Aliases(torch.autograd.Function):
    """Where a nested backward stops. Without it, that would also follow h0 to an earlier call's use
    of the same weights and count it twice. With a node for each tensor, it would still search the
    whole graph for the weights' nodes, which makes a loop quadratic."""

    @staticmethod
    def forward(ctx: Context, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def compute_vjp(
    function: Callable[..., Arguments],
    arguments: Arguments,
    needs_grad: Sequence[bool],
    cotangents: Grads,
) -> list[Tensor | None]:
    """Returns the needed gradients of `function`'s arguments, with zeros for no dependence."""
    indices = [i for i, is_needed in enumerate(needs_grad) if is_needed]
    used = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
    primals = [arguments[i] for i in indices]

    def run_restricted(*primals: Tensor) -> list[Tensor]:
        by_index = dict(zip(indices, primals, strict=True))
        results = function(*[by_index.get(i, argument) for i, argument in enumerate(arguments)])
        return [results[i] for i in used]

    grads: Sequence[Tensor]
    if not (used and indices):
        grads = [torch.zeros_like(tensor) for tensor in primals]
    elif is_functorch_active():
        grads = torch.func.vjp(run_restricted, *primals)[1](list(used.values()))
    else:
        create_graph = is_grad_enabled()
        with torch.enable_grad():
            # A detached weight, or a tensor of a transform that has ended, is in no graph.
            primals = [x.view_as(x) for x in primals]
            primals = _Aliases.apply(
                *[x if x.requires_grad else x.detach().requires_grad_() for x in primals]
            )
            pairs = zip(run_restricted(*primals), used.values(), strict=True)
            differentiable = [pair for pair in pairs if pair[0].requires_grad]
        outputs, grad_outputs = [y for y, _ in differentiable], [g for _, g in differentiable]
        grads = torch.autograd.grad(
            outputs, primals, grad_outputs, create_graph=create_graph, materialize_grads=True
        )
    grad_by_index = dict(zip(indices, grads, strict=True))
    return [grad_by_index.get(i) for i in range(len(needs_grad))]

"""The reference's step inside torch's `scan`, for exporters: one node, whatever the length."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._core.inputs import RNNInputs, RNNOutputs
from .._core.reference import Named, State, StepFunction, run_reference
from .._core.validation import check_inputs, is_static
from .._runtime.torch_private import is_export_active, is_fake, scan


def get_unsupported_reason(inputs: RNNInputs) -> str | None:
    if not is_export_active() or inputs.config.is_single_step or inputs.batch_sizes is not None:
        return "nothing is exporting a call on padded input"
    return "the length is static" if is_static(inputs.input.shape[:1]) else None


def run(inputs: RNNInputs) -> RNNOutputs:
    check_inputs(inputs)
    return run_reference(inputs._replace(state_grad_clip=math.inf), run_scan_loop)


def _copy(tensors: Sequence[Tensor]) -> State:
    """`scan` takes no result that aliases another tensor, and no state whose strides change."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


class _CapturedTensors(TorchFunctionMode):
    """Lists the tensors that a step reads from its closure, its module or globals, and passes the
    `replacements` to torch in their place."""

    def __init__(self, arguments: Sequence[Tensor], replacements: dict[int, Tensor]) -> None:
        self.replacements = replacements  # by the id of the captured tensor
        self.captured: dict[int, Tensor] = {}
        self.local: dict[int, object] = {id(tensor): tensor for tensor in arguments}

    def resolve_operand(self, value: object) -> object:
        if not isinstance(value, Tensor) or id(value) in self.local:
            return value
        self.captured[id(value)] = value
        return self.replacements.get(id(value), value)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        keywords = {name: self.resolve_operand(value) for name, value in (kwargs or {}).items()}
        result = func(*map(self.resolve_operand, args), **keywords)
        self.local |= {id(x): x for x in (result if isinstance(result, tuple) else [result])}
        return result


def run_scan_loop(
    run_step: StepFunction, state: State, sequences: Named, weights: Named, reverse: bool
) -> tuple[State, State]:
    """Has the arguments and the results of `run_python_loop`."""
    if scan is None:
        raise NotImplementedError(f"seqext can't export this loop in torch {torch.__version__}")

    def run_copying_step(
        state: State, token: Named, weights: Named = weights
    ) -> tuple[State, State]:
        carried, outputs = run_step(state, token, weights)
        return _copy(carried), _copy(outputs)

    if not is_dynamo_compiling():
        token = {name: sequence[0] for name, sequence in sequences.items()}
        with _CapturedTensors([*state, *token.values(), *weights.values()], {}) as mode:
            run_step(state, token, weights)
        if not all(map(is_fake, mode.captured.values())):  # `scan` would fail on a real tensor
            return _run_scan_op(run_copying_step, state, sequences, weights, reverse, mode.captured)
    return scan(run_copying_step, _copy(state), sequences, reverse=reverse)


def _run_scan_op(
    run_step: StepFunction,
    state: State,
    sequences: Named,
    weights: Named,
    reverse: bool,
    captured: dict[int, Tensor],
) -> tuple[State, State]:
    """Calls the op behind `scan`, with a traced copy of each `captured` tensor as an operand."""

    def run_flat_step(*tensors: Tensor) -> State:
        remaining = iter(tensors[len(state) :])
        token = {name: next(remaining) for name in sequences}
        step_weights = {name: next(remaining) for name in weights}
        with _CapturedTensors(tensors, dict(zip(captured, remaining, strict=True))):
            carried, outputs = run_step(list(tensors[: len(state)]), token, step_weights)
        return [*carried, *outputs]

    def order_steps(tensors: Sequence[Tensor]) -> State:
        return [tensor.flip(0) if reverse else tensor for tensor in tensors]

    operands = *weights.values(), *_copy([*captured.values()])
    results = torch.ops.higher_order.scan(
        run_flat_step, _copy(state), order_steps([*sequences.values()]), operands
    )
    return list(results[: len(state)]), order_steps(results[len(state) :])

"""`seqext.unroll`: records a step, and runs it over a sequence as a compiled program."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._codegen.cache import Verified, describe_subnormal, warn_once
from .._codegen.graph import CellCompileError, UnsupportedError
from .._codegen.lower import is_write
from .._codegen.pytree import Tree
from .._codegen.recorder import Recorder
from .._dispatch.layouts import Lengths
from .._runtime.recording import recording_state
from .._runtime.torch_private import (
    inline_or_eager,
    is_export_active,
    is_functorch_active,
    is_tracing,
)
from .autograd import Runner
from .kernel import IntegerRangeError
from .layout import from_rows
from .loop import Loop, Step
from .lower import LoweredStep, StepSignature, lower_step
from .sources import RESET, VALID, CallTensors

_MAX_CACHED_STEPS = 256


class _CompiledStep(NamedTuple):
    lowered: LoweredStep
    runner: Runner
    verified: Verified


# By the recording's key. A string is the reason why that step runs as a Python loop.
_steps: dict[Hashable, _CompiledStep | str] = {}


def unroll(
    step: Step,
    inputs: Tree,
    state: Tree,
    length: int | None = None,
    reverse: bool = False,
    lengths: Lengths = None,
    reset: Tensor | None = None,
) -> tuple[Tree, Tree]:
    """Returns the stacked outputs and the final state, with every gradient, of:

        for input in inputs:
            output, state = step(input, state)

    On the CPU the loop is compiled. `step` then runs once or twice, so it must be a pure function.
    A step that can't be compiled runs as that loop, with a warning that gives the reason.

    Args:
        step: Any callable or module. It may capture parameters and other tensors.
        inputs: Tensors of `(seq_len, batch, ...)`, alone or in tuples, lists and dicts; or None.
        state: The initial state: tensors of `(batch, ...)`, nested in the same ways.
        length: The number of steps, if there are no inputs.
        reverse: Whether to run from the last input to the first.
        lengths: `(batch,)`. Past its length, a row's outputs are zero and its state is unchanged.
        reset: `(seq_len, batch)` bools. Where true, that row's state is zeroed before that step.
    """
    if is_dynamo_compiling() and not is_export_active():
        return torch.compiler.disable(_unroll)(step, inputs, state, length, reverse, lengths, reset)
    return _unroll(step, inputs, state, length, reverse, lengths, reset)


@inline_or_eager
def _unroll(step: Step, *arguments: Any) -> tuple[Tree, Tree]:
    if not callable(step):
        raise TypeError(f"seqext: step should be callable, got {type(step).__name__}")
    loop = Loop(*arguments)
    if _needs_python_loop(loop):
        return loop.make_result(*loop.run_remaining_steps(step))
    anchor = _make_anchor()
    results = _try_compiled(step, loop, anchor)
    if isinstance(results, str):
        warn_once(f"seqext.unroll is running a Python loop: {results}")
        results = _detach_from(anchor, *loop.run_remaining_steps(step))
    return loop.make_result(*results)


@inline_or_eager
def try_unroll(
    step: Step, inputs: Tree, state: Tree, reverse: bool = False, lengths: Lengths = None
) -> tuple[Tree, Tree] | str:
    """Returns what `unroll` does, or the reason why that would run the Python loop."""
    loop = Loop(inputs, state, None, reverse, lengths, None)
    if _needs_python_loop(loop):
        return "the call has one step or no rows, or it is being traced or transformed"
    results = _try_compiled(step, loop, _make_anchor())
    return results if isinstance(results, str) else loop.make_result(*results)


def _needs_python_loop(loop: Loop) -> bool:
    """Whether the loop is the right way to run this call, which needs no warning."""
    if is_export_active() or is_functorch_active() or is_tracing() or recording_state.is_active:
        return True
    return loop.step_count == 1 or not loop.row_count


def _make_anchor() -> Tensor | None:
    """Added to the recorded states, it makes an autograd.Function of them show its backward."""
    return (
        torch.full((), -0.0, device="cpu", requires_grad=True) if torch.is_grad_enabled() else None
    )


def _detach_from(
    anchor: Tensor | None, outputs: list[Tensor], states: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Detaches the results if they need a gradient only because of `anchor`."""
    pending: list[Any] = [x.grad_fn for x in (*outputs, *states) if x.grad_fn]
    visited = set(pending)
    while pending:
        node = pending.pop()
        if getattr(node, "variable", anchor) is not anchor:
            return outputs, states
        parents = {parent for parent, _ in node.next_functions if parent} - visited
        visited |= parents
        pending += parents
    return tuple([x.detach() if x.grad_fn else x for x in part] for part in (outputs, states))  # type: ignore[return-value]


def record_next_step(
    step: Step, loop: Loop, anchor: Tensor | None, is_verifying: bool
) -> tuple[Recorder, StepSignature]:
    """Runs the next step of the loop, on tensors that are distinct from all others."""
    index, recorder = loop.get_step_index(), Recorder(is_verifying=is_verifying)
    inputs = [input[index] for input in loop.inputs]
    states = [
        x + anchor if anchor is not None and x.is_floating_point() else x.clone()
        for x in loop.get_states()
    ]
    recorder.add_arguments(inputs + states)
    outputs, next_states = loop.run_step(lambda *args: recorder.run(step, *args), inputs, states)
    for state, next_state in zip(states, next_states, strict=True):
        if state.dtype != next_state.dtype and not recorder.failure:
            recorder.failure = f"turns a state in {state.dtype} into one in {next_state.dtype}."
    signature = StepSignature(
        len(inputs),
        loop.row_count,
        tuple(loop.state_axes),
        tuple([recorder.get_index(x) for x in outputs]),
        tuple([recorder.get_index(x) for x in next_states]),
        loop.valid is not None,
        loop.reset is not None,
    )
    return recorder, signature


def _try_compiled(
    step: Step, loop: Loop, anchor: Tensor | None
) -> tuple[list[Tensor], list[Tensor]] | str:
    """Returns the outputs and the final states, or the reason why it can't."""
    tensors = *loop.inputs, *loop.initial_states
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"it compiles steps only for the CPU, and this one is on {tensor.device.type}."
    recorder, signature = record_next_step(step, loop, anchor, is_verifying=False)
    if recorder.failure:
        return f"the step {recorder.failure}"
    arguments = [(type(x), x.shape, x.dtype) for x in recorder.tensors[: len(tensors)]]
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    key = recorder.get_key(), signature, autocast, *arguments
    compiled, fingerprint = _steps.get(key), recorder.get_fingerprint()
    # A random step is always recorded twice, so that it always advances the generator equally.
    is_verified = isinstance(compiled, _CompiledStep) and fingerprint in compiled.verified
    if not is_verified or recorder.has_random_calls:
        second, second_signature = record_next_step(step, loop, anchor, is_verifying=True)
        difference = second.failure or recorder.find_difference(
            second, signature == second_signature
        )
        if difference:
            return f"the step {difference}"
        if compiled is None:
            compiled = _compile(second, signature)
            if len(_steps) >= _MAX_CACHED_STEPS:
                _steps.pop(next(iter(_steps.copy())), None)
            _steps[key] = compiled
    if not isinstance(compiled, _CompiledStep):
        return str(compiled)
    compiled.verified.add(fingerprint)
    if scalar := recorder.find_subnormal_scalar(compiled.lowered.program.dtype):
        return f"the step {describe_subnormal(scalar)}"
    try:
        return _run_compiled(compiled, recorder, signature, loop)
    except (IntegerRangeError, UnsupportedError) as error:
        return f"the step {error}"
    except CellCompileError as error:
        _steps[key] = str(error)
        return str(error)


def _compile(recorder: Recorder, signature: StepSignature) -> _CompiledStep | str:
    try:
        lowered = lower_step(recorder, signature, can_hoist=True)
    except UnsupportedError as error:
        return f"the step {error}"
    return _CompiledStep(lowered, Runner(lowered.program), Verified())


def _run_compiled(
    compiled: _CompiledStep, recorder: Recorder, signature: StepSignature, loop: Loop
) -> tuple[list[Tensor], list[Tensor]]:
    lowered, step_count = compiled.lowered, loop.step_count
    sequences = dict(enumerate(loop.inputs))
    _run_for_all_steps(recorder, lowered.prologue, sequences, step_count)
    replacements = sequences | dict(enumerate(loop.initial_states, len(loop.inputs)))
    for index, mask in ((VALID, loop.valid), (RESET, loop.reset)):
        if mask is not None:
            replacements[index] = mask
    call = CallTensors(recorder, replacements, step_count, loop.row_count, lowered.program.dtype)
    operands = [source.make_operand(call) for source in lowered.sources]
    all_rows = compiled.runner.run(operands, step_count, loop.reverse)
    results = [
        from_rows(rows if rows.dtype is result.dtype else rows.to(result.dtype), *result[1:3])
        for rows, result in zip(all_rows, lowered.results, strict=True)
    ]
    output_count = len(lowered.program.outputs)
    sequences |= {lowered.results[i].tensor_index: results[i] for i in range(output_count)}
    _run_for_all_steps(recorder, lowered.epilogue, sequences, step_count)
    outputs = [
        sequences[index].contiguous()
        if index in sequences
        else torch.stack([recorder.tensors[index]] * step_count)
        for index in signature.output_indices
    ]
    return outputs, results[output_count:]


def _run_for_all_steps(
    recorder: Recorder, positions: Sequence[int], sequences: dict[int, Tensor], step_count: int
) -> None:
    """Runs the calls at these positions under vmap, and adds their results to `sequences`."""
    if not positions:
        return

    def run_calls(_: Tensor, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        results: dict[int, Tensor] = {}

        def get_tensor(index: int) -> Tensor:
            return results.get(index, tensors.get(index, recorder.tensors[index]))

        for call in (recorder.calls[position] for position in positions):
            args, kwargs = recorder.decode_call(call, get_tensor)
            if writes := is_write(recorder, call):
                args[0] = args[0].clone()
            with torch.set_grad_enabled(recorder.has_grad and not call.is_detached):
                result = call.function(*args, **kwargs)
            items: Iterable[object] = (
                args[:1] if writes else [result] if isinstance(result, Tensor) else result
            )
            results |= zip(call.results, [x for x in items if isinstance(x, Tensor)], strict=True)
        return results

    try:
        steps = torch.empty(step_count, device="cpu")
        sequences |= torch.vmap(run_calls, randomness="different")(steps, sequences)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"has a part that torch.vmap can't run for all steps: {reason}"
        ) from None

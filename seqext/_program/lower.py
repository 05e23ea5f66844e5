"""Turns the recording of a step into a program, and the calls that torch runs around it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._codegen.elementwise import RULES
from .._codegen.functions import RANDOM, describe_function
from .._codegen.graph import UnsupportedError, Value
from .._codegen.lower import CallLowering, call_rule, get_call_rule_name, is_write, locate_error
from .._codegen.recorder import Call, CustomBackward, Recorder
from .context import Context, Recorded
from .layout import Axis
from .program import Program
from .rules import ROW_RULES
from .sources import RESET, VALID, Source, TensorSource

# These only move elements. Their first argument holds the data.
_MOVEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("transpose", "t", "T", "mT", "permute", "movedim", "swapaxes", "flip", "roll", "getitem"),
    *("chunk", "split", "tensor_split", "split_with_sizes", "unbind", "narrow", "select"),
    *("cat", "concat", "concatenate", "stack", "hstack", "expand", "expand_as", "broadcast_to"),
    *("repeat", "repeat_interleave", "tile"),
}
_HALF_DTYPES = torch.float16, torch.bfloat16


class StepSignature(NamedTuple):
    """The recording's arguments are the inputs and then the states."""

    input_count: int
    row_count: int
    state_axes: tuple[int, ...]
    output_indices: tuple[int, ...]  # in the recording
    next_state_indices: tuple[int, ...]
    has_lengths: bool = False
    has_reset: bool = False


class Result(NamedTuple):
    """The recorded tensor that an output or a final state of the program stands for."""

    tensor_index: int
    shape: torch.Size
    axis: Axis
    dtype: torch.dtype


class LoweredStep(NamedTuple):
    program: Program
    sources: list[Source]  # of its operands
    results: list[Result]
    # Indices of the calls that torch runs for all steps at once, before and after the program.
    prologue: list[int]
    epilogue: list[int]


class _StepLowering:
    def __init__(self, recorder: Recorder, signature: StepSignature, can_hoist: bool) -> None:
        self.recorder, self.signature = recorder, signature
        self.context = Context(recorder, signature.row_count)
        self.codes, self.layout = self.context.codes, self.context.layout
        dtypes = {tensor.dtype for tensor in recorder.tensors[: recorder.argument_count]}
        if not any(dtype.is_floating_point for dtype in dtypes):
            dtypes |= {recorder.tensors[index].dtype for index in recorder.captured}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        has_half = not dtypes.isdisjoint(_HALF_DTYPES) or torch.is_autocast_enabled("cpu")
        self.calls = CallLowering(recorder, self.context.graph, self.dtype, has_half)
        self.calls.has_unbounded_integers = True
        # Running calls again out of order needs each tensor to have one value.
        self.can_hoist = can_hoist and not any(
            is_write(recorder, call) and len(self._find_aliases(call.results[0])) > 1
            for call in recorder.calls
            if call.results[0] in recorder.varying
        )
        self.reads_state = set(range(signature.input_count, recorder.argument_count))
        self.deferred: dict[int, UnsupportedError] = {}  # with the reason for each
        self.outputs: dict[int, Value] = {}
        self.results: list[Result] = []
        self.epilogue: list[int] = []

    def _find_aliases(self, index: int) -> set[int]:
        """Returns the ids of this tensor and of the earlier ones that share its memory."""
        storage = self.recorder.tensors[index].untyped_storage()
        dense = [x for x in self.recorder.tensors[: index + 1] if x.layout is torch.strided]
        return {id(x) for x in dense if x.untyped_storage() is storage}

    def run(self) -> LoweredStep:
        recorder, signature, context = self.recorder, self.signature, self.context
        states, previous_states, state_results = self._add_arguments()
        for position, call in enumerate(recorder.calls):
            if call.results[0] in recorder.varying:
                self._lower_or_hoist(position, call)
        next_states = []
        for index, previous, result in zip(
            signature.next_state_indices, previous_states, state_results, strict=True
        ):
            if index in self.deferred:
                raise self.deferred[index]
            value = self._get_result_value(index, result.shape, result.axis)
            if signature.has_lengths:
                value = context.graph.where(self._get_mask(VALID), value, previous)
            next_states.append(value)
        for index in signature.output_indices:
            if index in self.codes or not self.can_hoist:
                self._add_output(index)
        groups = tuple(source.group for source in context.sources)
        values = tuple(states), tuple(next_states), tuple(self.outputs.values())
        program = Program(self.dtype, groups, tuple(context.widths), *values)
        results = self.results + state_results
        return LoweredStep(
            program, list(context.sources), results, self._find_prologue(), self.epilogue
        )

    def _add_arguments(self) -> tuple[list[Value], list[Value], list[Result]]:
        """Returns the states before and after any reset, and their descriptions."""
        context, signature, count = self.context, self.signature, self.signature.input_count
        axes = [*signature.state_axes, *[0] * count]
        values, results = [], []
        for index, axis in zip([*sorted(self.reads_state), *range(count)], axes, strict=True):
            tensor = self.recorder.tensors[index]
            result = Result(
                index, tensor.shape, axis if context.row_count > 1 else None, tensor.dtype
            )
            source = TensorSource("input" if index < count else "state", *result[:3])
            try:
                values.append(context.get_argument(source, tensor.numel() // context.row_count))
            except UnsupportedError as error:
                raise UnsupportedError(f"runs {error}.") from None
            results.append(result)
        state_count = len(signature.state_axes)
        states = values[:state_count]
        if signature.has_reset:
            values[:state_count] = [
                context.graph.where(self._get_mask(RESET), 0, x) for x in states
            ]
        for value, result in zip(values, results, strict=True):
            self.codes[result.tensor_index] = self.layout.encode(value, result.shape, result.axis)
        return states, values[:state_count], results[:state_count]

    def _get_mask(self, index: int) -> Value:
        source = TensorSource("input", index, (self.context.row_count,), 0)
        return self.context.get_argument(source, 1)

    def _get_result_value(self, index: int, shape: torch.Size, axis: Axis) -> Value:
        try:
            value = self.context.get_value(index, shape, axis)
        except UnsupportedError as error:
            raise UnsupportedError(f"returns a result that it computes {error}.") from None
        return self.context.graph.broadcast(value, shape.numel() // self.context.row_count)

    def _add_output(self, index: int) -> None:
        if index not in self.outputs:
            tensor = self.recorder.tensors[index]
            axis = self.context.find_axis([index], tensor.shape)
            self.outputs[index] = self._get_result_value(index, tensor.shape, axis)
            self.results.append(Result(index, tensor.shape, axis, tensor.dtype))

    def _lower_or_hoist(self, position: int, call: Call) -> None:
        operands = self.recorder.get_operand_indices(call)
        is_custom = isinstance(call.function, CustomBackward)
        if reads_state := not self.reads_state.isdisjoint(operands):
            self.reads_state.update(call.results)
        error = next((self.deferred[index] for index in operands if index in self.deferred), None)
        if error is None:
            is_better_hoisted = self.can_hoist and not reads_state and not is_custom
            if is_better_hoisted and self._prefers_torch(call, operands):
                return self.context.hoisted.update(call.results)
            try:
                return self._lower(call, operands)
            except UnsupportedError as reason:
                error = locate_error(self.recorder, call, reason)
        if is_custom or not self.can_hoist:
            raise error
        if not reads_state:
            return self.context.hoisted.update(call.results)
        self.deferred |= dict.fromkeys(call.results, error)
        self.epilogue.append(position)
        for index in operands:
            if index in self.codes:
                self._add_output(index)

    def _prefers_torch(self, call: Call, operands: Sequence[int]) -> bool:
        """An embedding's gradient may be large. Both sides could need one random draw."""
        name = describe_function(call.function).name
        return name == "embedding" or name in RANDOM or not any(i in self.codes for i in operands)

    def _find_prologue(self) -> list[int]:
        recorder, needed, positions = self.recorder, set(self.context.hoisted), []
        for position, call in reversed(list(enumerate(recorder.calls))):
            if call.results[0] in recorder.varying and not needed.isdisjoint(call.results):
                if isinstance(call.function, CustomBackward):
                    raise UnsupportedError(
                        "passes the result of an autograd.Function to an operation that seqext "
                        "doesn't compile."
                    )
                needed.update(recorder.get_operand_indices(call))
                positions.append(position)
        return positions[::-1]

    def _lower(self, call: Call, operands: Sequence[int]) -> None:
        is_custom = isinstance(call.function, CustomBackward)
        name = "" if is_custom else get_call_rule_name(self.recorder, call)
        writes, tensors = is_write(self.recorder, call), self.recorder.tensors
        if is_custom or name in RULES:
            results = [self._lower_elementwise(call, operands)]
        elif name == "setitem":
            results = [self._lower_assignment(call)]
        elif name in _MOVEMENTS and not writes:
            results = self._lower_movement(call, name)
        elif name in ROW_RULES:
            args, kwargs = self.recorder.decode_call(
                call, self.context.get_recorded, self.context.get_scalar
            )
            codes = call_rule(ROW_RULES[name], self.context, *args, **kwargs)
            pairs = zip(call.results, [codes] if isinstance(codes, Tensor) else codes, strict=True)
            results = self._finish(call, [x.reshape(tensors[i].shape) for i, x in pairs])
        else:
            raise UnsupportedError(", which seqext doesn't compile")
        if writes:
            results = [self._write(operands[0], call.results[0], results[0])]
        self.codes |= dict(zip(call.results, results, strict=True))

    def _finish(self, call: Call, results: Iterable[Tensor]) -> list[Tensor]:
        finished = []
        for index, codes in enumerate(results):
            value = self.layout.decode(codes, axis := self.layout.find_axis(codes))
            finished.append(
                self.layout.encode(self.calls.finish(call, value, index), codes.shape, axis)
            )
        return finished

    def _lower_elementwise(self, call: Call, operands: Sequence[int]) -> Tensor:
        context, shape = self.context, self.recorder.tensors[call.results[0]].shape
        axis = context.find_axis(operands, shape)
        value = self.calls.lower(
            call, lambda i: context.get_value(i, shape, axis), context.get_scalar
        )
        return self.layout.encode(value, shape, axis)

    def _lower_movement(self, call: Call, name: str) -> list[Tensor]:
        recorder, context = self.recorder, self.context
        data = recorder.get_operand_indices(
            call._replace(arguments=call.arguments[:1], keywords=())
        )
        others = recorder.get_operand_indices(call._replace(arguments=call.arguments[1:]))
        result = recorder.tensors[call.results[0]]
        if name == "expand_as":
            axis = context.find_axis([*data, *others], result.shape)
            value = self.calls.finish(call, context.get_value(data[0], result.shape, axis))
            return [self.layout.encode(value, result.shape, axis)]
        if not data or (others and not name.endswith("_as")):
            raise UnsupportedError("with a tensor as an index or a size")
        if name == "view" and result.dtype != recorder.tensors[data[0]].dtype:
            raise UnsupportedError("to change the dtype")
        axes = [self.layout.find_axis(self.codes[index]) for index in data if index in self.codes]
        codes = {
            i: context.get_codes(context.get_recorded(i), next(iter(axes), None)) for i in data
        }
        args, kwargs = recorder.decode_call(call, lambda i: codes.get(i, recorder.tensors[i]))
        if name in ("view", "view_as"):  # the codes' strides may differ
            moved: Any = codes[data[0]].reshape(result.shape)
        else:
            moved = call.function(*args, **kwargs)
        results = [moved] if isinstance(moved, Tensor) else list(moved)
        for result in results:
            self.layout.find_axis(result)  # raises if rows were mixed
        return self._finish(call, results) if call.is_detached else results

    def _lower_assignment(self, call: Call) -> Tensor:
        target, key, value = self.recorder.decode_call(
            call, self.context.get_recorded, self.context.get_scalar
        )[0]
        if self.recorder.get_operand_indices(call._replace(arguments=call.arguments[1:2])):
            raise UnsupportedError("with a tensor as an index")
        codes = self.context.get_codes(target).clone()
        shape, axis = codes[key].shape, self.layout.find_axis(codes[key])
        if isinstance(value, Recorded):
            is_fraction = value.tensor.is_floating_point()
            value = self.context.get_value(value.tensor_index, shape, axis)
        else:
            is_fraction = isinstance(value, Value)
        if is_fraction and not target.tensor.is_floating_point():
            raise UnsupportedError(f"to cast to {target.tensor.dtype}")
        value = self.calls.finish(call, self.context.graph.to_number(value))
        codes[key] = self.layout.encode(value, shape, axis)
        return codes

    def _write(self, index: int, result_index: int, new_codes: Tensor) -> Tensor:
        """Changes a tensor's codes in place, and with them those of its views."""
        aliases, tensors = self._find_aliases(result_index), self.recorder.tensors
        if index not in self.codes:
            if len(aliases) > 1:
                raise UnsupportedError("on a tensor that shares its memory with another")
            return new_codes
        storage = self.codes[index].untyped_storage()
        for other in range(max(self.codes) + 1):
            shares_codes = other in self.codes and self.codes[other].untyped_storage() is storage
            if shares_codes != (id(tensors[other]) in aliases):
                raise UnsupportedError("on a tensor that shares its memory with another")
            if shares_codes and other < self.recorder.argument_count:
                raise UnsupportedError("on a view of one of its arguments")
        return self.codes[index].copy_(new_codes)


def lower_step(recorder: Recorder, signature: StepSignature, can_hoist: bool) -> LoweredStep:
    """Raises UnsupportedError. With `can_hoist`, what can't be compiled is left to torch if the
    next state doesn't depend on it, or if it doesn't depend on the state."""
    with torch.inference_mode(False):
        return _StepLowering(recorder, signature, can_hoist).run()

"""Turns recorded elementwise calls into values of a graph."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .elementwise import CASTS, FILLS, RULES
from .functions import describe_function, get_rule_name
from .graph import CustomGradient, Graph, Operand, UnsupportedError, Value
from .recorder import Call, CustomBackward, Recorder

_HALF_DTYPES = torch.float16, torch.bfloat16
# These return one of their operands, so they are exact for integers.
_SELECTIONS = {*CASTS, *FILLS, "clone", "contiguous", "detach", "copy", "where", "where_method"}
_SELECTIONS |= {"masked_fill", "masked_assignment", "maximum", "minimum", "clamp", "clamp_tensor"}
_INTEGER_ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "abs", "sign"}
# Only the first argument's values matter to these, or not even those.
_USED_ARGUMENT_COUNTS = dict.fromkeys((*CASTS, "contiguous"), 1)


def get_call_rule_name(recorder: Recorder, call: Call) -> str:
    arguments = recorder.decode_call(call, recorder.tensors.__getitem__)
    return get_rule_name(describe_function(call.function), *arguments)


def is_write(recorder: Recorder, call: Call) -> bool:
    if isinstance(call.function, CustomBackward):
        return False
    keywords = recorder.decode_call(call, int)[1]
    return describe_function(call.function).is_write or bool(keywords.get("inplace"))


def locate_error(recorder: Recorder, call: Call, error: UnsupportedError) -> UnsupportedError:
    """`error` continues a sentence that ends with the function's name."""
    if isinstance(call.function, CustomBackward):
        return UnsupportedError(f"uses an autograd.Function whose backward {error}")
    label, location = describe_function(call.function).label, recorder.locations.get(call.results)
    separator = "" if str(error).startswith(",") else " "
    return UnsupportedError(f"uses `{label}`{separator}{error}.{location or ''}")


def call_rule[Result](rule: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        raise UnsupportedError("with arguments that seqext doesn't compile") from None
    return rule(*args, **kwargs)


class CallLowering:
    """Lowers calls, given a value for each tensor and each float that they read."""

    def __init__(
        self, recorder: Recorder, graph: Graph, dtype: torch.dtype, has_half_storage: bool = False
    ) -> None:
        """`dtype` is that of the arithmetic, in which integers are held too."""
        self.recorder, self.graph, self.dtype = recorder, graph, dtype
        self.has_half_storage = has_half_storage
        self.has_unbounded_integers = False  # the step takes or carries an integer

    def lower(
        self, call: Call, get_tensor: Callable[[int], Value], get_scalar: Callable[[int], Operand]
    ) -> Value:
        if isinstance(call.function, CustomBackward):
            return self._lower_custom_function(call, get_tensor, get_scalar)
        name = get_call_rule_name(self.recorder, call)
        if count := _USED_ARGUMENT_COUNTS.get(name):
            call = call._replace(arguments=call.arguments[:count], keywords=())
        self._check_dtypes(name, call)
        args, kwargs = self.recorder.decode_call(call, get_tensor, get_scalar)
        return self.finish(call, call_rule(RULES[name], self.graph, *args, **kwargs))

    def finish(self, call: Call, value: Value, result_index: int = 0) -> Value:
        """Applies the dtype of the call's result, and its grad mode."""
        g, result = self.graph, self.recorder.tensors[call.results[result_index]]
        if not result.is_cpu:
            raise UnsupportedError(f"with a result on {result.device}")
        if result.dtype is torch.bool:
            return g.where(value, 1, 0)
        if result.dtype is torch.float32 and self.dtype is torch.float64:
            value = g.apply("round_to_float32", value)
        elif result.dtype not in (self.dtype, torch.int64, torch.int32) and not (
            self.has_half_storage and result.dtype in _HALF_DTYPES
        ):
            raise UnsupportedError(f"with a result in {result.dtype}, in a step in {self.dtype}")
        return g.apply("detach", value) if call.is_detached else g.to_number(value)

    def _check_dtypes(self, name: str, call: Call) -> None:
        tensors = self.recorder.tensors
        dtype = tensors[call.results[0]].dtype
        operands = [tensors[index] for index in self.recorder.get_operand_indices(call)]
        if any(operand.is_complex() for operand in operands):
            raise UnsupportedError("on complex numbers")
        if dtype.is_floating_point or dtype is torch.bool:
            return
        scalars: list[float] = []
        self.recorder.decode_call(call, int, lambda i: scalars.append(self.recorder.scalars[i]))
        is_fill = name in FILLS and name != "fill"
        reads_floats = not is_fill and any(operand.is_floating_point() for operand in operands)
        if reads_floats or any(type(scalar) is float for scalar in scalars):
            raise UnsupportedError(f"to cast to {dtype}")
        is_bounded = not self.has_unbounded_integers or all(x.dtype is torch.bool for x in operands)
        if name not in _SELECTIONS and not (name in _INTEGER_ARITHMETIC and is_bounded):
            raise UnsupportedError(f"on integers ({dtype})")

    def lower_sequence(
        self,
        calls: Iterable[Call],
        values: dict[int, Value],
        get_other: Callable[[int], Value],
        get_scalar: Callable[[int], Operand],
    ) -> Callable[[int], Value]:
        """Lowers elementwise calls into `values`, and returns the function that finds a tensor's
        value. `get_other` gives that of a tensor that no call here computes."""
        recorder, aliased = self.recorder, set[int]()

        def get_tensor(index: int) -> Value:
            return values[index] if index in values else get_other(index)

        for call in calls:
            if (result := call.results[0]) not in recorder.varying:
                continue
            try:
                source = recorder.tensors[recorder.get_operand_indices(call)[0]]
                if is_write(recorder, call) and id(source) in aliased:
                    raise UnsupportedError("on a tensor that shares its memory with another")
                if not isinstance(call.function, CustomBackward):
                    name = get_call_rule_name(recorder, call)
                    if name in ("detach", "contiguous") and source is not recorder.tensors[result]:
                        aliased |= {id(source), id(recorder.tensors[result])}
                values[result] = self.lower(call, get_tensor, get_scalar)
            except UnsupportedError as error:
                raise locate_error(recorder, call, error) from None
        return get_tensor

    def _lower_custom_function(
        self, call: Call, get_tensor: Callable[[int], Value], get_scalar: Callable[[int], Operand]
    ) -> Value:
        backward: CustomBackward = call.function
        operands: list[Any] = [*map(get_tensor, self.recorder.get_operand_indices(call))]
        lowering = CallLowering(self.recorder, Graph(), self.dtype, self.has_half_storage)
        template = lowering.graph

        def add_operand(operand: Operand) -> Value:
            if operand not in operands[1:]:
                operands.append(operand)
            return template.argument("operand", operands.index(operand, 1))

        values = {backward.grad_index: template.argument("grad", 0)}
        values[call.results[0]] = template.argument("operand", 0)
        get_value = lowering.lower_sequence(
            backward.calls,
            values,
            lambda index: add_operand(get_tensor(index)),
            lambda index: add_operand(get_scalar(index)),
        )
        grads = tuple(None if i is None else get_value(i) for i in backward.input_grads)
        return self.graph.apply("custom", *operands, attributes=(CustomGradient(grads),))

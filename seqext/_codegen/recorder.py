"""Records the torch functions that a step calls, at every call and on the caller's thread.

The sequence of calls is the key of the step's kernel. Floats and captured tensors are not a part of
it: they are the kernel's arguments, so a new value compiles nothing and none can be stale.
"""

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from .._runtime.recording import recording_state
from .._runtime.torch_private import has_saved_tensors_hooks, is_traced_or_transformed
from .elementwise import RULES, is_static_exponent
from .functions import (
    FACTORIES,
    METADATA,
    POWERS,
    RANDOM,
    SHAPE_METADATA,
    FunctionInfo,
    describe_function,
    is_elementwise,
)
from .graph import UnsupportedError

_LIBRARY_DIRECTORIES = tuple(
    str(path / "_")[:-1] for path in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
_STATIC_TYPES = (
    *(int, str, type(None), type(...), torch.dtype, torch.device, torch.layout),
    *(torch.memory_format, torch.Generator),
)


class Reference:
    """Stands for a tensor, a float or a bool in a call's arguments. Equal ones are identical."""

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index


get_reference = functools.cache(Reference)


class Call(NamedTuple):
    function: Any
    # Encoded: a reference, a static value, or a tuple of a container's type and its items.
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    is_detached: bool  # it ran without gradients, in a step that has them
    results: range  # indices in `Recorder.tensors`


class CustomBackward(NamedTuple):
    """The `function` of a call whose arguments are an `autograd.Function`'s result and inputs."""

    grad_index: int  # of the tensor that its backward was given
    calls: tuple[Call, ...]
    input_grads: tuple[int | None, ...]


class Recorder(TorchFunctionMode):
    """Runs each function as it is, and notes the first reason why the step can't be compiled.

    A tensor is `varying` if it may differ between time steps. All others are complete once the step
    has run, with their autograd graphs, so kernels take them as they are.
    """

    def __init__(self, is_elementwise_only: bool = False, is_verifying: bool = False) -> None:
        """With `is_elementwise_only`, a failure stops the step. `is_verifying` adds slow checks."""
        super().__init__()
        self.is_elementwise_only, self.is_verifying = is_elementwise_only, is_verifying
        self.tensors: list[Tensor] = []
        self.varying: set[int] = set()
        self.captured: list[int] = []  # the tensors that no recorded call made
        self.scalars: list[float] = []
        self.calls: list[Call] = []
        self.locations: dict[range, str] = {}  # by a call's results, if `is_verifying`
        self.failure: str | None = None
        self.has_grad = is_grad_enabled()
        self.has_detached_calls = self.has_random_calls = False
        self._indices: dict[int, int] = {}  # by a tensor's id
        self._metadata: list[object] = []
        self._pending: list[int] = []  # results that an autograd.Function may be about to return
        self._nodes: list[object] = []
        self._is_in_backward = self._has_varying_operand = False

    def add_arguments(self, tensors: Sequence[Tensor]) -> None:
        """They are the first tensors, in this order."""
        self.tensors += tensors
        self.argument_count = len(tensors)
        self._indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.varying.update(range(len(tensors)))

    def run[Result](self, step: Callable[..., Result], *arguments: object) -> Result:
        was_recording, recording_state.is_active = recording_state.is_active, True
        try:
            with _suspend_saved_tensors_hooks():
                with self:
                    result = step(*arguments)
                if self.has_detached_calls:
                    self._finish_custom_functions()
        finally:
            recording_state.is_active = was_recording
        return result

    def get_key(self) -> Hashable:
        return tuple(self.calls), tuple(self._metadata), self.has_grad, torch.get_default_dtype()

    def get_fingerprint(self) -> Hashable:
        """What two runs of a pure step have in common, besides the key."""
        return repr(self.scalars), *[id(self.tensors[index]) for index in self.captured]

    def find_difference(self, other: "Recorder", has_same_results: bool) -> str | None:
        """Returns how another run of the step shows that it isn't pure."""
        if self.get_key() != other.get_key() or not has_same_results:
            changed = "runs other operations"
        elif repr(self.scalars) != repr(other.scalars):
            changed = "uses other constants"
        elif self.get_fingerprint() != other.get_fingerprint():
            changed = "reads other tensors, which it stores or computes outside torch,"
        else:
            return None
        return f"{changed} each time it is called. It must be a pure function of its arguments."

    def find_subnormal_scalar(self, dtype: torch.dtype) -> float | None:
        """The kernels flush such numbers to zero."""
        smallest = 2.0**-1022 if dtype is torch.float64 else 2.0**-126
        for scalar in self.scalars:
            if 0 < abs(scalar) < smallest:
                return scalar
        return None

    def get_index(self, tensor: Tensor) -> int:
        index = self._indices.get(id(tensor))
        if index is None and self._is_in_backward:  # saved tensors come back as new objects
            index = self._find_alias(tensor)
        if index is None:
            index = self._add_tensor(tensor, False)
            self.captured.append(index)
        return index

    def decode(self, encoded: Any, get_tensor: Callable[[int], object], get_scalar: Any) -> Any:
        """Returns an argument, with the given functions' results for its tensors and floats."""
        if type(encoded) is Reference:
            if encoded.kind == "bool":
                return bool(encoded.index)
            return (get_tensor if encoded.kind == "tensor" else get_scalar)(encoded.index)
        if type(encoded) is not tuple:
            return encoded
        items = [self.decode(item, get_tensor, get_scalar) for item in encoded[1:]]
        return slice(*items) if encoded[0] is slice else encoded[0](items)

    def decode_call(
        self, call: Call, get_tensor: Callable[[int], object], get_scalar: Any = None
    ) -> tuple[list[Any], dict[str, Any]]:
        getters = get_tensor, get_scalar or self.scalars.__getitem__
        keywords = {name: self.decode(value, *getters) for name, value in call.keywords}
        return [self.decode(value, *getters) for value in call.arguments], keywords

    def get_operand_indices(self, call: Call) -> list[int]:
        indices: list[int] = []
        self.decode_call(call, indices.append)
        return indices

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and not all(issubclass(overriding, Tensor) for overriding in types):
            return NotImplemented  # a wrapper of a tensor, which will call again with that
        info, kwargs = describe_function(func), kwargs or {}
        if info.is_read and info.label in ("numpy", "array"):
            func = functools.partial(_call_detached, func)
        # A dispatch mode makes visible the op with which autograd aliases a saved tensor.
        if self.failure or info.name in METADATA or info.label == "detach.default":
            return func(*args, **kwargs)
        if info.name in ("set_grad_enabled", "requires_grad"):
            self.has_detached_calls = self.has_grad
            return func(*args, **kwargs)
        is_detached = self.has_grad and not self._is_in_backward and not is_grad_enabled()
        if self._pending and not is_detached:
            self._record_custom_functions()
        scalar_count, self._has_varying_operand = len(self.scalars), False
        operands = args[1:] if info.name in FACTORIES else args
        arguments = tuple([self._encode(operand, info) for operand in operands])
        keywords = tuple([(k, self._encode(v, info)) for k, v in kwargs.items()]) if kwargs else ()
        is_varying = self._has_varying_operand
        if is_random := info.name in RANDOM and RANDOM[info.name](*args, **kwargs):
            is_varying = self.has_random_calls = True
        is_write = info.is_write or bool(kwargs and kwargs.get("inplace"))
        if is_write or kwargs.get("out") is not None:
            self._check_write(info, args, kwargs, is_detached, is_varying)
        if self.is_elementwise_only and is_varying:
            args, kwargs = self._check_elementwise(info, args, kwargs)

        is_known = not self.is_verifying or is_random or info.name in RULES
        checks_generator = not is_known and not is_traced_or_transformed()
        generator_state = torch.get_rng_state() if checks_generator else None
        result = func(*args, **kwargs)
        if generator_state is not None and not _is_generator_at(generator_state, kwargs):
            self._fail(f"draws random numbers with `{info.label}`, which seqext doesn't compile.")

        start = len(self.tensors)
        if is_write and args and isinstance(args[0], Tensor):
            self._add_tensor(args[0], is_varying)
        elif args and result is args[0] and isinstance(result, Tensor):  # a cast to its own dtype
            del self.scalars[scalar_count:]
            return result
        elif isinstance(result, Tensor):
            self._add_tensor(result, is_varying)
        else:
            for item in result if isinstance(result, tuple | list) else ():
                if isinstance(item, Tensor):
                    self._add_tensor(item, is_varying)
        results = range(start, len(self.tensors))
        if not results:
            del self.scalars[scalar_count:]
            if is_varying and result is not NotImplemented and info.name not in SHAPE_METADATA:
                self._fail(_describe_read(info))
            return result
        self.calls.append(Call(func, arguments, keywords, is_detached, results))
        if is_detached:
            self.has_detached_calls = True
            self._pending += results
        if self.is_verifying:
            self.locations[results] = get_user_location()
        return result

    def _encode(self, argument: Any, info: FunctionInfo) -> Any:
        if isinstance(argument, Tensor):
            index = self._indices.get(id(argument))
            index = self.get_index(argument) if index is None else index
            if index in self.varying:
                self._has_varying_operand = True
            return get_reference("tensor", index)
        kind = type(argument)
        if kind is bool:
            return get_reference("bool", int(argument))
        is_scalar = kind is float or (kind is int and info.has_scalars and abs(argument) > 1)
        if is_scalar and not (info.name in POWERS and is_static_exponent(argument)):
            self.scalars.append(argument)
            self._metadata.append(kind)
            return get_reference("scalar", len(self.scalars) - 1)
        if kind is float:
            self._metadata.append(kind)
        if is_scalar or kind in _STATIC_TYPES:
            return argument
        if isinstance(argument, tuple | list):
            container = list if isinstance(argument, list) else tuple
            return container, *[self._encode(item, info) for item in argument]
        if kind is slice:
            bounds = argument.start, argument.stop, argument.step
            return slice, *[self._encode(bound, info) for bound in bounds]
        if isinstance(argument, numbers.Integral):  # NumPy's
            return self._encode(int(argument), info)
        if isinstance(argument, numbers.Real):
            return self._encode(float(argument), info)
        self._fail(f"passes a {kind.__name__} to `{info.label}`, which seqext doesn't compile.")
        return None

    def _add_tensor(self, tensor: Tensor, is_varying: bool) -> int:
        index = self._indices[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        if is_varying:
            self.varying.add(index)
        else:
            metadata = tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_cpu
            self._metadata.append((index, type(tensor), tensor.layout, *metadata))
        return index

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason + get_user_location()
        if self.is_elementwise_only:
            raise UnsupportedError(self.failure)

    def _check_write(
        self, info: FunctionInfo, args: Any, kwargs: Any, is_detached: bool, is_varying: bool
    ) -> None:
        if "out" in kwargs or not (args and isinstance(args[0], Tensor)):
            return self._fail(f"uses `{info.label}` with an output that isn't its first argument.")
        index = self.get_index(args[0])
        if index < self.argument_count:
            self._fail(f"writes to one of its arguments with `{info.label}`.")
        elif is_detached and args[0].requires_grad:
            self._fail(f"uses `{info.label}` without gradients on a tensor that has one.")
        elif index not in self.varying and (is_varying or not self._is_unused_result(index)):
            self._fail(
                f"writes to a tensor that doesn't come from its arguments, with `{info.label}`."
            )

    def _is_unused_result(self, index: int) -> bool:
        """Whether the latest call made this tensor, in new memory."""
        if not self.calls or index not in self.calls[-1].results:
            return False
        call, storage = self.calls[-1], self.tensors[index].untyped_storage()
        operands = [self.tensors[i] for i in self.get_operand_indices(call)]
        return describe_function(call.function).is_write or all(
            operand.untyped_storage() is not storage for operand in operands
        )

    def _check_elementwise(self, info: FunctionInfo, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Returns the arguments, with a tensor on the CPU in place of one on another device."""
        if info.name in SHAPE_METADATA and not self._is_in_backward:
            self._fail(f"reads `{info.label}`, and must treat all units alike.")
        if not is_elementwise(info, args, kwargs) and info.name not in SHAPE_METADATA:
            self._fail(_describe_read(info) if info.is_read else describe_unsupported(info))
        if not self.captured and len(self.tensors) == len(self.varying):
            return args, kwargs

        def move_to_cpu(x: object) -> object:
            is_elsewhere = isinstance(x, Tensor) and not x.is_cpu
            return torch.ones_like(x, device="cpu") if is_elsewhere else x  # type: ignore[arg-type]

        return [*map(move_to_cpu, args)], {name: move_to_cpu(x) for name, x in kwargs.items()}

    def _find_alias(self, tensor: Tensor) -> int | None:
        def get_memory(x: Tensor) -> object:
            return x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype

        memory = get_memory(tensor)
        aliases = [i for i in self._indices.values() if get_memory(self.tensors[i]) == memory]
        same_node = [i for i in aliases if self.tensors[i].grad_fn is tensor.grad_fn]
        return max(same_node or aliases, default=None)

    def _record_custom_functions(self) -> None:
        """No mode sees `Function.apply`. It shows as a node on a result made without gradients."""
        pending, self._pending = self._pending, []
        for index in pending:
            tensor = self.tensors[index]
            node = tensor.grad_fn
            if isinstance(node, BackwardCFunction) and self._indices[id(tensor)] == index:
                try:
                    self._record_backward(index, node)
                except UnsupportedError as error:
                    self.failure = None
                    name = type(node).__name__.removesuffix("Backward")
                    self._fail(f"uses the autograd.Function {name}, which {error}")

    def _finish_custom_functions(self) -> None:
        if self._pending and not self.failure:
            self._record_custom_functions()
        for index in self.varying:
            node = self.tensors[index].grad_fn
            if isinstance(node, BackwardCFunction) and node not in self._nodes:
                self._fail("uses an autograd.Function whose forward enables gradients.")

    def _find_edge(self, node: Any, output_index: int) -> int:
        if hasattr(node, "variable"):  # a leaf
            return self.get_index(node.variable)
        for index in self._indices.values():
            if (x := self.tensors[index]).grad_fn is node and x.output_nr == output_index:
                return index
        raise UnsupportedError("has an input that its forward doesn't use.")

    def _record_backward(self, index: int, node: Any) -> None:
        inputs = [self._find_edge(*edge) for edge in node.next_functions if edge[0] is not None]
        if self.varying.isdisjoint([index, *inputs]):
            return
        result = self.tensors[index]
        if node in self._nodes or result.output_nr or index not in self.varying:
            raise UnsupportedError("must return one tensor, computed from its inputs.")
        self._nodes.append(node)
        result_index = self._add_tensor(result, True)
        grad_index = self._add_tensor(torch.ones_like(result), True)
        outer = self.calls, self.is_elementwise_only
        self.calls, self.is_elementwise_only, self._is_in_backward = [], True, True
        try:
            with torch.no_grad(), self:
                grads = node.apply(self.tensors[grad_index])
            grads = grads if isinstance(grads, tuple) else (grads,)
            input_grads = [
                None if grad is None else self.get_index(grad)
                for grad, is_needed in zip(grads, node.needs_input_grad, strict=False)
                if is_needed
            ]
            backward = CustomBackward(grad_index, tuple(self.calls), tuple(input_grads))
        except (TypeError, RuntimeError) as error:
            raise UnsupportedError(f"fails in backward: {error}") from error
        finally:
            (self.calls, self.is_elementwise_only), self._is_in_backward = outer, False
        if len(input_grads) != len(inputs):
            raise UnsupportedError("returns too few gradients from backward.")
        arguments = tuple(get_reference("tensor", i) for i in (index, *inputs))
        self.calls.append(Call(backward, arguments, (), False, range(result_index, grad_index)))


def _call_detached(function: Any, tensor: Tensor, *args: object, **kwargs: object) -> object:
    """For a conversion to NumPy: the tensor may need a gradient only because it is recorded."""
    return function(tensor.detach(), *args, **kwargs)


def _is_generator_at(state: Tensor, keywords: dict[str, object]) -> bool:
    return keywords.get("generator") is None and torch.equal(state, torch.get_rng_state())


def _suspend_saved_tensors_hooks() -> contextlib.AbstractContextManager[None]:
    """Checkpointing counts the saved tensors, and its two passes may record different times."""
    if not has_saved_tensors_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def describe_unsupported(info: FunctionInfo) -> str:
    return f"uses `{info.label}`, which isn't one of the elementwise operations that it may use."


def _describe_read(info: FunctionInfo) -> str:
    return f"branches on a tensor's values, or reads them (`{info.label}`). Use torch.where."


def get_user_location() -> str:
    """Returns the innermost line on the stack that is neither torch's nor seqext's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
        frame = frame.f_back
    return f'\n  File "{frame.f_code.co_filename}", line {frame.f_lineno}' if frame else ""

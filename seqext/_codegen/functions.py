"""What the recorder knows about a torch function before it runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .elementwise import ALIASES, RULES

# Attributes that are the same at every time step.
METADATA = {
    *("dtype", "device", "layout", "is_floating_point", "is_complex", "ndim"),
    *("dim", "ndimension", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "hash"),
}
SHAPE_METADATA = {"shape", "size", "numel", "nelement", "len"}
# Their exponent selects the operations, if `is_static_exponent`.
POWERS = {"pow", "norm", "normalize", "linalg_norm", "linalg_vector_norm"}
# These take only the dtype and the device of their first argument.
FACTORIES = {"new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
_READS = {"bool", "float", "int", "index", "item", "tolist", "numpy", "array", "any", "all"}
_WRITE_OPERATORS = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior"}
_WRITE_OPERATORS |= {"ixor", "imod", "ifloordiv", "ilshift", "irshift"}
# An integer argument of these is an operand, and never a dimension or a size.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "rpow", "eq", "ne", "lt", "le", "gt"}
_ARITHMETIC |= {"ge", "clamp", "clamp_min", "clamp_max", "where", "masked_fill", "full_like"}


def _is_dropout_random(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> bool:
    return training and train


def _is_layer_random(*args: Any) -> bool:
    """The arguments end with dropout, train, bidirectional and batch_first."""
    return bool(args[-4] and args[-3])


# Whether a call with these arguments draws random numbers.
RANDOM: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        (
            *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "bernoulli"),
            *("normal", "uniform", "exponential", "multinomial", "gumbel_softmax"),
        ),
        lambda *args, **kwargs: True,
    ),
    "dropout": _is_dropout_random,
    **{name: _is_layer_random for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}


class FunctionInfo(NamedTuple):
    name: str  # one for all spellings; empty for a function that isn't torch's own
    label: str  # for messages
    is_write: bool  # to its first argument
    is_read: bool  # it turns a tensor's values into Python's
    has_scalars: bool


@functools.lru_cache(4096)
def describe_function(function: Any) -> FunctionInfo:
    spelling = getattr(function, "__name__", type(function).__name__)
    is_setter = spelling == "__set__"
    if spelling in ("__get__", "__set__"):
        function = getattr(function.__self__, "fget", function.__self__)
        spelling = function.__name__
    label = name = spelling.strip("_")
    is_operator = spelling.startswith("__")
    is_write = is_setter or (name in _WRITE_OPERATORS if is_operator else spelling.endswith("_"))
    if is_operator and is_write and name != "setitem":
        name = name[1:]
    is_read = name in _READS and (is_operator or name not in RULES)
    if function is Tensor.where:
        name = "where_method"
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or "torch"
    is_torch = module.partition(".")[0] == "torch" and "_ops" not in module.split(".")
    name = ALIASES.get(name, name) if is_torch and not is_read and not is_setter else ""
    label = label if is_operator else spelling.lstrip("_")
    return FunctionInfo(name, label, is_write, is_read, name in _ARITHMETIC)


def get_rule_name(info: FunctionInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Returns the name of the elementwise overload that these tensors select, if there is one."""
    second = args[1] if len(args) > 1 else kwargs.get("other")
    if info.name in ("max", "min") and isinstance(second, Tensor):
        return f"{info.name}imum"
    if info.name in ("clamp", "clamp_min", "clamp_max"):
        bounds = *args[1:], kwargs.get("min"), kwargs.get("max")
        return info.name + "_tensor" * any(isinstance(bound, Tensor) for bound in bounds)
    if info.name == "setitem" and isinstance(second, Tensor) and second.dtype is torch.bool:
        is_one_value = not isinstance(args[2], Tensor) or args[2].numel() == 1
        if second.shape == args[0].shape and is_one_value:
            return "masked_assignment"
    if info.name in ("view_as", "expand_as") and args[0].shape == getattr(second, "shape", None):
        return "contiguous"
    if info.name == "dropout" and not _is_dropout_random(*args, **kwargs):
        return "contiguous"
    return info.name


def is_elementwise(info: FunctionInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return info.name in RULES or get_rule_name(info, args, kwargs) in RULES

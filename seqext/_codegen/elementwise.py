"""torch's elementwise functions, by name, in terms of the graph's few operations.

Each takes the graph and then torch's own arguments. Conditions are written so that the derivative
of the expression is autograd's at every kink, and so that NaN propagates as in torch.
"""

import math
from collections.abc import Callable

import torch

from .graph import COMPARISONS, FUNCTIONS, Graph, Operand, UnsupportedError, Value

type Rule = Callable[..., Value]

MAX_STATIC_EXPONENT = 8  # multiples of 1/2 up to this become products and a square root


def _make_unary(op: str) -> Rule:
    return lambda g, input: g.apply(op, input)


def _make_binary(op: str) -> Rule:
    return lambda g, input, other: g.apply(op, input, other)


def _make_scaled(op: str) -> Rule:
    return lambda g, input, other, *, alpha=1: g.apply(op, input, g.apply("mul", other, alpha))


def _make_power(exponent: float) -> Rule:
    return lambda g, input: lower_power(g, input, exponent)


def _make_fill(number: float) -> Rule:
    return lambda g, input, **options: g.constant(number)


def _lower_division(g: Graph, input: Operand, other: Operand, rounding_mode: None = None) -> Value:
    if rounding_mode:
        raise UnsupportedError(f"with rounding_mode={rounding_mode!r}")
    return g.apply("div", input, other)


def is_static_exponent(exponent: float) -> bool:
    return abs(exponent) <= MAX_STATIC_EXPONENT and 2 * exponent % 1 == 0


def lower_power(g: Graph, input: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or not is_static_exponent(exponent):
        return g.apply("pow", input, exponent)
    if exponent in (0, 1):
        return g.to_number(input if exponent else 1)
    return g.apply("static_pow", input, attributes=(float(exponent),))


def lower_sign(g: Graph, input: Value) -> Value:
    return g.where(input > 0, 1, g.where(input < 0, -1, 0))


def _is_clamp_differentiable_at_bounds() -> bool:
    """It is in torch 2.11. In 2.16 the gradient there is 0, or shared with a tensor bound."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.zeros((), device="cpu", requires_grad=True).clamp(max=0).grad_fn
        return bool(node and node(torch.ones((), device="cpu")))  # type: ignore[operator]


_CLAMP_PASSES_BOUNDS = _is_clamp_differentiable_at_bounds()


def _make_clamp(has_tensor_bounds: bool) -> Rule:
    def lower(g: Graph, input: Value, min: Value | None = None, max: Value | None = None) -> Value:
        for side, extremum, bound in (("l", "maximum", min), ("g", "minimum", max)):
            if bound is None:
                continue
            if has_tensor_bounds and not _CLAMP_PASSES_BOUNDS:
                input = g.apply(extremum, input, bound)
                continue
            is_outside = g.apply(side + ("t" if _CLAMP_PASSES_BOUNDS else "e"), input, bound)
            is_outside = is_outside | g.is_nan(bound) if isinstance(bound, Value) else is_outside
            input = g.where(is_outside, bound, input)
        return input

    return lower


def _make_clamp_rules(clamp: Rule) -> dict[str, Rule]:
    return {
        "clamp": clamp,
        "clamp_min": lambda g, input, min: clamp(g, input, min=min),
        "clamp_max": lambda g, input, max: clamp(g, input, max=max),
    }


def _lower_hardtanh(
    g: Graph, input: Value, min_val: Operand = -1, max_val: Operand = 1, inplace: bool = False
) -> Value:
    return g.where(input <= min_val, min_val, g.where(input >= max_val, max_val, input))


def _lower_hardsigmoid(g: Graph, input: Value, inplace: bool = False) -> Value:
    return g.where(input <= -3, 0, g.where(input >= 3, 1, (input + 3) / 6))


def _lower_elu(g: Graph, input: Value, alpha: Operand = 1, inplace: bool = False) -> Value:
    return g.where(input > 0, input, g.apply("expm1", g.where(input > 0, 0, input)) * alpha)


def _lower_celu(g: Graph, input: Value, alpha: Operand = 1, inplace: bool = False) -> Value:
    negative = g.apply("expm1", g.where(input > 0, 0, input) / alpha) * alpha
    return g.where(input > 0, input, negative)


def _lower_softplus(g: Graph, input: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    is_linear = input * beta > threshold
    result = g.apply("log1p", g.apply("exp", g.where(is_linear, 0, input * beta)))
    return g.where(is_linear, input, result / beta if beta != 1 else result)


def _lower_log_sigmoid(g: Graph, input: Value) -> Value:
    exponential = g.apply("exp", g.where(input < 0, input, -input))
    return g.where(input < 0, input, 0) - g.apply("log1p", exponential)


def _lower_logaddexp(g: Graph, input: Value, other: Value) -> Value:
    larger, smaller = g.where(input > other, input, other), g.where(input > other, other, input)
    are_equal_infinities = g.apply("eq", input, other) & g.is_infinite(input)
    difference = g.where(are_equal_infinities, 0, smaller - larger)
    return larger + g.apply("log1p", g.apply("exp", difference))


def _lower_gelu(g: Graph, input: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        cubic = input + 0.044715 * lower_power(g, input, 3)
        return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * cubic).tanh())
    return 0.5 * input * (1 + g.apply("erf", input * math.sqrt(0.5)))


def _lower_lerp(g: Graph, input: Value, end: Value, weight: Operand) -> Value:
    difference, is_near_start = end - input, g.apply("lt", g.apply("abs", weight), 0.5)
    return g.where(is_near_start, input + difference * weight, end - difference * (1 - weight))


def _lower_softshrink(g: Graph, input: Value, lambd: Operand = 0.5) -> Value:
    return g.where(input > lambd, input - lambd, g.where(input < -lambd, input + lambd, input * 0))


def _lower_cast(g: Graph, input: Value, *args: object, **options: object) -> Value:
    """`lower_elementwise` applies the result's dtype."""
    return input


def _lower_masked_assignment(g: Graph, input: Value, mask: Value, value: Operand) -> Value:
    return g.where(mask, value, input)


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
CASTS = ("bfloat16", "bool", "double", "float", "half", "int", "long", "to", "type", "type_as")
FILLS = ("empty_like", "full_like", "ones_like", "zeros_like", "fill", "zero")

RULES: dict[str, Rule] = {
    **{name: _make_unary(name) for name in (*FUNCTIONS, "neg", "detach")},
    **{name: _make_binary(name) for name in (*COMPARISONS, "mul", "maximum", "minimum")},
    **dict.fromkeys((*CASTS, "clone", "contiguous", "positive"), _lower_cast),
    **dict.fromkeys(("empty_like", "zeros_like", "zero"), _make_fill(0)),
    "ones_like": _make_fill(1),
    "full_like": lambda g, input, fill_value, **options: g.to_number(fill_value),
    "fill": lambda g, input, value: g.to_number(value),
    "copy": lambda g, input, other, non_blocking=False: other,
    "add": _make_scaled("add"),
    "sub": _make_scaled("sub"),
    "rsub": lambda g, input, other, *, alpha=1: other - input * alpha,
    "div": _lower_division,
    "rdiv": lambda g, input, other: other / input,
    "pow": lower_power,
    "rpow": lambda g, input, other: lower_power(g, other, input),
    "square": _make_power(2),
    "reciprocal": _make_power(-1),
    "rsqrt": _make_power(-0.5),
    "ceil": lambda g, input: -g.apply("floor", -input),
    "sign": lower_sign,
    "addcmul": lambda g, input, tensor1, tensor2, *, value=1: input + tensor1 * value * tensor2,
    "addcdiv": lambda g, input, tensor1, tensor2, *, value=1: input + tensor1 * value / tensor2,
    "lerp": _lower_lerp,
    "logaddexp": _lower_logaddexp,
    **dict.fromkeys(("logical_and", "bitwise_and"), _make_binary("and")),
    **dict.fromkeys(("logical_or", "bitwise_or"), _make_binary("or")),
    **dict.fromkeys(("logical_not", "bitwise_not"), _make_unary("not")),
    "isnan": lambda g, input: g.is_nan(input),
    "isinf": lambda g, input: g.is_infinite(input),
    "where": lambda g, condition, input, other: g.where(condition, input, other),
    "where_method": lambda g, input, condition, other: g.where(condition, input, other),
    "masked_fill": _lower_masked_assignment,
    "masked_assignment": _lower_masked_assignment,
    **{
        name + "_tensor" * has_tensor_bounds: rule
        for has_tensor_bounds in (False, True)
        for name, rule in _make_clamp_rules(_make_clamp(has_tensor_bounds)).items()
    },
    "relu": lambda g, input, inplace=False: input.relu(),
    "relu6": lambda g, input, inplace=False: _lower_hardtanh(g, input, 0, 6),
    "leaky_relu": lambda g, input, negative_slope=0.01, inplace=False: g.where(
        input > 0, input, input * negative_slope
    ),
    "threshold": lambda g, input, threshold, value, inplace=False: g.where(
        input <= threshold, value, input
    ),
    "hardtanh": _lower_hardtanh,
    "hardsigmoid": _lower_hardsigmoid,
    "hardswish": lambda g, input, inplace=False: input * _lower_hardsigmoid(g, input),
    "elu": _lower_elu,
    "celu": _lower_celu,
    "selu": lambda g, input, inplace=False: _lower_elu(g, input, _SELU_ALPHA) * _SELU_SCALE,
    "softplus": _lower_softplus,
    "softshrink": _lower_softshrink,
    "softsign": lambda g, input: input / (g.apply("abs", input) + 1),
    "tanhshrink": lambda g, input: input - input.tanh(),
    "log_sigmoid": _lower_log_sigmoid,
    "silu": lambda g, input, inplace=False: input * input.sigmoid(),
    "mish": lambda g, input, inplace=False: input * _lower_softplus(g, input).tanh(),
    "gelu": _lower_gelu,
}

# Other spellings, without their underscores.
ALIASES = {
    **{"radd": "add", "subtract": "sub", "rmul": "mul", "multiply": "mul", "negative": "neg"},
    **dict.fromkeys(("divide", "true_divide", "truediv"), "div"),
    **{"rtruediv": "rdiv", "absolute": "abs", "arctan": "atan", "sgn": "sign", "clip": "clamp"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not", "pos": "positive"},
    **{f"special_{name}": name for name in ("erf", "exp2", "expm1", "log1p", "round")},
    **{"special_expit": "sigmoid", "data": "detach"},
}

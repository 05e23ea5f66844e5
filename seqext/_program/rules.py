"""torch's functions that read whole rows or draw random numbers, by name.

Each takes the context and then torch's own arguments, with a `Recorded` for a tensor and a value
for a float. It returns the codes of its results, in any shape that has the right order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._codegen.elementwise import lower_power
from .._codegen.graph import Operand, UnsupportedError, Value
from .._core.cells import CELLS, Cell
from .context import Context, Recorded
from .sources import RangeSource, WeightSource

type Codes = Tensor | Sequence[Tensor]
type Rule = Callable[..., Codes]
type Dims = int | Sequence[int] | None


def _get_dims(x: Recorded, dim: Dims) -> list[int]:
    if isinstance(dim, bool | Recorded) or not x.tensor.dim():
        raise UnsupportedError("with arguments that seqext doesn't compile")
    dims = [dim] if isinstance(dim, int) else dim or range(x.tensor.dim())
    return sorted(d % x.tensor.dim() for d in dims)


def _map_in_order(c: Context, x: Recorded, dim: Dims, function: Callable[[Value], Value]) -> Tensor:
    """For a result that keeps the dimensions `dim`. Only a single one may change its size."""
    dims = _get_dims(x, dim)
    codes = c.layout.map_groups(c.get_codes(x), dims, function)
    codes = codes.unflatten(-1, [x.tensor.shape[d] for d in dims]) if len(dims) > 1 else codes
    return codes.movedim(tuple(range(-len(dims), 0)), tuple(dims))


def _sum(x: Value) -> Value:
    return x.graph.reduce("sum", x)


def _mean(x: Value) -> Value:
    return _sum(x) / x.width


def _amax(x: Value) -> Value:
    """Equal maxima share the gradient."""
    # Computed again in another loop, `x` could round differently, and not equal its maximum.
    x = x.graph.materialize(x)
    g, largest = x.graph, x.graph.reduce("max", x)
    is_largest = g.apply("eq", x, largest)
    mean = _sum(g.where(is_largest & (g.apply("abs", x) < math.inf), x, 0)) / _sum(is_largest)
    return largest + (mean - g.apply("detach", mean))


def _logsumexp(x: Value) -> Value:
    g, largest = x.graph, x.graph.reduce("max", x)
    shift = g.where(g.is_infinite(largest), 0, largest)
    return g.apply("log", _sum(g.apply("exp", x - shift))) + shift


def _sqrt(x: Value) -> Value:
    """With a derivative of 0 at 0, as in torch's norms."""
    is_zero = x.graph.apply("eq", x, 0)
    return x.graph.where(is_zero, 0, x.graph.apply("sqrt", x.graph.where(is_zero, 1, x)))


def _norm(x: Value, order: object) -> Value:
    if order not in (1, 2, None, "fro"):
        raise UnsupportedError("with an order other than 1 or 2")
    return _sum(x.graph.apply("abs", x)) if order == 1 else _sqrt(_sum(x * x))


def _make_reduction(function: Callable[[Value], Value]) -> Rule:
    def lower(
        c: Context,
        input: Recorded,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if input.tensor.dtype.itemsize > 1 and not input.tensor.is_floating_point():
            raise UnsupportedError("on integers")
        if dtype is not None and not dtype.is_floating_point:
            raise UnsupportedError(f"to cast to {dtype}")
        return c.layout.map_groups(c.get_codes(input), _get_dims(input, dim), function)

    return lower


def _make_extremum(sign: int) -> Rule:
    """`max` or `min`, of which only the first extremum gets a gradient."""

    def lower(c: Context, input: Recorded, dim: Dims = None, keepdim: bool = False) -> Codes:
        if dim is None:
            return ROW_RULES["amax" if sign > 0 else "amin"](c, input)
        g, codes, dims = c.graph, c.get_codes(input), _get_dims(input, dim)

        def select(x: Value) -> Value:
            is_first = g.apply("eq", g.column_indices(x.width), g.argmax(x * sign))
            return _sum(g.where(is_first, x, 0))

        return [c.layout.map_groups(codes, dims, f) for f in (select, lambda x: g.argmax(x * sign))]

    return lower


def _make_variance(finish: Callable[[Value], Value]) -> Rule:
    def lower(
        c: Context,
        input: Recorded,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Operand | None = None,
    ) -> Tensor:
        def compute(x: Value) -> Value:
            count = x.width - (int(unbiased) if correction is None else correction)
            return finish(_sum(lower_power(c.graph, x - _mean(x), 2)) / count)

        return c.layout.map_groups(c.get_codes(input), _get_dims(input, dim), compute)

    return lower


def _lower_norm(
    c: Context,
    input: Recorded,
    p: object = 2,
    dim: Dims = None,
    keepdim: bool = False,
    out: None = None,
    dtype: None = None,
    *,
    ord: object = None,
) -> Tensor:
    order = p if ord is None else ord
    return c.layout.map_groups(c.get_codes(input), _get_dims(input, dim), lambda x: _norm(x, order))


def _lower_normalize(
    c: Context,
    input: Recorded,
    p: object = 2,
    dim: Dims = 1,
    eps: Operand = 1e-12,
    out: None = None,
) -> Tensor:
    def normalize(x: Value) -> Value:
        norm = _norm(x, p)
        return x / c.graph.where(norm < eps, eps, norm)

    return _map_in_order(c, input, dim, normalize)


def _softmax(x: Value) -> Value:
    exponential = x.graph.apply("exp", x - x.graph.reduce("max", x))
    return exponential * x.graph.apply("nonzero_div", 1, _sum(exponential))


def _log_softmax(x: Value) -> Value:
    shifted = x - x.graph.reduce("max", x)
    return shifted - x.graph.apply("log", _sum(x.graph.apply("exp", shifted)))


def _make_softmax(function: Callable[[Value], Value]) -> Rule:
    def lower(c: Context, input: Recorded, dim: Dims = None, *_: object, **__: object) -> Tensor:
        if dim is None:
            raise UnsupportedError("without `dim`")
        return _map_in_order(c, input, dim, function)

    return lower


def _standardize(x: Value, eps: Operand, is_centered: bool = True) -> Value:
    x = x - _mean(x) if is_centered else x
    return x * x.graph.apply("positive_rsqrt", _mean(x * x) + eps)


def _apply_affine(c: Context, x: Value, weight: Recorded | None, bias: Recorded | None) -> Value:
    x = x if weight is None else x * c.get_vector(weight)
    return x if bias is None else x + c.get_vector(bias)


def _lower_layer_norm(
    c: Context,
    input: Recorded,
    normalized_shape: Sequence[int],
    weight: Recorded | None = None,
    bias: Recorded | None = None,
    eps: Operand = 1e-5,
) -> Tensor:
    dims = range(-len(normalized_shape), 0)
    return _map_in_order(
        c, input, dims, lambda x: _apply_affine(c, _standardize(x, eps), weight, bias)
    )


def _lower_rms_norm(
    c: Context,
    input: Recorded,
    normalized_shape: Sequence[int],
    weight: Recorded | None = None,
    eps: Operand | None = None,
) -> Tensor:
    dims, default_eps = (
        range(-len(normalized_shape), 0),
        2.0 ** -(52 if input.tensor.itemsize > 4 else 23),
    )
    offset = default_eps if eps is None else eps
    return _map_in_order(
        c, input, dims, lambda x: _apply_affine(c, _standardize(x, offset, False), weight, None)
    )


def _lower_group_norm(
    c: Context,
    input: Recorded,
    num_groups: int,
    weight: Recorded | None = None,
    bias: Recorded | None = None,
    eps: Operand = 1e-5,
) -> Tensor:
    if input.tensor.dim() != 2:
        raise UnsupportedError("on a tensor that isn't (batch, channels)")

    def normalize(x: Value) -> Value:
        groups = [_standardize(group, eps) for group in _split(x, num_groups)]
        return _apply_affine(c, c.graph.concat(groups), weight, bias)

    return _map_in_order(c, input, 1, normalize)


def _lower_batch_norm(
    c: Context,
    input: Recorded,
    running_mean: Recorded,
    running_var: Recorded,
    weight: Recorded | None = None,
    bias: Recorded | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> Tensor:
    if training:
        raise UnsupportedError("with the statistics of the batch")
    mean, scale = (
        c.get_vector(running_mean),
        c.graph.apply("positive_rsqrt", c.get_vector(running_var) + eps),
    )
    return _map_in_order(c, input, 1, lambda x: _apply_affine(c, (x - mean) * scale, weight, bias))


def _split(x: Value, count: int) -> list[Value]:
    width = x.width // count
    return [x.graph.slice(x, index * width, width) for index in range(count)]


def _lower_glu(c: Context, input: Recorded, dim: int = -1) -> Tensor:
    return _map_in_order(c, input, dim, lambda x: _split(x, 2)[0] * _split(x, 2)[1].sigmoid())


def _lower_prelu(c: Context, input: Recorded, weight: Recorded) -> Tensor:
    return _map_in_order(c, input, 1, lambda x: c.graph.where(x > 0, x, x * c.get_vector(weight)))


def _lower_linear(
    c: Context, input: Recorded, weight: Recorded, bias: Recorded | None = None
) -> Tensor:
    if bias is not None and bias.tensor.dim() > 1:
        raise UnsupportedError("with a bias that isn't a vector")
    return _map_in_order(c, input, -1, lambda x: c.apply_linear(x, weight, bias))


def _lower_matmul(c: Context, input: Recorded, other: Recorded) -> Tensor:
    if input.tensor_index in c.recorder.varying:
        return _map_in_order(c, input, -1, lambda x: c.apply_linear(x, other, is_transposed=True))
    return _map_in_order(c, other, -min(other.tensor.dim(), 2), lambda x: c.apply_linear(x, input))


def _lower_addmm(c: Context, input: Recorded, mat1: Recorded, mat2: Recorded) -> Tensor:
    product = _lower_matmul(c, mat1, mat2)
    axis = c.layout.find_axis(product)
    total = c.layout.decode(product, axis) + c.get_value(input.tensor_index, product.shape, axis)
    return c.layout.encode(total, product.shape, axis)


def _lower_embedding(
    c: Context,
    input: Recorded,
    weight: Recorded,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: Operand = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if not isinstance(input, Recorded) or input.tensor.is_floating_point():
        raise UnsupportedError("with arguments that seqext doesn't compile")
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise UnsupportedError("with max_norm, scale_grad_by_freq or sparse")
    c.check_invariant(weight)
    g, (size, width) = c.graph, weight.tensor.shape
    table = c.add_source(WeightSource("table", weight.tensor_index), width)

    def look_up(index: Value) -> Value:
        row = g.lookup(index, table, size, width)
        if padding_idx is None:
            return row
        return g.where(g.apply("eq", index, padding_idx % size), g.apply("detach", row), row)

    return c.layout.map_groups(c.get_codes(input)[..., None], [-1], look_up)


def _lower_one_hot(c: Context, input: Recorded, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise UnsupportedError("without `num_classes`")
    g, table = c.graph, c.add_source(RangeSource(num_classes), 1)

    def encode(index: Value) -> Value:
        checked = g.lookup(index, table, num_classes, 1)
        return g.to_number(g.apply("eq", g.column_indices(num_classes), checked))

    return c.layout.map_groups(c.get_codes(input)[..., None], [-1], encode)


def _make_random(distribution: str, combine: Callable[[Value, Value], Value]) -> Rule:
    """`combine` takes the input and the noise."""

    def lower(c: Context, input: Recorded, *, dtype: None = None) -> Tensor:
        return _map_with_noise(c, input, distribution, combine)

    return lower


def _map_with_noise(
    c: Context, input: Recorded, distribution: str, combine: Callable[[Value, Value], Value]
) -> Tensor:
    codes = c.get_codes(input)
    x = c.layout.decode(codes, axis := c.layout.find_axis(codes))
    return c.layout.encode(combine(x, c.draw_noise(distribution, x.width)), codes.shape, axis)


def _drop(x: Value, noise: Value, probability: Operand) -> Value:
    return x * x.graph.where(noise >= probability, x.graph.apply("div", 1, 1 - probability), 0)


def _lower_dropout(
    c: Context, input: Recorded, p: Operand = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return _map_with_noise(c, input, "uniform_", lambda x, noise: _drop(x, noise, p))


def _lower_multinomial(
    c: Context, input: Recorded, num_samples: int, replacement: bool = False
) -> Tensor:
    if num_samples != 1:
        raise UnsupportedError("with more than one sample")
    noise = c.draw_noise
    return _map_in_order(c, input, -1, lambda x: c.graph.argmax(x / noise("exponential_", x.width)))


def _lower_gumbel_softmax(
    c: Context, logits: Recorded, tau: Operand = 1, hard: bool = False, eps: Any = 0, dim: int = -1
) -> Tensor:
    g = c.graph

    def sample(x: Value) -> Value:
        soft = _softmax((x - g.apply("log", c.draw_noise("exponential_", x.width))) / tau)
        is_largest = g.apply("eq", g.column_indices(x.width), g.argmax(soft))
        return is_largest - g.apply("detach", soft) + soft if hard else soft

    return _map_in_order(c, logits, dim, sample)


def _step_cell(
    c: Context, cell: Cell, x: Value, state: Sequence[Value], weights: Sequence[Recorded | None]
) -> list[Value]:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    assert weight_ih and weight_hh
    projections = (
        c.apply_linear(x, weight_ih, bias_ih),
        c.apply_linear(state[0], weight_hh, bias_hh),
    )
    step: Any = cell.step
    return list(step(*(_split(projection, cell.gates) for projection in projections), state, ()))


def _get_rows(c: Context, codes: Tensor) -> Value:
    """Of `(batch, features)`."""
    if len(codes) != c.row_count:
        raise UnsupportedError("on a batch other than the step's")
    return c.layout.decode(codes, 0 if c.row_count > 1 else None)


def _encode_rows(c: Context, values: Sequence[Value]) -> Tensor:
    """Returns `(len(values), batch, features)`."""
    return c.layout.join_groups(values, (len(values), c.row_count), 1 if c.row_count > 1 else None)


def _make_cell(cell: Cell) -> Rule:
    def lower(c: Context, input: Recorded, hx: Any, *weights: Recorded | None) -> Codes:
        tensors = input, *([hx] if isinstance(hx, Recorded) else hx)
        x, *state = (_get_rows(c, c.get_codes(tensor)) for tensor in tensors)
        next_state = _step_cell(c, cell, x, state, (*weights, None, None)[:4])
        return [_encode_rows(c, [value]) for value in next_state]

    return lower


def _make_layer(cell: Cell) -> Rule:
    def lower(
        c: Context,
        input: Recorded,
        hx: Any,
        params: Sequence[Recorded],
        has_biases: bool,
        num_layers: int,
        dropout: Operand,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Codes:
        if input.tensor.dim() != 3 or input.tensor.shape[int(batch_first)] != 1 or bidirectional:
            raise UnsupportedError("on more than one step, or in two directions")
        x = _get_rows(c, c.get_codes(input, int(not batch_first)).squeeze(int(batch_first)))
        states = [c.get_codes(tensor, 1) for tensor in ([hx] if isinstance(hx, Recorded) else hx)]
        count, next_states = len(params) // num_layers, []
        for layer in range(num_layers):
            weights = params[layer * count : (layer + 1) * count]
            if layer and train and dropout:
                x = _drop(x, c.draw_noise("uniform_", x.width), dropout)
            state = [_get_rows(c, codes[layer]) for codes in states]
            state = _step_cell(c, cell, x, state, (*weights[: 2 + 2 * has_biases], None, None)[:4])
            x = state[0] = c.apply_linear(state[0], weights[-1]) if count % 2 else state[0]
            next_states.append(state)
        return [_encode_rows(c, values) for values in ([x], *zip(*next_states, strict=True))]

    return lower


ROW_RULES: dict[str, Rule] = {
    "sum": _make_reduction(_sum),
    "mean": _make_reduction(_mean),
    "amax": _make_reduction(_amax),
    "amin": _make_reduction(lambda x: -_amax(-x)),
    "argmax": _make_reduction(lambda x: x.graph.argmax(x)),
    "argmin": _make_reduction(lambda x: x.graph.argmax(-x)),
    "logsumexp": _make_reduction(_logsumexp),
    "max": _make_extremum(1),
    "min": _make_extremum(-1),
    "var": _make_variance(lambda x: x),
    "std": _make_variance(_sqrt),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _lower_norm),
    "normalize": _lower_normalize,
    "softmax": _make_softmax(_softmax),
    "log_softmax": _make_softmax(_log_softmax),
    "layer_norm": _lower_layer_norm,
    "rms_norm": _lower_rms_norm,
    "group_norm": _lower_group_norm,
    "batch_norm": _lower_batch_norm,
    "glu": _lower_glu,
    "prelu": _lower_prelu,
    "linear": _lower_linear,
    **dict.fromkeys(("matmul", "mm", "mv"), _lower_matmul),
    "addmm": _lower_addmm,
    "embedding": _lower_embedding,
    "one_hot": _lower_one_hot,
    **dict.fromkeys(("rand_like", "uniform"), _make_random("uniform_", lambda x, noise: noise)),
    "exponential": _make_random("exponential_", lambda x, noise: noise),
    "randn_like": _make_random("normal_", lambda x, noise: noise),
    "bernoulli": _make_random("uniform_", lambda x, noise: x.graph.to_number(noise < x)),
    "dropout": _lower_dropout,
    "multinomial": _lower_multinomial,
    "gumbel_softmax": _lower_gumbel_softmax,
    **{f"{x.torch_op}_cell": _make_cell(x) for x in CELLS.values() if x.torch_op},
    **{x.torch_op: _make_layer(x) for x in CELLS.values() if x.torch_op},
}

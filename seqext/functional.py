"""The layers as functions, with the weights passed in."""

from collections.abc import Iterable
from typing import Any, Unpack

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._codegen.declaration import get_step_owner
from ._codegen.resolve import resolve_cell
from ._core.cells import CELLS
from ._core.config import get_config
from ._core.options import OPTION_NAMES, LayerOptions, check_options, check_rate
from ._dispatch.layouts import ForwardResult, Input, Lengths, State, run_layers
from ._modules.custom import (
    Layer,
    check_heads,
    check_recurrent_options,
    get_parameter_shapes,
    join_parameters,
    run_custom_layers,
)
from ._runtime.torch_private import inline_or_eager

__all__ = ["gru", "lstm", "recur", "rnn"]


@inline_or_eager
def _run(
    cell: str,
    input: Input,
    hx: State,
    weights: Iterable[Tensor],
    bias: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    training: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
    *,
    lengths: Lengths = None,
    reset: Tensor | None = None,
    return_all_states: bool = False,
    recurrent_dropout: float = 0.0,
    weight_dropout: float = 0.0,
    zoneout: float = 0.0,
    layer_norm: bool = False,
    state_grad_clip: float | None = None,
    checkpoint_steps: int | None = None,
) -> ForwardResult:
    options = check_options(
        recurrent_dropout=recurrent_dropout,
        weight_dropout=weight_dropout,
        zoneout=zoneout,
        layer_norm=layer_norm,
        state_grad_clip=state_grad_clip,
        checkpoint_steps=checkpoint_steps,
    )
    if num_layers < 1:
        raise ValueError("num_layers must be greater than zero")
    flat = list(weights)
    config = get_config(
        CELLS[cell],
        num_layers=num_layers,
        bidirectional=bidirectional,
        bias=bias,
        layer_norm=layer_norm,
    )
    expected_count = len(config.weight_keys)
    if config.cell.output and len(flat) == expected_count + num_layers * config.num_directions:
        config = config.replace(has_projection=True)
    elif len(flat) != expected_count:
        raise ValueError(
            f"expected {expected_count} weights for num_layers={num_layers}, bias={bias}, "
            f"bidirectional={bidirectional} and layer_norm={layer_norm}, got {len(flat)}"
        )
    if flat[1].dim() != 2:
        raise ValueError(f"weight_hh should be 2-D, got {flat[1].dim()}-D")
    return run_layers(
        config,
        flat,
        input,
        hx,
        batch_first=batch_first,
        training=training,
        dropout=check_rate("dropout", dropout),
        options=options,
        lengths=lengths,
        reset=reset,
        return_all_states=return_all_states,
    )


def lstm(
    input: Input,
    hx: tuple[Tensor, Tensor] | None,
    weights: Iterable[Tensor],
    *args: Any,
    **options: Any,
) -> ForwardResult:
    """Returns what `seqext.LSTM` does, given `weights` in the order of its `parameters()`.

    `input` is `(seq_len, batch, input_size)`, and each of `hx` is
    `(num_directions * num_layers, batch, size)`, as in `seqext.LSTM.forward`.

    The further arguments are `bias=True, num_layers=1, dropout=0.0, training=False,
    bidirectional=False, batch_first=False`, and by keyword any of seqext's options. Sizes,
    `proj_size` included, come from the weights.
    """
    return _run("LSTM", input, hx, weights, *args, **options)


def gru(
    input: Input,
    hx: Tensor | None,
    weights: Iterable[Tensor],
    *args: Any,
    **options: Any,
) -> ForwardResult:
    """Returns what `seqext.GRU` does. The arguments are those of `lstm`."""
    return _run("GRU", input, hx, weights, *args, **options)


def rnn(
    input: Input,
    hx: Tensor | None,
    weights: Iterable[Tensor],
    *args: Any,
    nonlinearity: str = "tanh",
    **options: Any,
) -> ForwardResult:
    """Returns what `seqext.RNN` does. The arguments are those of `lstm`, and `nonlinearity`."""
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return _run(f"RNN_{nonlinearity.upper()}", input, hx, weights, *args, **options)


@inline_or_eager
def recur(
    layer: type[Layer] | Layer,
    product: Input,
    hx: State,
    weights: Iterable[Tensor],
    bias: bool = True,
    training: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
    *,
    heads: int = 1,
    lengths: Lengths = None,
    reset: Tensor | None = None,
    return_all_states: bool = False,
    **options: Unpack[LayerOptions],
) -> ForwardResult:
    """One layer of a subclass of `seqext.Layer`, given what stands for `weight_ih @ input`.

    `product` is `(seq_len, batch, num_directions * gates * hidden_size)`, with the directions side
    by side. `weights` are in the order of that layer's `parameters()`, without `weight_ih`. The
    other shapes are those of `seqext.Layer.forward`. If `step` is an instance method, `layer` is an
    instance, of which only that method is used.
    """
    if not issubclass(layer if isinstance(layer, type) else type(layer), Layer):
        raise TypeError(f"layer should be a subclass of seqext.Layer, got {layer!r}")
    if unknown := [name for name in options if name not in OPTION_NAMES]:
        raise TypeError(f"recur() got an unexpected keyword argument '{unknown[0]}'")
    data = product.data if isinstance(product, PackedSequence) else product
    resolved = resolve_cell(layer if isinstance(layer, type) else get_step_owner(layer), data)
    cell, enabled_options = resolved.cell, check_options(**options)
    config = get_config(
        cell,
        bidirectional=bidirectional,
        bias=bias,
        layer_norm="layer_norm" in enabled_options,
        has_precomputed_input=True,
    )
    chunk_count = config.num_directions * cell.gates
    if data.dim() < 2 or data.shape[-1] % chunk_count or not data.shape[-1]:
        raise ValueError(
            f"product should have hidden_size features for each of {cell.gates} gates and "
            f"{config.num_directions} directions, got shape {tuple(data.shape)}"
        )
    hidden_size, flat = data.shape[-1] // chunk_count, list(weights)
    check_recurrent_options(cell, enabled_options, check_heads(heads, hidden_size))
    shapes = get_parameter_shapes(config, 0, hidden_size, heads)
    if len(flat) != len(shapes):
        raise ValueError(f"expected {len(shapes)} weights ({', '.join(shapes)}), got {len(flat)}")
    for (name, shape), weight in zip(shapes.items(), flat, strict=True):
        if weight.shape != shape:
            raise ValueError(f"{name} should have shape {shape}, got {tuple(weight.shape)}")
    flat = join_parameters(config, flat, hidden_size, heads, resolved.constants)
    if not bias:  # the kernels learn the width from a weight, and there may be no other
        by_name = dict(zip(config.weight_names, flat, strict=True))
        config = config.replace(bias=True)
        zeros = (flat[0] if flat else data).new_zeros(cell.gates * hidden_size)
        flat = [by_name.get(name, zeros) for name in config.weight_names]
    return run_custom_layers(
        resolved,
        config,
        flat,
        product,
        hx,
        batch_first=batch_first,
        training=training,
        dropout=0.0,
        options=enabled_options,
        lengths=lengths,
        reset=reset,
        return_all_states=return_all_states,
    )

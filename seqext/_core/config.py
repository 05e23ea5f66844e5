"""The one description of a stack of layers. A `*Cell` module is a stack of one layer and step."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .cells import Cell

type Shape = tuple[int, ...]


class WeightKey(NamedTuple):
    role: str  # such as "weight_ih"
    layer: int
    direction: int


class LayerSizes(NamedTuple):
    hidden_size: int
    output_size: int  # the features of h: `proj_size`, or else `hidden_size`


class ConfigFields(TypedDict, total=False):
    num_layers: int
    bidirectional: bool
    bias: bool
    has_projection: bool
    layer_norm: bool
    is_single_step: bool  # a `*Cell` module: no step or direction dimension, and no output
    has_precomputed_input: bool  # there is no weight_ih: the input is its projection already


class RNNConfig:
    """Everything but the sizes. `get_config` interns these, and one is never pickled."""

    def __init__(self, cell: Cell, **fields: Unpack[ConfigFields]) -> None:
        self.cell = cell
        self.num_layers = fields.get("num_layers", 1)
        self.bidirectional = bool(fields.get("bidirectional", False))
        self.bias = bool(fields.get("bias", True))
        self.has_projection = bool(fields.get("has_projection", False))
        self.layer_norm = bool(fields.get("layer_norm", False))
        self.is_single_step = bool(fields.get("is_single_step", False))
        self.has_precomputed_input = bool(fields.get("has_precomputed_input", False))
        self.num_directions = 2 if self.bidirectional else 1
        self.state_count = len(cell.states)

        roles = ["weight_ih"] * (not self.has_precomputed_input) + ["weight_hh"]
        roles += ["bias_ih", "bias_hh"] * self.bias + ["weight_hr"] * self.has_projection
        roles += ["vectors"] * bool(cell.vectors)  # concatenated in one tensor
        norm_roles = ["ln_gain_ih", "ln_gain_hh"] + ["ln_gain_c", "ln_bias_c"] * bool(cell.output)
        # In the order of a module's parameters(): torch's, then layer norm's.
        self.weight_keys = [
            WeightKey(role, layer, direction)
            for group in (roles, norm_roles * self.layer_norm)
            for layer in range(self.num_layers)
            for direction in range(self.num_directions)
            for role in group
            if cell.recurrent or not role.endswith("_hh")
        ]
        self.weight_names = [
            role if self.is_single_step else f"{role}_l{layer}" + "_reverse" * direction
            for role, layer, direction in self.weight_keys
        ]

    def get_fields(self) -> ConfigFields:
        return {
            "num_layers": self.num_layers,
            "bidirectional": self.bidirectional,
            "bias": self.bias,
            "has_projection": self.has_projection,
            "layer_norm": self.layer_norm,
            "is_single_step": self.is_single_step,
            "has_precomputed_input": self.has_precomputed_input,
        }

    def replace(self, **changes: Unpack[ConfigFields]) -> "RNNConfig":
        fields = self.get_fields()
        fields.update(changes)
        return get_config(self.cell, **fields)

    def get_weight_shapes(self, input_size: int, sizes: LayerSizes) -> list[Shape]:
        """Returns the shape of each weight, in the order of `weight_keys`."""
        hidden_size, output_size = sizes
        width = self.cell.gates * hidden_size
        shapes: dict[str, Shape] = {
            "weight_hh": (width, output_size),
            "weight_hr": (output_size, hidden_size),
            "ln_gain_c": (hidden_size,),
            "ln_bias_c": (hidden_size,),
            "vectors": (len(self.cell.vectors) * hidden_size,),
        }
        return [
            (width, self.num_directions * output_size if layer else input_size)
            if role == "weight_ih"
            else shapes.get(role, (width,))
            for role, layer, _ in self.weight_keys
        ]

    def get_state_shapes(self, batch_size: int, sizes: LayerSizes) -> list[Shape]:
        stacked = () if self.is_single_step else (self.num_layers * self.num_directions,)
        features = [sizes.output_size] + [sizes.hidden_size] * (self.state_count - 1)
        return [(*stacked, batch_size, size) for size in features]

    def infer_sizes(self, weights: Sequence[Tensor]) -> LayerSizes:
        """Reads weight_hh, or for a generated cell, which may lack that, the first weight."""
        hidden_size = weights[1 if self.cell.torch_op else 0].shape[0] // self.cell.gates
        return LayerSizes(hidden_size, weights[1].shape[1] if self.has_projection else hidden_size)

    def select_weights[T](
        self, weights: Sequence[T], direction: int, layer: int = 0
    ) -> dict[str, T]:
        """Returns one layer's and direction's weights, by role."""
        pairs = zip(self.weight_keys, weights, strict=True)
        return {k.role: w for k, w in pairs if k.layer == layer and k.direction == direction}

    def count_heads(self, role: str, weight: Tensor) -> int:
        """A generated cell's weight_hh may hold only its diagonal blocks, as
        `(gates * hidden_size, hidden_size // heads)`. Returns 1 for any other weight."""
        if role != "weight_hh" or self.cell.torch_op or weight.dim() != 2:
            return 1
        hidden_size, size = weight.shape[0] // self.cell.gates, weight.shape[1]
        return hidden_size // size if 0 < size < hidden_size and hidden_size % size == 0 else 1

    def expand_heads(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Returns the weights with each weight_hh as `(gates * hidden_size, hidden_size)`."""
        dense = []
        for key, weight in zip(self.weight_keys, weights, strict=True):
            if (heads := self.count_heads(key.role, weight)) > 1:
                size = weight.shape[1]
                blocks = weight.reshape(self.cell.gates, heads, size, size).permute(0, 2, 3, 1)
                weight = torch.diag_embed(blocks, dim1=1, dim2=3).reshape(-1, heads * size)
            dense.append(weight)
        return dense


_interned: dict[tuple[object, ...], RNNConfig] = {}


def get_config(cell: Cell, **fields: Unpack[ConfigFields]) -> RNNConfig:
    if is_dynamo_compiling():  # which would otherwise guard on all of `_interned`
        return RNNConfig(cell, **fields)
    key = cell, *fields, *fields.values()
    if key not in _interned:
        config = RNNConfig(cell, **fields)  # which another spelling may have led to already
        _interned[key] = _interned.setdefault((cell, *config.get_fields().values()), config)
    return _interned[key]

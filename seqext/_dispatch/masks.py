"""Draws a call's random masks, all from torch's generator."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.onnx import reject_option_in_export
from .._core.config import Shape
from .._core.inputs import RNNInputs
from .._core.options import EnabledOptions
from .._runtime.torch_private import is_functorch_active


def apply_options(inputs: RNNInputs, dropout: float, options: EnabledOptions) -> RNNInputs:
    """Returns the inputs with `dropout` between the layers, and with the enabled `options`."""
    zoneout, clip = options.get("zoneout", 0.0), options.get("state_grad_clip", math.inf)
    if not inputs.training:
        return inputs._replace(zoneout=zoneout, state_grad_clip=clip)
    config, x, weights = inputs.config, inputs.input, list(inputs.weights)
    hidden_size, output_size = config.infer_sizes(weights)
    directions = config.num_directions
    dropout_masks, recurrent_masks, zoneout_masks = [], [], []
    for layer in range(config.num_layers):
        if layer and dropout:
            shape = (*x.shape[:-1], directions * output_size)
            dropout_masks.append(_sample_factors(x, shape, dropout))
        for i, key in enumerate(config.weight_keys if "weight_dropout" in options else ()):
            if key.role == "weight_hh" and key.layer == layer:
                reject_option_in_export("weight_dropout", x)  # its optimizer would fold the mask in
                weights[i] = F.dropout(weights[i], options["weight_dropout"])
        if "recurrent_dropout" in options:
            batch_size = x.shape[1] if inputs.batch_sizes is None else int(inputs.batch_sizes[0])
            shape = directions, batch_size, output_size
            recurrent_masks.append(_sample_factors(x, shape, options["recurrent_dropout"]))
        for state in range(config.state_count if zoneout else 0):
            features = directions * (hidden_size if state else output_size)
            zoneout_masks.append(_sample_mask(x, features, zoneout))
    return inputs._replace(
        weights=weights,
        dropout_masks=dropout_masks,
        recurrent_masks=recurrent_masks,
        zoneout_masks=zoneout_masks,
        state_grad_clip=clip,
    )


def _sample_factors(like: Tensor, shape: Shape, probability: float) -> Tensor:
    return F.dropout(like.new_ones(shape), probability)


def _sample_mask(x: Tensor, features: int, probability: float) -> Tensor:
    """Returns `(*x.shape[:-1], features)` bools that are true with this probability, to within
    2^-17. It draws out of place, as vmap requires."""
    tokens = x.shape[:-1]
    if probability * 2**16 >= 2**16 - 0.5:
        return x.new_ones((*tokens, features), dtype=torch.bool)
    # Four units to each random word: torch.bernoulli would take longer than the layer itself.
    words = torch.randint(-(2**63), 2**63 - 1, (*tokens, -(-features // 4)), device=x.device)
    if is_functorch_active():  # in torch 2.11, vmap can't view them as another dtype
        shifts = torch.arange(0, 64, 16, device=x.device)
        draws = (words[..., None] >> shifts).to(torch.int16).flatten(-2)
    else:
        draws = words.view(torch.int16)
    return (draws < round(probability * 2**16) - 2**15)[..., :features]

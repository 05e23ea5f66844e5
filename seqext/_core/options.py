"""The options that torch.nn lacks, and the checks on their values."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TypedDict, TypeGuard, Unpack

import torch
from torch import Tensor

from .._runtime.torch_private import is_tracing
from .validation import InvalidOptionError, has_values


class LayerOptions(TypedDict, total=False):
    """The options that are given at construction. docs/api.md describes them."""

    recurrent_dropout: float
    weight_dropout: float
    zoneout: float
    layer_norm: bool
    state_grad_clip: float | None
    checkpoint_steps: int | None


OPTION_NAMES = tuple(LayerOptions.__annotations__)

type EnabledOptions = Mapping[str, float]  # those that are not at their default


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_rate(name: str, value: object) -> float:
    if not (_is_number(value) and 0 <= value <= 1):
        raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")
    return float(value)


def check_checkpoint_steps(value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"checkpoint_steps should be a positive integer or None, got {value!r}")
    return int(value)


def check_options(**options: Unpack[LayerOptions]) -> dict[str, float]:
    """Returns the enabled options, as the types that the kernels take."""
    checked: dict[str, float] = {}
    for name, value in options.items():
        if name == "layer_norm":
            if not isinstance(value, bool):
                raise TypeError(f"layer_norm should be of type bool, got: {type(value).__name__}")
            checked[name] = value
        elif name == "checkpoint_steps":
            checked[name] = 0 if value is None else check_checkpoint_steps(value)
        elif name != "state_grad_clip":
            checked[name] = check_rate(name, value)
        elif value is not None:
            if not (_is_number(value) and value > 0):
                raise ValueError(f"{name} should be a positive number or None, got {value!r}")
            checked[name] = float(value)
    return {name: value for name, value in checked.items() if value}


def check_lengths(lengths: Tensor | Sequence[int], batch_size: int) -> Tensor:
    """Returns them as `(batch_size,)` int64 on the CPU. The ops check their range."""
    if not isinstance(lengths, Tensor):
        try:
            lengths = torch.as_tensor(
                lengths, dtype=None if batch_size else torch.int64, device="cpu"
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"lengths should be a tensor or a list of integers: {error}") from None
    if lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths should be integers, got {lengths.dtype}")
    if lengths.is_floating_point() and has_values(lengths):
        values = torch.func.debug_unwrap(lengths)
        if len(others := values[values.frac() != 0]):
            raise InvalidOptionError(f"lengths should be whole numbers, got {others[0].item()}")
    if lengths.dim() > 1 or lengths.numel() != batch_size:
        raise InvalidOptionError(
            f"lengths should have shape ({batch_size},), got {tuple(lengths.shape)}"
        )
    if not lengths.is_cpu or lengths.dtype != torch.int64:
        lengths = lengths.to("cpu", torch.int64)
    return lengths if lengths.dim() else lengths[None]


def check_reset(reset: Tensor, input: Tensor) -> Tensor:
    """Returns it as bools on the input's device, shaped like the input without its features."""
    if not isinstance(reset, Tensor) or reset.is_complex():
        actual = reset.dtype if isinstance(reset, Tensor) else type(reset).__name__
        raise TypeError(f"reset should be a tensor of bools, or of zeros and ones, got {actual}")
    if reset.shape != input.shape[:-1]:
        raise InvalidOptionError(
            f"reset should have shape {tuple(input.shape[:-1])}, like the input without its "
            f"features, got {tuple(reset.shape)}"
        )
    # Reading a GPU's values would wait for it, and a trace would take them as constants.
    if reset.dtype != torch.bool and reset.is_cpu and has_values(reset) and not is_tracing():
        values = torch.func.debug_unwrap(reset)
        if len(others := values[(values != 0) & (values != 1)]):
            raise InvalidOptionError(
                f"reset should hold only zeros and ones, got {others[0].item()}"
            )
    return reset.to(input.device, torch.bool)

"""Teaches `FlopCounterMode` the ops' matrix products, which are all that it counts in torch.nn."""

import math
import pkgutil
import sys
from importlib.machinery import FileFinder, ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._core.config import LayerSizes, WeightKey
from .encoding import INPUT, decode_grad_groups, decode_settings

_COUNTER = "torch.utils.flop_counter"


def _count_by_weight(
    tensors: list[Tensor], flags: int, frozen_sizes: LayerSizes | None = None
) -> dict[WeightKey, int]:
    """Returns the operations of each weight matrix's product with all the tokens."""
    settings, input = decode_settings(flags), tensors[INPUT]
    shapes = [tuple(weight.shape) for weight in tensors[settings.weights]]
    if frozen_sizes:
        shapes = settings.config.get_weight_shapes(input.shape[-1], frozen_sizes)
    token_count = math.prod(input.shape[:-1])
    pairs = zip(settings.config.weight_keys, shapes, strict=True)
    return {key: 2 * token_count * math.prod(shape) for key, shape in pairs if len(shape) == 2}


def _count_forward(tensors: list[Tensor], flags: int, *scalars: object, **results: object) -> int:
    return sum(_count_by_weight(tensors, flags).values())


def _count_frozen(
    tensors: list[Tensor], flags: int, zoneout: float, *sizes: int, **results: object
) -> int:
    return sum(_count_by_weight(tensors, flags, LayerSizes(*sizes)).values())


def _count_backward(tensors: list[Tensor], flags: int, *scalars: object, **results: object) -> int:
    """Each product is repeated for its weight's gradient, and for its other operand's."""
    counts, input = _count_by_weight(tensors, flags), tensors[INPUT]
    for_input, for_states, for_weights = decode_grad_groups(flags)
    is_one_step = decode_settings(flags).config.is_single_step or (
        input.dim() == 3 and len(input) == 1
    )
    total = sum(counts.values()) if for_weights else 0
    for key, count in counts.items():
        if key.role == "weight_ih" and key.layer == 0:
            total += count if for_input else 0
        elif key.role != "weight_hh" or not is_one_step or for_states:
            total += count
    return total


def _register_with(counter: ModuleType) -> None:
    ops, register = torch.ops.seqext, counter.register_flop_formula
    register([ops.stack, ops.forward], get_raw=True)(_count_forward)
    register(ops.frozen, get_raw=True)(_count_frozen)
    register(ops.backward, get_raw=True)(_count_backward)


class _CounterFinder(FileFinder):
    """Stands in for the finder of torch.utils until someone else imports the counter. That imports
    Triton, which takes 0.3 s and turns a free-threaded Python's GIL back on."""

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self._original: Any = pkgutil.get_importer(directory)

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = self._original.find_spec(fullname, target)
        if spec and fullname == _COUNTER:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register_with(module)
                sys.path_importer_cache[self.path] = self._original

            spec.loader.exec_module = execute_and_register
        return spec


def register_flop_formulas() -> None:
    """Call this once every overload is defined, since an op's hash changes with each new one."""
    if _COUNTER in sys.modules:
        _register_with(sys.modules[_COUNTER])
    else:
        directory = torch.utils.__path__[0]
        sys.path_importer_cache[directory] = _CounterFinder(directory)

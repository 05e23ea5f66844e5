"""Reads and checks what a subclass of `Layer` declares."""

import inspect
import weakref
from types import MethodType
from typing import Any

from .._core.cells import CELLS, NO_SLOT, Cell, Tensors

MAX_GATES, MAX_STATES = 8, 4  # as in csrc/cells/cells.h

# A `Layer`, or its class. The cell's step is the attribute of its owner at the time of each call.
type Owner = Any

_declarations: weakref.WeakKeyDictionary[Owner, tuple[object, Cell]] = weakref.WeakKeyDictionary()


def get_step_owner(layer: Any) -> Owner:
    """Returns the layer's class, unless the step is the instance's own."""
    is_bound = isinstance(layer.step, MethodType) and layer.step.__self__ is layer
    return layer if is_bound or "step" in vars(layer) else type(layer)


def get_declared_cell(owner: Owner) -> Cell:
    """Returns a built-in cell, or else one that has no kernels."""
    step = owner.step
    declaration = getattr(step, "__func__", step), owner.gates, owner.states, owner.vectors
    cached = _declarations.get(owner)
    if cached is None or cached[0] != declaration:
        cached = _declarations[owner] = declaration, _read_declaration(owner)
    return cached[1]


def _read_declaration(owner: Owner) -> Cell:
    layer_class = owner if isinstance(owner, type) else type(owner)
    name, step = layer_class.__name__, owner.step
    gates, states, vectors = owner.gates, owner.states, owner.vectors
    if name in CELLS:  # those names mean the built-in cells
        name = f"{layer_class.__module__}.{name}"
    if type(gates) is not int or not 1 <= gates <= MAX_GATES:
        raise ValueError(f"{name}.gates should be between 1 and {MAX_GATES}, got {gates!r}")
    for field, names in (("states", states), ("vectors", vectors)):
        are_strings = isinstance(names, tuple | list) and all(isinstance(x, str) for x in names)
        if not are_strings or len(set(names)) < len(names) or not all(map(str.isidentifier, names)):
            raise TypeError(f"{name}.{field} should be a tuple of distinct names, got {names!r}")
    if not 1 <= len(states) <= MAX_STATES:
        raise ValueError(f"{name}.states should have 1 to {MAX_STATES} names, got {states!r}")
    for vector in vectors:
        if vector in ("weight_ih", "weight_hh", "bias_ih", "bias_hh") or vector.startswith("ln_"):
            raise ValueError(f"{name}.vectors can't use the name {vector}, which is the layer's")
    for cell in CELLS.values():
        if (step, gates, states, vectors) == (cell.step, cell.gates, cell.states, cell.vectors):
            return cell
    parameters = [*map(str, inspect.signature(step).parameters.values())] if callable(step) else []
    if not parameters:
        raise TypeError(f"{name} should define step(x, r, state, p)")
    if parameters[0] == "self":
        raise TypeError(f"{name}.step is an instance method, so pass a layer, not its class")
    count = 3 if len(parameters) == 3 and not vectors and "*" not in parameters[-1] else 4
    get_owner = weakref.ref(owner)  # cells are interned, and would keep it alive

    def run_step(*arguments: Tensors) -> Tensors:
        return get_owner().step(*arguments[:count])  # type: ignore[union-attr]

    return Cell(name, gates, tuple(states), run_step, vectors=tuple(vectors), slot=NO_SLOT)

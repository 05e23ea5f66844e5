"""Chooses the cell that runs a call of a `Layer`: eagerly, and under a compiler or a transform."""

import dataclasses
import functools
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.cells import Cell
from .._ops.library import library
from .._runtime.recording import recording_state
from .._runtime.torch_private import (
    constant_when_compiled,
    has_only_transforms,
    is_export_active,
    is_functorch_active,
)
from .cache import describe_subnormal, warn_once
from .cell import StepError, make_step_arguments
from .declaration import Owner, get_declared_cell
from .registry import CompiledCell, record_layer


class ResolvedCell(NamedTuple):
    cell: Cell  # without kernels, its step is the user's own
    has_kernels: bool
    constants: Tensor | None = None  # (count,): one for each vector of `cell` that has no name


@functools.cache
def _set_recurrent(declared: Cell, is_recurrent: bool) -> Cell:
    return dataclasses.replace(declared, recurrent=is_recurrent)


def get_python_cell(owner: Owner, dtype: torch.dtype, is_recurrent: bool | None = None) -> Cell:
    """Returns a built-in cell, or one that runs the user's step. It records that step unless
    `is_recurrent` is known."""
    declared = get_declared_cell(owner)
    if declared.slot is None:
        return declared
    if is_recurrent is None:
        is_recurrent = record_layer(owner, declared, dtype).compiled.cell.recurrent
    return _set_recurrent(declared, is_recurrent)


def resolve_cell(owner: Owner, input: Tensor, is_recurrent: bool | None = None) -> ResolvedCell:
    """`is_recurrent` is what the step was when the layer was constructed."""
    dtype = torch.float64 if input.dtype is torch.float64 else torch.float32
    # An exported program outlives the process, and with it the meaning of a custom cell's slot.
    target = "cpu" if input.is_cpu else "cuda" if input.is_cuda else None
    target = None if is_export_active() else target
    if is_dynamo_compiling():
        return _resolve_for_dynamo(owner, input, dtype, target, is_recurrent)
    declared = get_declared_cell(owner)
    if declared.slot is None:
        return ResolvedCell(declared, True)
    is_transformed = is_functorch_active()
    if (
        is_export_active()
        or recording_state.is_active
        or (is_transformed and not has_only_transforms("Grad", "Vmap"))
    ):
        return ResolvedCell(get_python_cell(owner, dtype, is_recurrent), False)
    try:
        compiled, recorder = record_layer(owner, declared, dtype)
    except StepError:
        if not is_transformed:
            raise
        compiled = None
    # A transform hides the backward of an autograd.Function from the recorder.
    if compiled is None or (is_transformed and recorder.has_detached_calls):
        return ResolvedCell(_set_recurrent(declared, is_recurrent is not False), False)
    if scalar := recorder.find_subnormal_scalar(dtype):
        warn_once(f"seqext is running your cell as a Python loop: it {describe_subnormal(scalar)}")
    elif target and compiled.ensure_loaded(target):
        return ResolvedCell(compiled.cell, True, compiled.get_constants(recorder, input.device))
    return ResolvedCell(_set_recurrent(declared, compiled.cell.recurrent), False)


class _Publication(NamedTuple):
    """What Dynamo's trace of a layer found."""

    cell: Cell
    python_cell: Cell
    has_kernels: bool
    needs_graph_break: bool = False  # a constant is learned
    handle: int | None = None  # for `seqext::record_constants`, if there are any


# Dynamo would read a dict once, before `_publish` adds to it.
_publications = SimpleNamespace()
_handles: list[tuple[weakref.ref[Owner], CompiledCell, bool]] = []


def _resolve_for_dynamo(
    owner: Owner, input: Tensor, dtype: torch.dtype, target: str | None, is_recurrent: bool | None
) -> ResolvedCell:
    name = _publish(owner, id(owner), dtype, target, is_recurrent)
    publication: _Publication = getattr(_publications, name)
    if publication.needs_graph_break:
        return torch.compiler.disable(resolve_cell)(owner, input, is_recurrent)
    if publication.cell.slot is None:
        if owner.step is not publication.cell.step:  # which Dynamo turns into a guard
            raise AssertionError("The step of a built-in cell changed while it was being compiled")
    elif publication.has_kernels:
        # Dynamo guards on whatever chooses the step's operations, and the compiler drops them.
        publication.python_cell.step(*make_step_arguments(publication.python_cell, dtype))
    if publication.handle is None:
        return ResolvedCell(publication.cell, publication.has_kernels)
    constants = torch.ops.seqext.record_constants.default(publication.handle)
    return ResolvedCell(publication.cell, True, constants.to(input.device))


@constant_when_compiled
def _publish(
    owner: Owner, owner_id: int, dtype: torch.dtype, target: str | None, is_recurrent: bool | None
) -> str:
    """Dynamo guards on `owner_id`."""
    declared = get_declared_cell(owner)
    if declared.slot is None or not target:
        cell = get_python_cell(owner, dtype, is_recurrent)
        publication = _Publication(cell, cell, declared.slot is None)
    else:
        compiled, recorder = record_layer(owner, declared, dtype)
        constants, handle = compiled.get_constants(recorder, torch.device("cpu")), None
        if constants is not None:
            _handles.append(entry := (weakref.ref(owner), compiled, recorder.has_grad))
            handle = _handles.index(entry)
        needs_graph_break = bool(
            (constants is not None and constants.requires_grad)
            or recorder.find_subnormal_scalar(dtype)
            or not compiled.ensure_loaded(target)
        )
        publication = _Publication(compiled.cell, declared, True, needs_graph_break, handle)
    setattr(_publications, name := f"cell_{id(publication)}", publication)
    return name


def _record_constants(handle: int) -> Tensor:
    """A compiled graph calls this each time, since Dynamo doesn't guard on a float that varies."""
    get_owner, expected, has_grad = _handles[handle]
    owner = get_owner()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        compiled, recorder = record_layer(owner, get_declared_cell(owner), expected.dtype)
    constants = compiled.get_constants(recorder, torch.device("cpu"))
    if scalar := recorder.find_subnormal_scalar(expected.dtype):
        raise RuntimeError(f"seqext: {expected.cell.name}.step {describe_subnormal(scalar)}")
    if compiled.source != expected.source or constants is None:
        raise RuntimeError(
            f"seqext: {expected.cell.name}.step runs other operations than when torch.compile "
            "traced it. Call torch.compiler.reset()."
        )
    return constants.detach().clone()


def _make_fake_constants(handle: int) -> Tensor:
    compiled = _handles[handle][1]
    return torch.empty(compiled.cell.vectors.count(""), dtype=compiled.dtype, device="cpu")


library.define("record_constants(int handle) -> Tensor")
library.impl("record_constants", _record_constants, "CompositeExplicitAutograd")
torch.library.register_fake("seqext::record_constants", _make_fake_constants, lib=library)

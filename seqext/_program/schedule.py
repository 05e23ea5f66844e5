"""Orders a program's values into the stages of a pass, and gives a buffer to those that need one.

Elementwise values are fused into loops. Each loop runs as soon as its operands are complete, and
keeps what a later one would otherwise compute again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .._codegen.derivative import Differentiator, select_values_to_save
from .._codegen.graph import (
    FUNCTIONS,
    REDUCTIONS,
    ROW_OPERATIONS,
    Value,
    get_ancestors,
    get_parts,
)
from .program import Program

# Before the steps of a chunk, at each of them, and after them.
PROLOGUE, CYCLE, EPILOGUE = range(3)
_EXPENSIVE = {*FUNCTIONS, "div", "nonzero_div", "pow", "static_pow", "positive_rsqrt"} - {"abs"}
_MAX_RECOMPUTED_OPERATIONS = 2

type Time = tuple[int, int]  # a phase, and a position in it


@dataclass(eq=False)
class Buffer:
    """`kind` is "operand" or "vector" for a caller's tensor. Otherwise it is the lifetime of the
    contents: "step", "chunk" or "saved"."""

    kind: str
    width: int
    index: int = 0  # of the operand
    dtype: torch.dtype | None = None  # of an operand, unless it is that of the arithmetic

    @property
    def is_operand(self) -> bool:
        return self.kind in ("operand", "vector")


class Location(NamedTuple):
    buffer: Buffer
    column: int = 0
    step: int = 0  # 1 for the next step's entry

    def shift(self, columns: int) -> "Location":
        return self._replace(column=self.column + columns)


@dataclass
class Loop:
    """Computes values of one width, for each step and row."""

    width: int
    stores: list[tuple[Location, Value]] = field(default_factory=list)
    reductions: list[tuple[Location, Value]] = field(default_factory=list)
    loads: dict[Value, Location] = field(default_factory=dict)

    def get_results(self) -> list[Value]:
        return [x for _, x in self.stores] + [x.operands[0] for _, x in self.reductions]


class RowStage(NamedTuple):
    """A product, a lookup or an argmax."""

    value: Value
    source: Location
    target: Location


class Copy(NamedTuple):
    """Converts between the arithmetic's dtype and an operand's."""

    source: Location
    target: Location


class Accumulation(NamedTuple):
    """Adds to the gradient of an operand of that `group`."""

    group: str
    total: int  # the index of the operand that gets it
    sources: tuple[tuple[Location, int], ...]  # with their widths: the gradient, then any input


class Carry(NamedTuple):
    """A state, from its `initial` operand to its `final` one."""

    buffer: Buffer
    initial: Buffer
    final: Buffer


type Stage = Loop | RowStage | Copy | Accumulation


class Pass(NamedTuple):
    phases: tuple[list[Stage], ...]
    carries: list[Carry]
    scratch: list[Buffer]
    saved: list[Buffer]
    is_backward: bool


class _Scheduler:
    def __init__(self, is_backward: bool) -> None:
        self.is_backward = is_backward
        self.homes: dict[Value, Location] = {}  # where a value is, or is going to be
        self.given: dict[Value, Time] = {}  # the values that no stage computes
        self.stores: list[tuple[Location, Value]] = []
        self.carries: list[Carry] = []
        self.carried_values: list[Value] = []
        self.scratch: list[Buffer] = []
        self.first_stages: list[Stage] = []
        self.last_stages: list[Stage] = []

    def add_scratch(self, width: int, kind: str = "step") -> Location:
        self.scratch.append(Buffer(kind, width))
        return Location(self.scratch[-1])

    def add_given(self, value: Value, location: Location, phase: int = PROLOGUE) -> None:
        if location.buffer.dtype:
            self.first_stages.append(Copy(location, self.add_scratch(value.width, "chunk")))
            location = Location(self.scratch[-1])
        self.homes[value], self.given[value] = location, (phase, 0)

    def add_store(self, value: Value, location: Location) -> None:
        if location.buffer.dtype:
            self.last_stages.append(Copy(self.add_scratch(value.width, "chunk"), location))
            location = Location(self.scratch[-1])
        for offset, part in [(0, value)] if value in self.given else get_parts(value):
            self.stores.append((location.shift(offset), part))
        is_computed_by_loop = value.op not in (*ROW_OPERATIONS, "slice")
        if not location.buffer.is_operand and is_computed_by_loop:
            self.homes.setdefault(value, location)

    def add_carry(self, state: Value, carry: Carry) -> Location:
        """Returns where the next state goes."""
        self.carries.append(carry)
        self.add_given(state, Location(carry.buffer, 0, int(self.is_backward)), CYCLE)
        return Location(carry.buffer, 0, int(not self.is_backward))

    def find_home(self, value: Value) -> Location | None:
        if value.op == "slice" and value not in self.homes:
            parent = self.find_home(value.operands[0])
            return parent and parent.shift(value.attributes[0])
        if value.op in ROW_OPERATIONS and value not in self.homes:
            self.homes[value] = self.add_scratch(value.width)
        return self.homes.get(value)

    def materialize(self, value: Value) -> Location:
        """Returns a location whose rows are evenly spaced across steps, as products need."""
        location = self.find_home(value)
        if location is None or location.buffer.is_operand:
            self.add_store(value, location := self.add_scratch(value.width))
        return location

    def _compute_times(self, values: Sequence[Value]) -> dict[Value, Time]:
        """Returns when each value can first be read."""
        times, cycle = dict(self.given), set(get_ancestors(self.carried_values, self.given))
        for value in values:
            if value not in times:
                phase, position = max((times[x] for x in value.operands), default=(PROLOGUE, 0))
                if value.op == "matmul" and phase == CYCLE and value not in cycle:
                    phase, position = EPILOGUE, 0
                times[value] = phase, position + (value.op in ROW_OPERATIONS)
        return times

    def finish(self, saved: list[Buffer], extra_results: Sequence[Value] = ()) -> Pass:
        values = get_ancestors([*(x for _, x in self.stores), *extra_results], self.given)
        row_values = [x for x in values if x.op in ROW_OPERATIONS and x not in self.given]
        row_stages = [
            RowStage(x, self.materialize(x.operands[0]), self.materialize(x))
            for x in row_values
            if x.op not in (*REDUCTIONS, "materialize")
        ]
        for value in row_values:
            if value.op == "materialize":
                self.add_store(value.operands[0], self.materialize(value))
        times, loops = self._compute_times(values), dict[tuple[Time, int], Loop]()

        def get_loop(value: Value) -> Loop:
            return loops.setdefault((times[value], value.width), Loop(value.width))

        for location, value in self.stores:
            get_loop(value).stores.append((location, value))
        for value in row_values:
            if value.op in REDUCTIONS:
                get_loop(value.operands[0]).reductions.append((self.materialize(value), value))
        self._fuse([loops[key] for key in sorted(loops)], [*self.given, *row_values])

        timeline: list[tuple[Time, Stage]] = [(times[stage.value], stage) for stage in row_stages]
        timeline += [(key[0], loops[key]) for key in sorted(loops)]
        phases: tuple[list[Stage], ...] = self.first_stages, [], []
        for (phase, _), stage in sorted(timeline, key=lambda entry: entry[0]):
            phases[phase].append(stage)
        phases[EPILOGUE].extend(self.last_stages)
        for stage in (*phases[PROLOGUE], *phases[EPILOGUE]):
            for location in get_locations(stage):
                if location.buffer.kind == "step":
                    location.buffer.kind = "chunk"
        return Pass(phases, self.carries, self.scratch, saved, self.is_backward)

    def _fuse(self, loops: Sequence[Loop], leaves: Sequence[Value]) -> None:
        """Decides which values each loop loads, and which it computes."""
        available = {value: self.materialize_leaf(value) for value in leaves}
        producers: dict[Value, Loop] = {}
        for loop in loops:
            pending, computed = loop.get_results(), set[Value]()
            while pending:
                value = pending.pop()
                if value in producers and value not in available and _is_costly(value, available):
                    available[value] = self.add_scratch(value.width)
                    producers[value].stores.append((available[value], value))
                if value in available:
                    loop.loads[value] = available[value]
                elif value.op == "slice":
                    loop.loads[value] = available[value.operands[0]].shift(value.attributes[0])
                elif value not in computed:
                    computed.add(value)
                    pending += value.operands
            producers |= {x: loop for x in computed if x.width > 1 and not x.is_boolean}
            for location, value in loop.stores:
                if not location.buffer.is_operand:
                    available.setdefault(value, location)

    def materialize_leaf(self, value: Value) -> Location:
        location = self.find_home(value)
        assert location
        return location


def _is_costly(value: Value, available: dict[Value, Location]) -> bool:
    ancestors = get_ancestors([value], available)
    operations = [x.op for x in ancestors if x.operands and x not in available and x.op != "slice"]
    return len(operations) > _MAX_RECOMPUTED_OPERATIONS or not _EXPENSIVE.isdisjoint(operations)


def get_locations(stage: Stage) -> list[Location]:
    if isinstance(stage, Loop):
        return [*stage.loads.values(), *(x for x, _ in (*stage.stores, *stage.reductions))]
    if isinstance(stage, Accumulation):
        return [location for location, _ in stage.sources]
    return [stage.source, stage.target]


def _add_operands(
    scheduler: _Scheduler, program: Program, dtypes: dict[int, torch.dtype] | None = None
) -> None:
    graph = program.states[0].graph
    for index, (group, width) in enumerate(zip(program.groups, program.widths, strict=True)):
        if group in ("input", "row", "vector"):
            kind = "vector" if group == "vector" else "operand"
            buffer = Buffer(kind, width, index, (dtypes or {}).get(index))
            scheduler.add_given(graph.argument(group, index, width), Location(buffer))


def schedule_forward(
    program: Program,
    saved: dict[Value, Buffer] | None = None,
    dtypes: dict[int, torch.dtype] | None = None,
) -> Pass:
    """Its operands are the program's, then the outputs, then the final states. `dtypes` has those
    that hold integers or bools, by index."""
    scheduler, saved, dtypes = _Scheduler(is_backward=False), saved or {}, dtypes or {}
    _add_operands(scheduler, program, dtypes)

    def get_operand(index: int, value: Value) -> Buffer:
        return Buffer("operand", value.width, index, dtypes.get(index))

    first_final, targets = len(program.groups) + len(program.outputs), []
    for index, state in enumerate(program.states):
        buffer = saved.get(state) or scheduler.add_scratch(state.width, "chunk").buffer
        carry = Carry(buffer, get_operand(index, state), get_operand(first_final + index, state))
        targets.append(scheduler.add_carry(state, carry))
    scheduler.carried_values += program.next_states
    for value, location in zip(program.next_states, targets, strict=True):
        scheduler.add_store(value, location)
    saved_results = [value for value in saved if value.op in ROW_OPERATIONS]
    scheduler.homes |= {value: Location(saved[value]) for value in saved_results}
    for value, buffer in saved.items():
        if value not in (*program.states, *saved_results):
            scheduler.add_store(value, Location(buffer))
    for index, value in enumerate(program.outputs, len(program.groups)):
        scheduler.add_store(value, Location(get_operand(index, value)))
    return scheduler.finish(list(saved.values()))


class Training(NamedTuple):
    forward: Pass
    # Its operands are forward's, with gradients for the results, and then the gradients of these.
    backward: Pass
    grad_indices: list[int]


def schedule_training(program: Program, needs_grad: Sequence[bool]) -> Training:
    """`needs_grad` has an entry for each operand."""
    graph, scheduler = program.states[0].graph, _Scheduler(is_backward=True)
    results, operand_count = [*program.outputs, *program.next_states], len(program.groups)
    result_grads = [graph.argument("grad", i, value.width) for i, value in enumerate(results)]
    differentiator = Differentiator(graph, lambda value: needs_grad[_get_operand_index(value)])
    grads = differentiator.run(zip(results, result_grads, strict=True))
    # For each operand, the gradient of each value that reads it, and that value's input.
    terms: dict[int, list[tuple[Value, ...]]] = {}
    for index, state in enumerate(program.states):
        terms[index] = [(grads.get(state) or graph.broadcast(graph.constant(0), state.width),)]
    for value in get_ancestors(results):
        if value.op in ("argument", "matmul", "lookup") and value in grads:
            index = _get_operand_index(value)
            if needs_grad[index] and value not in program.states:
                terms.setdefault(index, []).append((grads[value], *value.operands))
    roots = [value for uses in terms.values() for term in uses for value in term]

    saved = _add_saved_values(scheduler, program, roots)
    _add_operands(scheduler, program)
    for index, grad in enumerate(result_grads[: len(program.outputs)], operand_count):
        scheduler.add_given(grad, Location(Buffer("operand", grad.width, index)))
    state_grads, first_total = result_grads[len(program.outputs) :], operand_count + len(results)
    targets = []
    for index, grad in enumerate(state_grads):
        initial = Buffer("operand", grad.width, operand_count + len(program.outputs) + index)
        final = Buffer("operand", grad.width, first_total + index)
        buffer = scheduler.add_scratch(grad.width, "chunk").buffer
        targets.append(scheduler.add_carry(grad, Carry(buffer, initial, final)))
    for total, (index, uses) in enumerate(terms.items(), first_total):
        group, grad = program.groups[index], uses[0][0]
        if group == "state":
            scheduler.carried_values.append(grad)
            scheduler.add_store(grad, targets[index])
        elif group == "input":
            scheduler.add_store(grad, Location(Buffer("operand", grad.width, total)))
        else:
            for term in uses:
                sources = tuple((scheduler.materialize(value), value.width) for value in term)
                scheduler.last_stages.append(Accumulation(group, total, sources))
    backward = scheduler.finish(list(saved.values()), roots)
    return Training(schedule_forward(program, saved), backward, list(terms))


def _get_operand_index(value: Value) -> int:
    """Of an argument, or of the weight of a product or a lookup."""
    return value.attributes[value.op == "argument"]


def _add_saved_values(
    scheduler: _Scheduler, program: Program, roots: Sequence[Value]
) -> dict[Value, Buffer]:
    """Chooses what forward saves for backward's `roots`. A state's buffer has all its values."""
    states = {x: (state, 1) for state, x in zip(program.states, program.next_states, strict=True)}
    states = {x: entry for x, entry in states.items() if x.operands and x.op != "broadcast"}
    states |= {state: (state, 0) for state in program.states}
    results = [*program.outputs, *program.next_states]
    values = select_values_to_save(results, roots, lambda x: x.op in ROW_OPERATIONS, states)
    saved = {value: Buffer("saved", value.width) for value in values}
    for value in get_ancestors(roots, [*values, *states]):
        if value in states:
            state, step = states[value]
            buffer = saved.setdefault(state, Buffer("saved", state.width))
            scheduler.add_given(value, Location(buffer, 0, step))
        elif value in values:
            scheduler.add_given(value, Location(saved[value]))
    return saved

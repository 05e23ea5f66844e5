"""Writes the passes of a program as C++, over csrc/program/stages.h.

The source is made of this file's words and of numbers alone, never of a user's text.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from .._codegen.emit import can_take_bundles, format_expression
from .._codegen.graph import Value, get_ancestors
from .fusion import FusedProduct, fuse_product
from .schedule import CYCLE, Accumulation, Buffer, Copy, Location, Loop, Pass, RowStage, Stage

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.bool: "bool",
}
# For each matrix in integers: their bits, and the operand that holds its scales.
type Precisions = Mapping[int, tuple[int, int]]

_MAX_INLINE_PRODUCT_SIZE = 1 << 16  # weights; beyond it, the general product's planning is free
_MAX_BUNDLED_ACTIVATIONS = 8
_STAGE_PARAMETERS = "const C& c, int64_t first, int64_t end"


def get_stride(buffer: Buffer, dtype: torch.dtype) -> int:
    """Whole cache lines, and an odd number of them if a column would fall in few cache sets."""
    line = 64 // dtype.itemsize
    line_count = -(-buffer.width // line)
    return 1 if buffer.width == 1 else (line_count if line_count < 8 else line_count | 1) * line


class PassLayout:
    """The offset of each buffer among those of its lifetime, and each lifetime's width."""

    def __init__(self, scheduled: Pass, dtype: torch.dtype) -> None:
        self.widths = dict.fromkeys(("step", "chunk", "saved"), 0)
        self.offsets: dict[Buffer, int] = {}
        # Buffers of width 1 come last, so that the others are aligned.
        for buffer in sorted([*scheduled.scratch, *scheduled.saved], key=lambda x: x.width == 1):
            self.offsets[buffer] = self.widths[buffer.kind]
            self.widths[buffer.kind] += get_stride(buffer, dtype)
        line = 64 // dtype.itemsize
        self.widths = {kind: -(-width // line) * line for kind, width in self.widths.items()}


class _PassEmitter:
    def __init__(
        self, scheduled: Pass, dtype: torch.dtype, is_one_row: bool, precisions: Precisions
    ) -> None:
        self.scheduled, self.dtype, self.is_one_row = scheduled, dtype, is_one_row
        self.layout, self.precisions = PassLayout(scheduled, dtype), precisions

    def format_buffer(self, buffer: Buffer) -> str:
        if buffer.dtype:
            return f"c.get_operand<{C_TYPES[buffer.dtype]}>({buffer.index})"
        if buffer.is_operand:
            return f"c.get_{buffer.kind}({buffer.index})"
        offset, stride = self.layout.offsets[buffer], get_stride(buffer, self.dtype)
        return f"c.get_{buffer.kind}_buffer({offset}, {stride})"

    def format_location(self, location: Location) -> str:
        shift = f".from({location.step}, {location.column})" if any(location[1:]) else ""
        return self.format_buffer(location.buffer) + shift

    def _should_bundle(self, loop: Loop) -> bool:
        """A bundle hides the latency of sigmoid and tanh, and has four times the code."""
        values = get_ancestors(loop.get_results(), loop.loads)
        computed = [x for x in values if x.width > 1 and x not in loop.loads]
        return (
            self.dtype is torch.float32
            and 0 < sum(x.op in ("sigmoid", "tanh") for x in computed) <= _MAX_BUNDLED_ACTIVATIONS
            and can_take_bundles(computed)
            and all(x.op == "sum" for _, x in loop.reductions)
        )

    def emit_loop(self, loop: Loop, fused: FusedProduct | None = None) -> list[str]:
        """Values of width 1 are computed once for each row, and the others for each vector."""
        pointers: dict[Location, str] = {}

        def get_pointer(location: Location) -> str:
            index = pointers.setdefault(location._replace(column=0), f"p{len(pointers)}")
            return f"{index} + {location.column}"

        names, row_lines, vector_lines = dict[Value, str](), list[str](), list[str]()
        gates = {gate.result: i for i, gate in enumerate(fused.gates if fused else ())}
        addends = [x for gate in fused.gates for x in gate.addends] if fused else []
        ordered = (
            get_ancestors(addends, loop.loads),
            gates,
            get_ancestors(loop.get_results(), [*loop.loads, *gates]),
        )
        for value in dict.fromkeys(itertools.chain(*ordered)):
            if fused and value in gates:
                if not gates[value]:
                    vector_lines += self._emit_fused_product(fused, names)
                text = f"sums[{gates[value]}]"
            elif value in loop.loads:
                pointer = get_pointer(loop.loads[value])
                text = (
                    f"load_row({pointer} + j, lanes)" if value.width > 1 else f"splat(*({pointer}))"
                )
            elif value.op == "column_indices":
                text = f"get_column_indices<T>({'j + ' * (value.width > 1)}{value.attributes[0]})"
            else:
                text = format_expression(value, [names[x] for x in value.operands])
            names[value] = f"v{len(names)}"
            lines = vector_lines if value.width > 1 else row_lines
            lines.append(f"const auto {names[value]} = {text};")
        last_lines = []
        for location, value in loop.stores:
            if loop.width > 1:
                vector_lines.append(
                    f"store_row({get_pointer(location)} + j, {names[value]}, lanes);"
                )
            else:
                last_lines.append(f"*({get_pointer(location)}) = {names[value]}[0];")
        for index, (location, value) in enumerate(loop.reductions):
            total, is_sum = f"total{index}", value.op == "sum"
            identity = "V{}" if is_sum else "splat(T(-__builtin_inf()))"
            term = names[value.operands[0]]
            filled = f"fill_unused_lanes({term}, {identity}, lanes)"
            row_lines.append(f"V {total} = {identity};")
            vector_lines.append(
                f"{total} += get_sum_term({term}, lanes);"
                if is_sum
                else f"{total} = get_maximum({total}, {filled});"
            )
            combine = "lane_sum" if is_sum else "get_lane_maximum"
            last_lines.append(f"*({get_pointer(location)}) = {combine}({total});")
        if vector_lines:
            start = f"each_vector<T>({loop.width}, "
            start = f"each_bundle<{loop.width}>(" if self._should_bundle(loop) else start
            start = f"each_panel<{loop.width}>(" if fused else start
            start += "[&](int64_t j, auto lanes) SEQEXT_LAMBDA {"
            vector_lines = [start, *_indent(vector_lines), "});"]
        rows = [f"T* const {name} = {name}s.at(t, r);" for name in pointers.values()]
        return [
            *(f"const auto {name}s = {self.format_location(x)};" for x, name in pointers.items()),
            "const int64_t row_count = c.get_row_count();",
            "for (int64_t t = first; t < end; ++t)",
            "  for (int64_t r = 0; r < row_count; ++r) {",
            *_indent(_indent([*rows, *row_lines, *vector_lines, *last_lines])),
            "  }",
        ]

    def _emit_fused_product(self, fused: FusedProduct, names: Mapping[Value, str]) -> list[str]:
        value, source = fused.stage.value, self.format_location(fused.stage.source)
        starts = [
            " + ".join(["-PanelRow{}", *map(names.__getitem__, x.addends)]) for x in fused.gates
        ]
        sizes = ", ".join(map(str, [value.operands[0].width, *(x.column for x in fused.gates)]))
        panels = f"c.get_vector({value.attributes[0]}).data"
        return [
            f"PanelRow sums[] = {{{', '.join(starts)}}};",
            f"add_panel_products<{sizes}>(sums, {source}.at(t, r), {panels}, j);",
        ]

    def _is_inline_product(self, value: Value, phase: int) -> bool:
        is_small = value.width * value.operands[0].width <= _MAX_INLINE_PRODUCT_SIZE
        is_float = value.attributes[0] not in self.precisions
        return self.is_one_row and phase == CYCLE and is_small and is_float

    def emit_stages(self, phase: int) -> Iterator[list[str]]:
        stages = list(self.scheduled.phases[phase])
        while stages:
            stage = stages.pop(0)
            fused = fuse_product(self.scheduled, stage, stages[0]) if stages else None
            if fused and self._is_inline_product(fused.stage.value, phase):
                assert isinstance(stages[0], Loop)
                if self._should_bundle(loop := stages[0]):
                    del stages[0]
                    yield self.emit_loop(loop, fused)
                    continue
            yield self.emit_stage(stage, phase)

    def emit_row_stage(self, stage: RowStage, phase: int) -> str:
        value, source, target = stage.value, *map(self.format_location, stage[1:])
        depth = value.operands[0].width
        if value.op == "argmax":
            return f"find_argmax<{depth}>(c, first, end, {source}, {target});"
        weight = value.attributes[0]
        arguments = f"(c, first, end, {source}, {weight}, {target})"
        if value.op == "lookup":
            return f"look_up_rows<{value.attributes[1]}, {value.width}>{arguments};"
        sizes = f"<{depth}, {value.width}>"
        product = f"describe_product{sizes}{arguments}"
        if weight in self.precisions:
            (bits, scales), chunk_width = self.precisions[weight], self.layout.widths["chunk"]
            return f"multiply_by_integers(c, {product}, {bits}, {scales}, {chunk_width});"
        if self._is_inline_product(value, phase):
            panels = f"c.get_vector({weight}).data"
            return f"multiply_row{sizes}({source}.at(first, 0), {panels}, {target}.at(first, 0));"
        return f"c.multiply({product});"

    def emit_stage(self, stage: Stage, phase: int) -> list[str]:
        if isinstance(stage, Loop):
            return self.emit_loop(stage)
        if isinstance(stage, RowStage):
            return [self.emit_row_stage(stage, phase)]
        if isinstance(stage, Copy):
            source, target = map(self.format_location, stage)
            return [f"copy_steps<{stage.source.buffer.width}>(c, first, end, {source}, {target});"]
        assert isinstance(stage, Accumulation)
        widths = ", ".join(str(width) for _, width in stage.sources)
        sources = ", ".join(self.format_location(location) for location, _ in stage.sources)
        return [f"add_{stage.group}_grad<{widths}>(c, {stage.total}, {sources});"]

    def emit(self) -> list[str]:
        """Defines `kPass`. Between chunks, a state is held in its final operand."""
        lines, calls, count = list[str](), list[list[str]](), 0
        for phase in range(len(self.scheduled.phases)):
            calls.append([])
            for stage_lines in self.emit_stages(phase):
                # With one row, a call's overhead would be a large part of the cycle.
                inlining = "SEQEXT_INLINE" if self.is_one_row else "__attribute__((noinline))"
                lines += [f"{inlining} void run_stage{count}({_STAGE_PARAMETERS}) {{"]
                lines += [*_indent(stage_lines), "}", ""]
                steps = "t, t + 1" if phase == CYCLE else "0, c.step_count"
                calls[-1].append(f"run_stage{count}(c, {steps});")
                count += 1
        is_backward = self.scheduled.is_backward
        start, end = ("c.step_count", "0") if is_backward else ("0", "c.step_count")
        reads, writes = [], []
        for carry in self.scheduled.carries:
            buffer, initial, final = map(self.format_buffer, carry)
            copy = f"copy_steps<{carry.buffer.width}>(c, 0, 1,"
            reads.append(f"{copy} c.is_first ? {initial} : {final}, {buffer}.from({start}, 0));")
            writes.append(f"{copy} {buffer}.from({end}, 0), {final});")
        steps = "t = c.step_count; t--;" if is_backward else "t = 0; t < c.step_count; ++t"
        cycle = [f"for (int64_t {steps}) {{", *_indent(calls[CYCLE]), "}"]
        body = [*reads, *calls[0], *cycle, *calls[-1], *writes]
        lines += ["void run_chunk(const C& c) {", *_indent(body), "}", ""]
        return lines + self.emit_description()

    def emit_description(self) -> list[str]:
        products = {
            stage.value.attributes[0]: stage.value
            for stages in self.scheduled.phases
            for stage in stages
            if isinstance(stage, RowStage) and stage.value.op == "matmul"
        }
        uses = [
            f"{{{index}, {x.width}, {x.operands[0].width}, {str(x.attributes[1]).lower()}}}"
            for index, x in products.items()
        ]
        step, chunk, saved = self.layout.widths.values()
        run = f"run_block<C, {str(self.scheduled.is_backward).lower()}, {step}, run_chunk>"
        count = f"kHasPackedMatrices ? 0 : {len(uses)}"
        return [
            f"constexpr MatrixUse kMatrices[] = {{{', '.join(uses) or '{}'}}};",
            f"constexpr Pass kPass = {{{run}, sizeof(T), {step}, {chunk}, {saved},",
            f"                        {count}, kMatrices, {str(bool(self.precisions)).lower()}}};",
        ]


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def emit_passes(
    passes: Sequence[Pass],
    dtype: torch.dtype,
    is_one_row: bool = False,
    precisions: Precisions | None = None,
) -> str:
    """Defines `seqext::program::kPasses`, with internal linkage. If there are `precisions`, the
    matrices are packed already."""
    lines = [
        '#include "program/stages.h"',
        "",
        "namespace seqext::program {",
        "namespace {",
        "",
        f"using T = {C_TYPES[dtype]};",
        "using V = Vec<T>;",
        "using M = Activations;",
        f"using C = Chunk<T, {int(is_one_row)}>;",
        f"constexpr bool kHasPackedMatrices = {str(precisions is not None).lower()};",
    ]
    for index, scheduled in enumerate(passes):
        body = _PassEmitter(scheduled, dtype, is_one_row, precisions or {}).emit()
        lines += ["", f"namespace pass{index} {{", "", *body, "", f"}}  // namespace pass{index}"]
    names = ", ".join(f"&pass{index}::kPass" for index in range(len(passes)))
    lines += ["", f"constexpr const Pass* kPasses[] = {{{names}}};", ""]
    return "\n".join([*lines, "}  // namespace", "}  // namespace seqext::program", ""])

"""Fuses the product of one row into the loop that reads it.

A step of one row is a single chain of dependent instructions. Fused, a panel's sums go from
registers into the gates, which overlap with the next panel's product.
"""

from collections import Counter
from typing import NamedTuple

from .._codegen.graph import Value, get_ancestors
from .schedule import Loop, Pass, RowStage, Stage, get_locations

PANEL_WIDTH = 16
# Fewer leave too few sums to hide the latency of a multiply-add, and more exceed the registers.
_GATE_COUNTS = range(4, 7)


class Gate(NamedTuple):
    """`result` is the sum of the `addends` and of the product's columns from `column` on."""

    column: int
    addends: list[Value]
    result: Value


class FusedProduct(NamedTuple):
    stage: RowStage
    gates: list[Gate]


def fuse_product(scheduled: Pass, stage: Stage, loop: Stage) -> FusedProduct | None:
    """Returns None unless `stage` is a product whose gates only the next stage reads."""
    if not (isinstance(stage, RowStage) and stage.value.op == "matmul" and isinstance(loop, Loop)):
        return None
    buffer = stage.target.buffer
    others = [x for phase in scheduled.phases for x in phase if x is not stage and x is not loop]
    slices = {x: at.column for x, at in loop.loads.items() if at.buffer is buffer}
    if (
        loop.width % PANEL_WIDTH
        or len(slices) not in _GATE_COUNTS
        or any(x.width != loop.width or column % PANEL_WIDTH for x, column in slices.items())
        or any(at.buffer is buffer for other in others for at in get_locations(other))
    ):
        return None
    results = loop.get_results()
    computed = [x for x in get_ancestors(results, loop.loads) if x not in loop.loads]
    use_counts = Counter([*results, *(operand for x in computed for operand in x.operands)])
    gates = []
    for result, column in slices.items():
        addends = []
        for value in computed:
            if value.op == "add" and result in value.operands and use_counts[result] == 1:
                addend = value.operands[value.operands[0] is result]
                if slices.keys().isdisjoint(get_ancestors([addend], loop.loads)):
                    addends.append(addend)
                    result = value
        gates.append(Gate(column, addends, result))
    return FusedProduct(stage, gates)

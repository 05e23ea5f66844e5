"""Writes values as C++ expressions, and a lowered step as a cell of csrc/cells/cells.h.

The source is made of this file's words and of numbers alone, never of a user's text.
"""

import math
from collections.abc import Iterable, Sequence

from .cell import LoweredCell
from .derivative import select_values_to_save
from .graph import FUNCTIONS, Value, get_ancestors, get_arguments

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "nonzero_div": "/"}
_OPERATORS |= {"and": "&", "or": "|"}
_OPERATORS |= {"eq": "==", "ge": ">=", "gt": ">", "le": "<=", "lt": "<", "ne": "!="}
_FORMS = {name: f"{{}} {sign} {{}}" for name, sign in _OPERATORS.items()}
_FORMS |= {name: f"M::{name}({{}})" for name in FUNCTIONS}
_FORMS |= dict.fromkeys(("broadcast", "custom", "detach"), "{}")
_FORMS |= {
    "neg": "-{}",
    "not": "!{}",
    "pow": "M::pow({}, {})",
    "positive_rsqrt": "1 / M::sqrt({})",
    "where": "{} ? {} : {}",
    "maximum": "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    "minimum": "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
}


_BUNDLE_OPERATIONS = {"argument", "add", "sub", "mul", "neg", "div", "sigmoid", "tanh"}


def format_number(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nan("")'
    return (
        repr(float(value)) if math.isfinite(value) else "-" * (value < 0) + "__builtin_huge_val()"
    )


def format_expression(value: Value, operands: Sequence[str]) -> str:
    """For a constant or an elementwise operation, over the type V and the activations M."""
    if value.op == "constant":
        return f"M::template constant<V>({format_number(value.attributes[0])})"
    if value.op != "static_pow":
        return _FORMS[value.op].format(*operands)
    exponent = value.attributes[0]
    base = operands[0] if exponent > 0 else f"(1 / {operands[0]})"
    return " * ".join([base] * int(abs(exponent)) + [f"M::sqrt({base})"] * bool(exponent % 1))


def _is_small_integer(value: Value) -> bool:
    return value.op == "constant" and value.attributes[0] in (-2, -1, 0, 1, 2)


def can_take_bundles(values: Iterable[Value]) -> bool:
    """Whether cpu/simd/bundle.h has all these operations."""
    return all(x.op in _BUNDLE_OPERATIONS or _is_small_integer(x) for x in values)


def _emit_body(
    cell: LoweredCell, results: dict[str, Value], takes_bundles: bool, saved: Iterable[Value] = ()
) -> str:
    """All reads come before the first write, since `d` is both read and written."""
    sources = {value: f"saved[{i}]" for i, value in enumerate(saved)}
    arrays = {"x": "x", "r": "r", "state": "prev_state", "p": "prev_state", "d": "d"}
    lines, names = [], dict[Value, str]()
    for value in get_ancestors(results.values(), sources):
        if value in sources:
            expression = sources[value]
        elif value.op == "argument":
            group, index = value.attributes
            expression = f"{arrays[group]}[{index + len(cell.states) * (group == 'p')}]"
        elif takes_bundles and value.op == "constant":
            expression = f"V{{}} + {int(value.attributes[0])}"
        else:
            expression = format_expression(value, [names[x] for x in value.operands])
        names[value] = f"v{len(names)}"
        lines.append(f"const {'auto' if value.is_boolean else 'V'} {names[value]} = {expression};")
    lines += [f"{target} = {names[value]};" for target, value in results.items()]
    return "\n".join(f"    {line}" for line in lines)


def emit_cell(cell: LoweredCell, name: str = "CustomCell") -> str:
    """`name` is for the cells that seqext ships."""
    gates, states, vectors = map(cell.count, ("x", "state", "p"))
    saved = select_values_to_save(
        cell.states,
        cell.grads.values(),
        lambda value: value.op == "argument" and value.attributes[0] in ("x", "r"),
    )
    saved = saved or cell.states[:1]  # C++ has no empty arrays
    forward = {f"next_state[{i}]": value for i, value in enumerate(cell.states)}
    forward |= {f"saved[{i}]": value for i, value in enumerate(saved)}
    backward = {
        f"d{group}[{i}]" if group in ("x", "r") else f"d[{i + states * (group == 'p')}]": value
        for (group, i), value in cell.grads.items()
    }
    if not cell.is_recurrent:
        backward |= {f"dr[{i}]": backward[f"dx[{i}]"] for i in range(gates)}
    flags = {
        "kRecurrent": cell.is_recurrent,
        "kReadsH": ("state", 0) in get_arguments(cell.states) or not cell.is_recurrent,
        "kSumsProducts": all(backward[f"dx[{i}]"] is backward[f"dr[{i}]"] for i in range(gates)),
    }
    if takes_bundles := can_take_bundles(get_ancestors([*forward.values(), *backward.values()])):
        flags["kTakesBundles"] = True
    switches = ", ".join(f"{flag} = {str(on).lower()}" for flag, on in flags.items())
    return f"""struct {name} {{
  static constexpr const char* kName = "{name}";
  static constexpr int kGates = {gates}, kStates = {states}, kVectors = {vectors}, \
kSaved = {len(saved)};
  static constexpr bool {switches};
  static constexpr bool kHasOutputGate = false;

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {{
{_emit_body(cell, forward, takes_bundles)}
  }}

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {{
{_emit_body(cell, backward, takes_bundles, saved)}
  }}
}};
"""

"""Runs a graph with torch's operations, which have every derivative and batching rule.

Double backward does this rather than call the step again, whose constants may have changed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .graph import COMPARISONS, FUNCTIONS, CustomGradient, Value, get_ancestors

# By group and index. The groups "matrix" and "table" are the weights of products and lookups.
type Arguments = Mapping[tuple[Any, ...], Tensor]

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in (*FUNCTIONS, *COMPARISONS, "add", "sub", "mul", "div", "neg", "pow", "where")
        if name != "round_to_float32"
    },
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "detach": torch.detach,
    "materialize": lambda x: x,
    "static_pow": torch.pow,
    "nonzero_div": torch.div,
    "positive_rsqrt": torch.rsqrt,
    "round_to_float32": lambda x: x.float().to(x.dtype),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "max": lambda x: x.detach().amax(-1, keepdim=True),
    "argmax": lambda x: x.argmax(-1, keepdim=True).to(x.dtype),
}


class _CustomFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(custom: CustomGradient, result: Tensor, *operands: Tensor) -> Tensor:
        return torch.broadcast_tensors(result, *operands)[0].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.custom = inputs[0]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        arguments = {("grad", 0): grad} | {("operand", i): x for i, x in enumerate(operands)}
        grads: list[Tensor | None] = [None] * (1 + len(operands))
        for index, value in enumerate(ctx.custom.grads):
            if value:
                result = evaluate([value], arguments, grad)[0].to(grad.dtype).expand_as(grad)
                grads[2 + index] = result
        return tuple(grads)


def evaluate(results: Sequence[Value], arguments: Arguments, like: Tensor) -> list[Tensor]:
    """The last dimension of each tensor is its value's width. Constants get `like`'s dtype."""
    tensors: dict[Value, Tensor] = {}
    for value in get_ancestors(results):
        operands, attributes = [tensors[x] for x in value.operands], value.attributes
        match value.op:
            case "argument":
                result = arguments[attributes]
            case "constant":
                result = torch.full((1,), attributes[0], dtype=like.dtype, device=like.device)
            case "column_indices":
                result = torch.arange(value.width, device=like.device).to(like) + attributes[0]
            case "broadcast":
                result = operands[0].expand(*operands[0].shape[:-1], value.width)
            case "slice":
                result = operands[0].narrow(-1, attributes[0], value.width)
            case "concat":
                rows = max((x.shape[:-1] for x in operands), key=len)
                result = torch.cat([x.expand(*rows, -1) for x in operands], -1)
            case "matmul":
                result = F.linear(operands[0], arguments["matrix", attributes[0]])
            case "lookup":
                result = F.embedding(operands[0][..., 0].long(), arguments["table", attributes[0]])
            case "custom":
                result = _CustomFunction.apply(attributes[0], *operands)
            case _:
                result = _FUNCTIONS[value.op](*operands, *attributes)
        tensors[value] = result
    return [tensors[value] for value in results]

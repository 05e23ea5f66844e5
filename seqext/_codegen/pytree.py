"""Nested tuples, named tuples, lists and dicts of tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

type Tree = Any
# True for a tensor, None for None, or a container's type, its keys and its items' structures.
type Structure = Any


def flatten(tree: Tree, name: str) -> tuple[list[Tensor], Structure]:
    """`name` is for the error about a leaf that is no tensor."""
    leaves: list[Tensor] = []
    return leaves, _flatten(tree, leaves, name)


def _flatten(tree: Tree, leaves: list[Tensor], name: str) -> Structure:
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return True
    if isinstance(tree, tuple | list):
        return type(tree), None, *[_flatten(item, leaves, name) for item in tree]
    if isinstance(tree, dict):
        return type(tree), tuple(tree), *[_flatten(item, leaves, name) for item in tree.values()]
    if tree is not None:
        raise TypeError(
            f"seqext: {name} should be a tensor, or tuples, lists and dicts of tensors, but holds "
            f"an object of type {type(tree).__name__}"
        )
    return None


def flatten_like(tree: Tree, structure: Structure, name: str) -> list[Tensor]:
    """Returns the leaves in the order of `structure`. Lists and tuples are interchangeable."""
    if structure is True and isinstance(tree, Tensor):
        return [tree]
    if structure is None and tree is None:
        return []
    if isinstance(structure, tuple):
        keys, items = structure[1], structure[2:]
        if keys is None and isinstance(tree, tuple | list) and len(tree) == len(items):
            keys = range(len(items))
        elif keys is None or not isinstance(tree, dict) or tree.keys() != set(keys):
            keys = None
        if keys is not None:
            pairs = zip(keys, items, strict=True)
            return [x for k, item in pairs for x in flatten_like(tree[k], item, f"{name}[{k!r}]")]
    actual = _describe(flatten(tree, name)[1])
    raise TypeError(f"seqext: {name} should be {_describe(structure)}, got {actual}")


def _describe(structure: Structure) -> str:
    if not isinstance(structure, tuple):
        return "a tensor" if structure else "None"
    container, keys, *items = structure
    size = f"of length {len(items)}" if keys is None else f"with the keys {list(keys)}"
    return f"a {container.__name__} {size}"


def unflatten(structure: Structure, leaves: Sequence[object]) -> Tree:
    return leaves[0] if structure is True else _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[object]) -> Tree:
    if not isinstance(structure, tuple):
        return next(leaves) if structure else None
    container, keys = structure[:2]
    items = [_unflatten(item, leaves) for item in structure[2:]]
    if keys is not None:
        return container(zip(keys, items, strict=True))
    return container(*items) if hasattr(container, "_fields") else container(items)


def get_leaf_names(structure: Structure, name: str) -> list[str]:
    if not isinstance(structure, tuple):
        return [name] if structure else []
    keys, items = structure[1], structure[2:]
    pairs = zip(keys or range(len(items)), items, strict=True)
    return [leaf for key, item in pairs for leaf in get_leaf_names(item, f"{name}[{key!r}]")]


def map_leaves(function: Callable[[Tensor], Tensor], tree: Tree, name: str) -> Tree:
    leaves, structure = flatten(tree, name)
    return unflatten(structure, [function(leaf) for leaf in leaves])

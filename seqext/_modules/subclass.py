"""Puts one of seqext's classes under a user's subclass, where its `super().forward` finds it."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, new_class
from typing import Any

from torch import nn

# Steps of torch.nn's forward that a subclass may override, and that seqext's doesn't take.
STEP_PREFIXES = ("check_", "get_expected_", "permute_hidden")


@functools.cache
def make_fused_subclass(user_class: type, fused_class: type) -> type:
    """Returns a class that has the methods of `user_class`, and then those of `fused_class`."""

    def reduce(self: Any, protocol: int) -> object:
        """No module holds this class, so a pickle names the two that it is made of."""
        reduced = super(cls, self).__reduce_ex__(protocol)
        if type(self) is not cls or isinstance(reduced, str):
            return reduced
        make = [user_class if part is cls else part for part in (reduced[0], *reduced[1])]
        return rebuild, (fused_class, *make), *reduced[2:]

    names = {key: getattr(user_class, key) for key in ("__module__", "__qualname__", "__doc__")}
    names |= {"__reduce_ex__": reduce, "_seqext_combines": (user_class, fused_class)}
    cls: Any = new_class(
        user_class.__name__, (user_class, fused_class), exec_body=lambda body: body.update(names)
    )
    return cls


def rebuild(fused_class: type, make: Callable[..., nn.Module], *args: object) -> nn.Module:
    module = make(*args)
    module.__class__ = make_fused_subclass(get_user_class(type(module)), fused_class)
    return module


def get_user_class(cls: type) -> type:
    """Returns the user's class, if `make_fused_subclass` made this one."""
    return vars(cls).get("_seqext_combines", (cls,))[0]


def get_unsupported_reason(module: nn.Module, user_class: type, fused_class: type) -> str | None:
    """Returns why a fused subclass would change nothing, or would change the module's behavior."""
    added = _get_added_members(user_class, fused_class)
    if "forward" in added and not {"super", "forward"} <= get_names_in_forward(
        user_class, fused_class
    ):
        return (
            f"{user_class.__name__}.forward doesn't call super().forward; "
            "seqext.enable() reaches it"
        )
    torch_class = next(cls for cls in fused_class.__mro__ if cls.__module__ == nn.LSTM.__module__)
    needed = {
        name for name in set(dir(fused_class)) - set(dir(torch_class)) if not name.endswith("__")
    }
    needed |= {name for name in dir(torch_class) if name.startswith(STEP_PREFIXES)}
    held = [name for name, _ in (*module.named_children(), *module.named_parameters())]
    if clashes := needed & {*added, *held, *vars(module)} - {"_seqext_options"}:
        return f"{user_class.__name__} has its own {min(clashes)}; seqext.enable() reaches it"
    try:
        make_fused_subclass(user_class, fused_class)
    except TypeError as error:
        return f"{user_class.__name__} can't be subclassed ({error}); seqext.enable() reaches it"
    return None


def get_names_in_forward(user_class: type, fused_class: type) -> set[str]:
    """Returns the attributes and globals in the user's `forward` and in the methods it calls."""
    added, all_names, pending = _get_added_members(user_class, fused_class), set(), ["forward"]
    while pending:
        for value in added.pop(pending.pop(), ()):
            names = get_names_in(value)
            all_names |= names
            pending += names
    return all_names


def get_names_in(value: Any) -> set[str]:
    """Returns the attributes and globals in the code of a function, property or callable object.
    An attribute that it assigns is also listed as "store:NAME"."""
    function = inspect.unwrap(getattr(value, "fget", None) or getattr(value, "func", value))
    if not hasattr(function, "__code__") and callable(function):
        function = type(function).__call__
    return set(_iterate_names(getattr(function, "__code__", None)))


def _get_added_members(user_class: type, fused_class: type) -> dict[str, list[object]]:
    """Returns what the user's classes define, by name."""
    added: dict[str, list[object]] = {}
    for cls in user_class.__mro__:
        for name, value in vars(cls).items() if cls not in fused_class.__mro__ else ():
            added.setdefault(name, []).append(value)
    return added


def _iterate_names(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_ATTR":
                yield f"store:{instruction.argval}"
        for constant in code.co_consts:
            yield from _iterate_names(constant)

"""Every private torch name that seqext uses: the public way is too slow, or there is none.

Each is looked up once. A torch that lacks one costs speed or one feature, which a warning names.
"""

import pkgutil
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.prune import BasePruningMethod

_SLOWER = "every call is slower"
_SLOWER_LOOPS = "loops over cells train more slowly"
_SLOWER_COMPILE = "torch.compile takes longer"
_NO_INT16 = "oneDNN's precision flag has no effect"
_NO_HOOKS = "freeze and torch.fx reject seqext's modules"

NAMES: list[str] = []  # all that have been looked up, for the test that hides each in turn


def _find(name: str, consequence: str) -> Any:
    """Returns None, with a warning, if torch lacks it. "module.X" is an attribute of any module."""
    NAMES.append(name)
    try:
        if name.startswith("module."):
            return getattr(nn.Identity(), name.removeprefix("module."))
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        message = f"seqext: torch {torch.__version__} has no {name}, so {consequence}."
        warnings.warn(f"{message} A newer seqext may do without it.", stacklevel=1)
        return None


_are_transforms_active = _find("torch._C._are_functorch_transforms_active", _SLOWER)
_has_forward_level = _find("torch.autograd.forward_ad._current_level", _SLOWER) is not None
_get_transforms = _find("torch._C._functorch.get_interpreter_stack", "torch.func is slower")
get_backward_id = _find("torch._C._current_graph_task_id", _SLOWER_LOOPS)
_engine = _find("torch.autograd.Variable._execution_engine", _SLOWER_LOOPS)
_will_execute = _find("torch._C._will_engine_execute_node", "gradient penalties are slower")
below_autograd = _find(
    "torch._C._AutoDispatchBelowAutograd", "run_decompositions() loses seqext's gradients"
)
_set_strategy = _find("torch._C._dynamo.eval_frame.set_code_exec_strategy", _SLOWER_COMPILE)
_Strategy = _find("torch._C._dynamo.eval_frame._FrameExecStrategy", _SLOWER_COMPILE)
_SKIP = _find("torch._C._dynamo.eval_frame._FrameAction.SKIP", _SLOWER_COMPILE)
_is_fake = _find("torch._subclasses.fake_tensor.is_fake", "a subclass's lengths go unchecked")
_has_flat_weights = bool(
    _find("torch.nn.RNNBase._init_flat_weights", "a subclass's own _flat_weights are ignored")
)
_get_saved_tensors_hooks = _find(
    "torch._C._autograd._top_saved_tensors_default_hooks", "recording a step is slower"
)
scan = _find("torch._higher_order_ops.scan.scan", "no option or cell of seqext exports as a loop")
_has_parameter_dict = _find("module._parameters", _SLOWER) is not None
_has_buffer_dict = _find("module._buffers", _SLOWER) is not None
_has_hook_dicts = None not in [
    _find(f"module._forward{kind}_hooks{suffix}", _NO_HOOKS)
    for kind in ("_pre", "")
    for suffix in ("", "_with_kwargs")
]

# The entries of a module's `__dict__` that the fast path reads. It declines a module without them.
PARAMETER_DICT, BUFFER_DICT = "_parameters", "_buffers"
FLAT_WEIGHT_LISTS = "_flat_weights", "_flat_weight_refs"

# Native functions, as are their substitutes, which return "" and False.
get_fp32_precision = _find("torch._C._get_fp32_precision_getter", _NO_INT16) or "".format
is_onednn_enabled = _find("torch._C._get_mkldnn_enabled", _NO_INT16) or bool

# Calls a function as this backward ends. One that fails drops the function instead.
queue_after_backward: Any = get_backward_id and getattr(_engine, "queue_callback", None)

# False in a torch that has removed tracing.
is_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", bool)


def _always() -> bool:
    return True


# The direct entry calls these native functions, and leaves a call to the op if one returns true.
OP_GUARDS: list[Callable[[], object]] = [
    _find(name, _SLOWER) or _always
    for name in (
        "torch._C._len_torch_dispatch_stack",
        "torch._C._is_torch_function_mode_enabled",
        "torch._C._autograd._profiler_enabled",
        *(["torch._C._is_tracing"] if hasattr(torch.jit, "is_tracing") else []),
    )
] + [_are_transforms_active or _always]
# A module's call also needs these, and that forward_ad's `_current_level` is negative.
MODULE_GUARDS: list[Callable[[], object]] = [
    _find("torch._C._is_any_autocast_enabled", _SLOWER) or _always,
    *([] if _has_forward_level else [_always]),
]


class _RejectedByTransforms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object) -> None:
        pass


_ZERO = torch.zeros((), device="cpu")


def is_functorch_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in progress."""
    if _are_transforms_active and _has_forward_level:
        return _are_transforms_active() or forward_ad._current_level >= 0
    if is_dynamo_compiling():
        return False
    # Public functions raise: the first under a transform, and the second outside forward mode.
    try:
        _RejectedByTransforms.apply()
    except RuntimeError:
        return True
    try:
        forward_ad.make_dual(_ZERO, _ZERO)
    except RuntimeError:
        return False
    return True


def has_only_transforms(*names: str) -> bool:
    """Whether every transform in progress is known to be one of `names`, "Grad" or "Vmap"."""
    if _get_transforms is None or not _has_forward_level or forward_ad._current_level >= 0:
        return False
    return all(transform.key().name in names for transform in _get_transforms() or ())


def is_traced_or_transformed() -> bool:
    """Whether a dispatch mode or a transform may be in effect, which would wrap new tensors."""
    return bool(OP_GUARDS[0]() or is_functorch_active())


def has_saved_tensors_hooks() -> bool:
    if _get_saved_tensors_hooks is None:
        return not is_functorch_active()  # under which hooks are an error
    return _get_saved_tensors_hooks(False) is not None


def will_backward_reach(node: Node) -> bool:
    """Whether this backward may use a gradient sent to `node`: `grad(y, x)` needs only x's."""
    try:
        return _will_execute is None or _will_execute(node)
    except RuntimeError:  # its response for a leaf that `grad` asks for
        return True


def is_aot_inductor_compiling() -> bool:
    """Not among `NAMES`, since importing Inductor takes seconds."""
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    return getattr(state, "aot_compilation", False) is True


def is_fake(tensor: Tensor) -> bool:
    """Whether this is a compiler's fake tensor, which has no values."""
    return _is_fake(tensor) if _is_fake else type(tensor) not in (Tensor, nn.Parameter)


def is_expanded_weight(weight: object) -> bool:
    """Whether `call_for_per_sample_grads` made this weight, which only torch's own ops accept."""
    return type(weight).__name__ == "ExpandedWeight"


def get_parameters(module: nn.Module, names: Sequence[str]) -> list[Tensor]:
    """Ten times as fast as attributes, unless one is pruned, parametrized or a plain tensor. A
    missing one, such as a cell's bias, is None."""
    parameters: Any = module._parameters if _has_parameter_dict else {}
    try:
        return [parameters[name] for name in names]
    except KeyError:
        return [getattr(module, name, None) for name in names]  # type: ignore[misc]


def get_buffers(module: nn.Module, names: Sequence[str]) -> list[Tensor]:
    if not _has_buffer_dict or is_dynamo_compiling():
        return [getattr(module, name) for name in names]
    buffers: Any = module._buffers
    return [buffers[name] for name in names]


def get_layer_weights(module: Any, names: Sequence[str]) -> list[Tensor]:
    """Returns the weights that torch.nn's forward would use. They are in `_flat_weights`, where a
    subclass may put its own, unless an attribute has changed since that list was made."""
    weights = get_parameters(module, names)
    if not _has_flat_weights:
        return weights
    flat = module._flat_weights
    for ref, weight in zip(module._flat_weight_refs, weights):  # noqa: B905
        if ref is not None and ref() is not weight and weight is not None:
            break
    else:
        return flat + weights[len(flat) :]
    # torch would now also move the weights for cuDNN, under any graph that has captured them.
    if not (is_dynamo_compiling() or is_functorch_active()) and all(map(_is_plain_leaf, weights)):
        module._flat_weights = weights[: len(flat)]
        module._flat_weight_refs = list(map(weakref.ref, module._flat_weights))
    return weights


def _is_plain_leaf(weight: Tensor) -> bool:
    """Whether a module may keep it: it is neither a fake tensor nor a part of some graph."""
    return type(weight) in (nn.Parameter, Tensor) and weight.is_leaf


class ForwardHook(NamedTuple):
    function: Callable[..., Any]
    is_pre_hook: bool
    with_kwargs: bool


def get_forward_hooks(module: nn.Module) -> list[ForwardHook]:
    if not _has_hook_dicts:
        raise RuntimeError(f"seqext can't see a module's hooks in torch {torch.__version__}")
    return [
        ForwardHook(function, hooks is module._forward_pre_hooks, key in with_kwargs)
        for hooks, with_kwargs in (
            (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
            (module._forward_hooks, module._forward_hooks_with_kwargs),
        )
        for key, function in hooks.items()
    ]


def get_pruned_name(hook: BasePruningMethod) -> str:
    """Returns the name of the weight that a pruning hook computes."""
    return hook._tensor_name


def inline_or_eager[Function: Callable[..., object]](function: Function) -> Function:
    """Lets Dynamo inline `function` into a caller's graph, but never start a graph in or below it.

    After a graph break it would otherwise compile our helpers one by one, for every shape.
    """
    if None not in (_set_strategy, _Strategy, _SKIP):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def constant_when_compiled[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def is_export_active() -> bool:
    """Traced by torch 2.11's Dynamo, `is_exporting` would be true under torch.compile too."""
    return torch.compiler.is_exporting()

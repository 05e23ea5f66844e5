"""TorchRL's `LSTMModule` and `GRUModule`, which pad every entry to its longest trajectory.

A trajectory begins at a row's first step or where "is_init" is set, from the state that is stored
at that step, which need not be zero. So the trajectories become the rows of one packed batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.inputs import RNNInputs
from ..._runtime.torch_private import has_only_transforms
from ..fused_call import is_batched, try_fused
from ..profiling import CallDescription, describe_layer
from .base import (
    Adapter,
    Override,
    get_active_dropout,
    get_bypass_unsupported_reason,
    get_missing_attribute_reason,
    make_fused_call,
    make_layer_inputs,
)

type Results = tuple[Tensor, ...] | str

_MODULE_ATTRIBUTES = "recurrent_backend", "out_keys"


def _get_layer(module: Any) -> Any:
    return module.lstm if hasattr(module, "lstm") else module.gru


def _get_module_input(module: Any, tensordict: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Leaves out single steps, whose layer `enable` reaches, and calls that pass plain tensors."""
    is_sequence = getattr(module, "recurrent_mode", False) and hasattr(tensordict, "batch_dims")
    if not is_sequence or args or kwargs or not tensordict.batch_dims:
        return None
    input = tensordict.get(module.in_keys[0], None)
    return input if isinstance(input, Tensor) else None


def _try_module(module: Any, tensordict: Any) -> object:
    layer = _get_layer(module)
    if reason := get_missing_attribute_reason(
        module, _MODULE_ATTRIBUTES
    ) or get_bypass_unsupported_reason(layer):
        return reason
    if module.recurrent_backend == "triton" or getattr(module, "recurrent_recompute", "") == "full":
        return "it has recurrent_backend='triton' or recurrent_recompute='full'"
    dropout = get_active_dropout(layer)
    if dropout and not isinstance(layer, torch.nn.LSTM | torch.nn.GRU):
        return "its loop draws the masks for dropout in another order"

    shape, is_init = tensordict.shape, tensordict.get("is_init", None)
    input, *states = (tensordict.get(key, None) for key in module.in_keys[: len(module.out_keys)])
    states = states if any(state is not None for state in states) else []
    feature_dims = [getattr(x, "ndim", 0) - len(shape) for x in (input, *states)]
    is_valid = isinstance(is_init, Tensor) and is_init.shape in (shape, (*shape, 1))
    if not is_valid or is_init.dtype != torch.bool or feature_dims != [1] + [2] * len(states):
        return "is_init, the input or a state is missing or has another shape or dtype"
    if not shape.numel():
        return "the batch is empty"
    if not has_only_transforms("Vmap") and not has_only_transforms("Grad"):
        return "a transform other than vmap alone or grad alone is at work"

    inputs = make_layer_inputs(layer, input, states)
    run = partial(_try_trajectories, inputs, dropout)
    tensors = is_init.reshape(shape), input, *states, *inputs.weights
    results = _run_per_sample(run, bool(dropout), *tensors)
    if isinstance(results, str):
        return results
    for key, result in zip(module.out_keys, results, strict=True):
        tensordict.set(key, result)
    return tensordict


def _try_trajectories(
    template: RNNInputs, dropout: float, is_init: Tensor, input: Tensor, *rest: Tensor
) -> Results:
    """Takes `(*batch, seq_len, ...)` tensors, then the weights. Returns the output, and each state
    as `(*batch, seq_len, layers, size)`, which is zero except at a trajectory's last step."""
    shape, state_count = is_init.shape, len(template.states)
    is_start = is_init.clone(memory_format=torch.contiguous_format)
    is_start[..., 0] = True
    starts, ends, packed_indices, batch_sizes = _index_trajectories(is_start)

    def gather_tokens(x: Tensor, indices: Tensor) -> Tensor:
        return x.flatten(0, len(shape) - 1).index_select(0, indices.to(x.device))

    inputs = template._replace(
        input=gather_tokens(input, packed_indices.argsort()),
        states=[gather_tokens(state, starts).transpose(0, 1) for state in rest[:state_count]],
        weights=rest[state_count:],
        batch_sizes=batch_sizes.cpu(),
    )
    outputs = try_fused(inputs, dropout)
    if isinstance(outputs, str):
        return outputs
    results = [outputs.get_output().index_select(0, packed_indices.to(input.device))]
    for state in outputs.final_states:
        zeros = state.new_zeros(shape.numel(), state.shape[0], state.shape[2])
        results.append(zeros.index_copy_(0, ends.to(state.device), state.transpose(0, 1)))
    return tuple(result.unflatten(0, shape) for result in results)


def _index_trajectories(is_start: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the first and the last token of each trajectory, longest first; each token's index in
    the packed batch; and that batch's `batch_sizes`."""
    has_resets, is_start = bool(is_start[..., 1:].any()), is_start.flatten()
    tokens = torch.arange(len(is_start), device=is_start.device)
    starts, trajectories = tokens[is_start], is_start.cumsum(0) - 1
    # In TorchRL's order, so that dropout's masks fall on the same tokens.
    lengths, order = trajectories.bincount().sort(descending=True, stable=not has_resets)
    steps = tokens - starts[trajectories]
    batch_sizes = steps.bincount()
    packed_indices = (batch_sizes.cumsum(0) - batch_sizes)[steps] + order.argsort()[trajectories]
    return starts[order], starts[order] + lengths - 1, packed_indices, batch_sizes


def _run_per_sample(run: Callable[..., Results], is_random: bool, *tensors: Tensor) -> Results:
    """Under `vmap`, calls `run` for each sample, since each has its own trajectories."""
    if has_only_transforms("Vmap") and any(map(is_batched, tensors)):
        return _PerSample.apply(run, is_random, *tensors)
    return run(*tensors)


class _PerSample(torch.autograd.Function):
    """Only a vmap rule. Autograd records the operations that the rule runs."""

    @staticmethod
    def forward(run: Callable[..., Results], is_random: bool, *tensors: Tensor) -> Results:
        raise RuntimeError("seqext: Expected a tensor that an active vmap has batched")

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, dims: Sequence[int | None], run: Any, is_random: bool, *tensors: Tensor
    ) -> tuple[Results, int | None]:
        if not info.batch_size or (is_random and info.randomness != "different"):
            return "vmap has no samples, or dropout needs randomness='different'", None
        samples = []
        for i in range(info.batch_size):
            pairs = zip(tensors, dims[2:], strict=True)
            sample = [x if dim is None else x.select(dim, i) for x, dim in pairs]
            if isinstance(results := _run_per_sample(run, is_random, *sample), str):
                return results, None
            samples.append(results)
        return tuple(map(torch.stack, zip(*samples, strict=True))), 0


def _describe_module_call(module: Any, tensordict: Any) -> CallDescription:
    layer, shape = _get_layer(module), tensordict.shape
    input = tensordict.get(module.in_keys[0])
    name = describe_layer(f"TorchRL {type(module).__name__}", input, layer.hidden_size)
    return CallDescription(name, shape[:-1].numel(), shape[-1])


def _get_layer_input(layer: Any, input: Tensor, hx: Any = None, mask: Any = None) -> Tensor | None:
    return input if isinstance(input, Tensor) and input.dim() == 3 else None


def _try_layer(layer: Any, input: Tensor, hx: Any = None, mask: Any = None) -> object:
    """For the layers that `python_based=True` builds."""
    if mask is not None or get_active_dropout(layer) or layer.proj_size:
        return "its Python layer has a mask, dropout or proj_size"
    if type(layer).__module__.partition(".")[0] != "torchrl":
        return f"its layer has the class {type(layer).__name__}"
    time_dim = int(layer.batch_first)
    states = [] if hx is None else [hx] if layer.mode == "GRU" else list(hx)
    outputs = try_fused(make_layer_inputs(layer, input.transpose(0, time_dim), states))
    if isinstance(outputs, str):
        return outputs
    state = outputs.final_states[0] if layer.mode == "GRU" else tuple(outputs.final_states)
    return outputs.get_output().transpose(0, time_dim).contiguous(), state


def _describe_layer_call(
    layer: Any, input: Tensor, hx: Any = None, mask: Any = None
) -> CallDescription:
    name = describe_layer(f"TorchRL {layer.mode}", input, layer.hidden_size)
    return CallDescription(name, *(input.shape[:2] if layer.batch_first else input.shape[1::-1]))


_call_module = make_fused_call("TorchRL", _get_module_input, _try_module, _describe_module_call)
_call_layer = make_fused_call("TorchRL", _get_layer_input, _try_layer, _describe_layer_call)
ADAPTER = Adapter(
    library="TorchRL",
    package="torchrl.modules",
    min_version=(0, 13),
    overrides=(
        Override("LSTMModule.forward", ("self", "tensordict"), _call_module),
        Override("GRUModule.forward", ("self", "tensordict"), _call_module),
        Override("LSTM.forward", ("self", "input", "hx", "mask"), _call_layer),
        Override("GRU.forward", ("self", "input", "hx", "mask"), _call_layer),
    ),
)

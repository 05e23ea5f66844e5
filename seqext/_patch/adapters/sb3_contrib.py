"""sb3-contrib's recurrent policies, which call their LSTM once a step if any episode starts."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._modules.layers import try_layer_fast_path
from ..fused_call import try_fused
from ..profiling import CallDescription, describe_layer
from .base import (
    Adapter,
    Override,
    get_active_dropout,
    get_bypass_unsupported_reason,
    make_fused_call,
    make_layer_inputs,
)

type States = tuple[Tensor, Tensor]


# The agent in `RecurrentPPO.train`, if its outputs for padding are known to be unused.
_training_agent: ContextVar[Any] = ContextVar("training_agent", default=None)


def _train(original: Callable[[Any], None], agent: Any) -> None:
    """`RecurrentPPO.train` masks the padding out of every loss. It is about half of a minibatch,
    and the kernels skip it unless a user's policy or buffer class could read those outputs."""
    parts = agent.policy, agent.rollout_buffer
    is_builtin = all(type(part).__module__.startswith("sb3_contrib.") for part in parts)
    extractor = getattr(agent.policy, "mlp_extractor", None)
    is_rowwise = type(extractor).__module__.startswith("stable_baselines3.")
    token = _training_agent.set(agent if is_builtin and is_rowwise else None)
    try:
        original(agent)
    finally:
        _training_agent.reset(token)


def _get_unpadded_lengths(batch_size: int, seq_len: int) -> Tensor | None:
    """Returns the lengths in the current minibatch. The last may include some padding."""
    agent = _training_agent.get()
    starts = getattr(agent and agent.rollout_buffer, "seq_start_indices", None)
    if starts is None or len(starts) != batch_size:
        return None
    end = min(starts[-1] + seq_len, agent.batch_size or agent.n_steps * agent.n_envs)
    return torch.from_numpy(np.diff(starts, append=end)).long()


def _get_input(features: Tensor, lstm_states: States, episode_starts: Tensor, lstm: Any) -> Tensor:
    return features


def _try_process_sequence(
    features: Tensor, lstm_states: States, episode_starts: Tensor, lstm: Any
) -> tuple[Tensor, tuple[Tensor, ...]] | str:
    """`features` and `episode_starts` hold one padded sequence after another."""
    if reason := get_bypass_unsupported_reason(lstm):
        return reason
    if lstm.batch_first or lstm.bidirectional:
        return "its LSTM has batch_first=True or bidirectional=True"
    if get_active_dropout(lstm):
        return "its loop draws the masks for dropout in another order"
    batch_size = lstm_states[0].shape[1]
    input = features.reshape(batch_size, -1, lstm.input_size).transpose(0, 1)
    reset, lengths = None, _get_unpadded_lengths(batch_size, len(input))
    if episode_starts.any():
        reset = episode_starts.bool()
        if not torch.equal(reset.to(episode_starts.dtype), episode_starts):
            return "episode_starts holds values other than 0 and 1"
        reset = reset.reshape(batch_size, -1).T
    is_plain = reset is None and lengths is None  # as most steps of a rollout are
    results = try_layer_fast_path(lstm, input, lstm_states) if is_plain else None
    if results is None:
        inputs = make_layer_inputs(lstm, input, list(lstm_states))
        outputs = try_fused(inputs._replace(reset=reset, lengths=lengths))
        if isinstance(outputs, str):
            return outputs
        results = outputs.get_output(), tuple(outputs.final_states)
    return results[0].transpose(0, 1).flatten(0, 1), results[1]


def _describe_call(
    features: Tensor, lstm_states: States, episode_starts: Tensor, lstm: Any
) -> CallDescription:
    batch_size = lstm_states[0].shape[1]
    layer = describe_layer("sb3-contrib LSTM", features, lstm_states[1].shape[-1])
    return CallDescription(layer, batch_size, episode_starts.numel() // batch_size)


ADAPTER = Adapter(
    library="sb3-contrib",
    package="sb3_contrib",
    min_version=(2, 3),
    overrides=(
        Override(
            "common.recurrent.policies.RecurrentActorCriticPolicy._process_sequence",
            ("features", "lstm_states", "episode_starts", "lstm"),
            make_fused_call("sb3-contrib", _get_input, _try_process_sequence, _describe_call),
        ),
        Override("RecurrentPPO.train", ("self",), _train),
    ),
)

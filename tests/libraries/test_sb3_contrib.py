"""sb3-contrib's `RecurrentPPO` under `enable()`, compared with its own path."""

import zipfile
from unittest import mock

import pytest
import torch
from support import flatten
from torch import nn
from torch.testing import assert_close

import seqext
from seqext._patch.adapters import sb3_contrib as adapter

sb3_contrib = pytest.importorskip("sb3_contrib")
from sb3_contrib.ppo_recurrent import MlpLstmPolicy  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402

pytestmark = pytest.mark.slow


def process_sequence(lstm, episode_starts):
    torch.manual_seed(1)
    batch_size, sizes = len(episode_starts), (lstm.proj_size or lstm.hidden_size, lstm.hidden_size)
    features = torch.randn(episode_starts.numel(), lstm.input_size, requires_grad=True)
    states = [torch.randn(lstm.num_layers, batch_size, size, requires_grad=True) for size in sizes]
    results = flatten(
        MlpLstmPolicy._process_sequence(features, tuple(states), episode_starts.flatten(), lstm)
    )
    loss = sum((result * torch.randn(result.shape)).sum() for result in results)
    return results, torch.autograd.grad(loss, [features, *states, *lstm.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bias": False}, {"proj_size": 2}])
@pytest.mark.parametrize("reset_rate", [0, 0.4, 1])
@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (3, 7)], ids=str)
def test_process_sequence(shape, reset_rate, options, get_reported_paths):
    lstm, episode_starts = nn.LSTM(3, 5, **options), (torch.rand(shape) < reset_rate).float()
    expected = process_sequence(lstm, episode_starts)
    with seqext.enable():
        assert_close(process_sequence(lstm, episode_starts), expected)
    assert get_reported_paths("sb3-contrib") == ["fused"]


@pytest.mark.parametrize(
    ("options", "start_value", "reason"),
    [({"num_layers": 2, "dropout": 0.5}, 1.0, "dropout"), ({}, 0.5, "other than 0 and 1")],
)
def test_unsupported_call_runs_its_own_loop(options, start_value, reason, get_reported_paths):
    lstm, episode_starts = nn.LSTM(3, 5, **options), torch.eye(3) * start_value
    with torch.backends.mkldnn.flags(enabled=False):
        expected = process_sequence(lstm, episode_starts)
    with seqext.enable():
        assert_close(process_sequence(lstm, episode_starts), expected)
    (path,) = get_reported_paths("sb3-contrib")
    assert path.startswith("sb3-contrib: ") and reason in path


class CenteredPolicy(MlpLstmPolicy):
    """Its loss depends on the outputs for padding."""

    def evaluate_actions(self, *args):
        values, *rest = super().evaluate_actions(*args)
        return values - values.mean(), *rest


def train_agent(policy="MlpLstmPolicy", env_count=1, batch_size=64, **policy_kwargs):
    policy_kwargs |= {"lstm_hidden_size": 16, "optimizer_class": torch.optim.SGD}
    options = {"n_steps": 64, "n_epochs": 2, "learning_rate": 0.1, "seed": 0, "device": "cpu"}
    env = make_vec_env("CartPole-v1", env_count)
    agent = sb3_contrib.RecurrentPPO(
        policy, env, batch_size=batch_size, policy_kwargs=policy_kwargs, **options
    )
    return agent.learn(128 * env_count)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"env_count": 3, "batch_size": 50, "n_lstm_layers": 2},
        {"batch_size": None, "shared_lstm": True, "enable_critic_lstm": False},
        {"policy": CenteredPolicy},
    ],
    ids=lambda options: "-".join(options),
)
def test_learn_gives_the_same_weights(options, get_reported_paths):
    expected = train_agent(**options).policy.state_dict()
    with seqext.enable(), mock.patch.object(adapter, "try_fused", wraps=adapter.try_fused) as spy:
        assert_close(train_agent(**options).policy.state_dict(), expected)
    assert set(get_reported_paths("sb3-contrib")) == {"fused"}
    skips_padding = any(call.args[0].lengths is not None for call in spy.call_args_list)
    assert skips_padding == ("policy" not in options)


def test_saved_agent_stays_sb3s(tmp_path):
    with seqext.enable():
        agent = train_agent()
        agent.save(tmp_path / "agent.zip")
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        assert not any(b"seqext" in archive.read(name) for name in archive.namelist())
    loaded = sb3_contrib.RecurrentPPO.load(tmp_path / "agent.zip")
    assert_close(loaded.policy.state_dict(), agent.policy.state_dict())

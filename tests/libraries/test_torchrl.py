"""TorchRL's recurrent modules under `enable()`, compared with TorchRL's own path."""

import pickle

import pytest
import torch
from support import count_cpu_calls
from torch import nn
from torch.testing import assert_close

import seqext

pytest.importorskip("torchrl")
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import modules
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:LSTM with projections")]
each_module = pytest.mark.parametrize("name", ["LSTMModule", "GRUModule"])
INPUT_SIZE, HIDDEN_SIZE = 3, 5


def make_module(name, **options):
    keys = {"in_key": "input", "out_key": "output", "default_recurrent_mode": True}
    return getattr(modules, name)(INPUT_SIZE, HIDDEN_SIZE, **keys | options).double()


def make_data(module, shape=(4, 9), reset_rate=0.3, has_states=True):
    data = TensorDict(input=torch.randn(*shape, INPUT_SIZE).double(), batch_size=shape)
    data["is_init"] = torch.rand(*shape, 1) < reset_rate
    (layer,) = module.children()
    sizes = layer.proj_size or HIDDEN_SIZE, HIDDEN_SIZE
    for key, size in zip(module.in_keys[1:-1] if has_states else (), sizes, strict=False):
        data[key] = torch.randn(*shape, layer.num_layers * (1 + layer.bidirectional), size).double()
    return data


def make_transitions(module):
    data = make_data(module)
    data["next"] = make_data(module)
    data["next", "reward"] = torch.randn(*data.shape, 1).double()
    data["next", "done"] = data["next", "terminated"] = data["is_init"].roll(-1, 1)
    return data


def run_module(module, data):
    """Returns every entry of the result, and every gradient."""
    data = data.apply(lambda x: x.clone().requires_grad_(x.is_floating_point()))
    leaves = [x for x in data.values() if x.requires_grad] + list(module.parameters())
    torch.manual_seed(1)
    assert module(data) is data
    loss = sum((data[key] * torch.randn(data[key].shape)).sum() for key in module.out_keys)
    return data.to_dict(), torch.autograd.grad(loss, leaves)


@pytest.fixture
def assert_matches_torchrl(get_reported_paths):
    def check(module, data, path="fused"):
        expected = run_module(module, data)
        with seqext.enable():
            assert_close(run_module(module, data), expected)
        assert get_reported_paths("TorchRL")[-1:] == [path] * bool(path)

    return check


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "dropout": 0.4},
        {"num_layers": 2, "bidirectional": True},
        {"bias": False},
        {"python_based": True, "num_layers": 2},
        {"recurrent_backend": "auto"},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("reset_rate", [0, 0.3, 1])
@each_module
def test_arguments(name, reset_rate, options, assert_matches_torchrl):
    module = make_module(name, **options)
    assert_matches_torchrl(module, make_data(module, reset_rate=reset_rate))


@pytest.mark.parametrize("shape", [(11,), (3, 1), (2, 3, 6)], ids=str)
@pytest.mark.parametrize("has_states", [True, False])
@each_module
def test_batch_shapes(name, shape, has_states, assert_matches_torchrl):
    module = make_module(name)
    assert_matches_torchrl(module, make_data(module, shape, has_states=has_states))


def test_projection(assert_matches_torchrl):
    module = make_module("LSTMModule", proj_size=2)
    assert_matches_torchrl(module, make_data(module))


def test_converted_layer(assert_matches_torchrl):
    module = seqext.convert(make_module("GRUModule"))
    assert_matches_torchrl(module, make_data(module))


def test_scan_backend(assert_matches_torchrl):
    module = make_module("GRUModule", recurrent_backend="scan")
    assert_matches_torchrl(module, make_data(module))


@pytest.mark.parametrize("python_based", [False, True])
@each_module
def test_single_step(name, python_based, assert_matches_torchrl):
    module = make_module(name, python_based=python_based, default_recurrent_mode=False)
    with count_cpu_calls() as get_call_count:
        assert_matches_torchrl(module, make_data(module, (4,)), "fused" if python_based else None)
        assert get_call_count() == 1


def test_layer_with_a_hook_runs_torchrls_code(assert_matches_torchrl):
    module = make_module("GRUModule")
    module.gru.register_forward_hook(lambda layer, args, results: (results[0], -results[1]))
    path = "TorchRL: its layer has hooks or a replaced forward"
    assert_matches_torchrl(module, make_data(module), path)


@pytest.mark.parametrize("key", ["input", "is_init", "recurrent_state_c"])
def test_missing_entry_raises_torchrls_error(key):
    module, errors = make_module("LSTMModule"), []
    for switch in (seqext.disable, seqext.enable):
        with switch(), pytest.raises((KeyError, RuntimeError)) as error:
            module(make_data(module).exclude(key))
        errors.append(repr(error.value))
    assert errors[0] == errors[1]


@each_module
def test_gae_under_vmap_equals_gae_without_it(name, get_reported_paths):
    module = make_module(name)
    head = TensorDictModule(nn.Linear(HIDDEN_SIZE, 1).double(), ["output"], ["state_value"])
    critic, data = TensorDictSequential(module, head), make_transitions(module)

    def estimate(**options):
        estimator = GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=False, **options)
        return estimator(data.clone()).select("advantage", "value_target").to_dict()

    expected = estimate(deactivate_vmap=True)
    with seqext.enable():
        assert_close(estimate(), expected)
    assert get_reported_paths("TorchRL") == ["fused"]


@each_module
def test_vmap_over_data_gives_the_gradients_of_a_larger_batch(name):
    module = make_module(name)
    data, weights = make_data(module, (2, 3, 6)), list(module.parameters())
    expected = module(data.clone())["output"]
    with seqext.enable():
        actual = torch.vmap(module)(data.clone())["output"]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), weights) for y in (actual, expected)))


def test_vmap_over_weights_equals_each_module():
    members = [make_module("LSTMModule") for _ in range(3)]
    data, weights = make_data(members[0]), TensorDict.from_modules(*members)
    expected = torch.stack([member(data.clone())["output"] for member in members])

    def run_member(member_weights):
        with member_weights.to_module(members[0]):
            return members[0](data.clone())["output"]

    with seqext.enable(), count_cpu_calls() as get_call_count:
        assert_close(torch.vmap(run_member)(weights), expected)
        assert get_call_count() == len(members)


@pytest.mark.parametrize("python_based", [False, True])
def test_loss_with_target_weights(python_based, get_reported_paths):
    module = make_module("LSTMModule", python_based=python_based)
    head = TensorDictModule(nn.Linear(HIDDEN_SIZE, 2).double(), ["output"], ["action_value"])
    actor = TensorDictSequential(module, head, modules.QValueModule(action_space="categorical"))
    loss, data = DQNLoss(actor, action_space="categorical"), make_transitions(module)
    SoftUpdate(loss, tau=0.5)
    loss.target_value_network_params.data.mul_(0.5)
    data["action"] = torch.randint(2, data.shape)

    def compute_loss():
        value = loss(data.clone())["loss"]
        return value, torch.autograd.grad(value, list(loss.parameters()))

    expected = compute_loss()
    with seqext.enable():
        assert_close(compute_loss(), expected)
    assert get_reported_paths("TorchRL") == ["fused"] * 2


def test_pickle_stays_torchrls():
    with seqext.enable():
        module = make_module("LSTMModule")
        module(make_data(module))
        assert b"seqext" not in pickle.dumps(module)

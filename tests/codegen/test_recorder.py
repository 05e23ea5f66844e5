"""A Layer computes what its step's Python computes at the time of each call."""

import contextvars
import functools
import pickle
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cells_support import layer_of
from support import OpLog, assert_uses_fused_op
from torch.utils.checkpoint import checkpoint

import seqext

GAIN, CONFIG = 0.5, {"gain": 0.5}
CONTEXT, LOCAL = contextvars.ContextVar("gain", default=0.5), threading.local()


def run_loop(layer, x):
    """For one layer of one gate."""
    state, outputs = [x.new_zeros(x.shape[1], layer.hidden_size)] * len(layer.states), []
    for token in x:
        projection = token @ layer.weight_ih_l0.T + layer.bias_ih_l0
        r = state[0] @ layer.weight_hh_l0.T + layer.bias_hh_l0
        state = layer.step((projection,), (r,), state, ())
        outputs.append(state[0])
    return torch.stack(outputs)


def get_results(layer, forward, x):
    output = forward(x)
    return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))


def check(layer, forward=None):
    x = torch.randn(4, 3, 2, dtype=layer.weight_ih_l0.dtype)
    with assert_uses_fused_op():
        actual = get_results(layer, lambda x: (forward or layer)(x)[0], x)
    torch.testing.assert_close(actual, get_results(layer, lambda x: run_loop(layer, x), x))


def make_scaled_layer(get_gain):
    return layer_of(lambda x, r, state, p: ((x[0] + r[0]).tanh() * get_gain(),))(2, 3)


@functools.wraps(torch.tanh)
def get_wrapped_gain():
    return GAIN


def test_context_variable_thread_local_and_wrapped_global(monkeypatch):
    LOCAL.gain = 0.5
    for get_gain, change in (
        (CONTEXT.get, lambda: CONTEXT.set(0.25)),
        (lambda: LOCAL.gain, lambda: setattr(LOCAL, "gain", 0.25)),
        (get_wrapped_gain, lambda: monkeypatch.setitem(globals(), "GAIN", 0.25)),
    ):
        check(layer := make_scaled_layer(get_gain))
        change()
        check(layer)


def test_grad_mode():
    layer, x = make_scaled_layer(lambda: 0.5 + torch.is_grad_enabled()), torch.randn(4, 3, 2)
    check(layer)
    with torch.no_grad(), assert_uses_fused_op():
        torch.testing.assert_close(layer(x)[0], run_loop(layer, x))


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        result = v.tanh()
        ctx.save_for_backward(v, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        v, result = ctx.saved_tensors
        return grad * result / (1 + CONFIG["gain"] * v * v)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, scale, v: v)
    backward = staticmethod(lambda ctx, grad: (None, -grad))


def make_surrogate_layer():
    return layer_of(lambda x, r, state, p: (Surrogate.apply(Reversed.apply(2, x[0] + r[0])),))(2, 3)


def test_function_with_changed_backward_constant_or_apply(monkeypatch):
    check(layer := make_surrogate_layer())
    monkeypatch.setitem(CONFIG, "gain", 4.0)
    check(layer)
    check(layer, lambda x: checkpoint(layer, x, use_reentrant=False))
    monkeypatch.setattr(Surrogate, "apply", torch.sigmoid)
    check(layer)


@pytest.mark.parametrize("has_function", [False, True])
def test_double_backward_uses_the_constants_of_forward(has_function, monkeypatch):
    layer = make_surrogate_layer() if has_function else make_scaled_layer(lambda: CONFIG["gain"])
    x, results = torch.randn(4, 3, 2, requires_grad=True), []
    for forward, later_gain in ((lambda x: run_loop(layer, x), 0.5), (lambda x: layer(x)[0], 3.0)):
        output = forward(x)
        monkeypatch.setitem(CONFIG, "gain", later_gain)
        (grad,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), list(layer.parameters())))
    torch.testing.assert_close(*results)


def test_subnormal_constant_runs_the_python_loop():
    layer = layer_of(lambda x, r, state, p: ((0 * (x[0] + r[0]) + 1e-38).log(),))(2, 3)
    with pytest.warns(UserWarning, match="subnormal number 1e-38"), OpLog() as log:
        output = layer(torch.randn(4, 3, 2))[0]
    assert not log.names
    torch.testing.assert_close(output, torch.full_like(output, 1e-38).log())


def test_state_without_a_gradient_gives_no_nan():
    def step(x, r, state, p):
        h = (x[0] + r[0]).tanh()
        return h, h.relu().sqrt() + h.relu().log() * h

    check(layer_of(step, states=2)(2, 3))


def test_cast_to_float32_rounds_in_float64():
    layer = layer_of(lambda x, r, state, p: ((x[0] + r[0]).float().double(),))(
        2, 3, dtype=torch.double
    )
    with assert_uses_fused_op():
        output = layer(torch.randn(4, 3, 2, dtype=torch.float64))[0]
    assert torch.equal(output, output.float().double())


class Leaky(seqext.Layer):
    def __init__(self, *args, dt=0.1):
        super().__init__(*args)
        self.dt = dt

    def step(self, x, r, state, p):
        return (state[0] + self.dt * ((x[0] + r[0]).tanh() - state[0]),)


class Learned(Leaky):
    def __init__(self, *args):
        super().__init__(*args)
        self.log_gain = torch.nn.Parameter(torch.tensor(-0.5))

    def step(self, x, r, state, p):
        return (super().step(x, r, state, p)[0] * self.log_gain.exp(),)


def test_instance_method_with_attribute_or_learned_scalar():
    for layer in (Leaky(2, 3), Leaky(2, 3, dt=0.7), Learned(2, 3), Learned(2, 3).double()):
        check(layer)
    layer, x = Leaky(2, 3, dt=0.3), torch.randn(4, 3, 2)
    frozen = pickle.loads(pickle.dumps(seqext.freeze(layer)))
    assert not any(map(torch.numel, frozen.parameters()))
    torch.testing.assert_close(frozen(x), layer(x))


def test_constants_keep_their_precision_in_16_bits():
    layer = layer_of(lambda x, r, state, p: ((0 * (x[0] + r[0]) + 1.001 - 1.0) * 1e3,))(2, 3)
    x = torch.randn(4, 3, 2)
    with assert_uses_fused_op(), torch.autocast("cpu", torch.bfloat16):
        output = layer(x)[0]
    assert torch.equal(output, torch.ones_like(output, dtype=torch.bfloat16))
    assert torch.equal(layer.bfloat16()(x.bfloat16())[0], output)


def test_transforms_with_a_learned_scalar_or_a_function():
    layer, x = Learned(2, 3), torch.randn(4, 3, 2)
    parameters = dict(layer.named_parameters())
    run = torch.func.functional_call
    actual = torch.func.grad(lambda p: run(layer, p, x)[0].square().sum())(parameters)
    expected = get_results(layer, lambda x: run_loop(layer, x), x)[1]
    torch.testing.assert_close(tuple(actual.values()), expected)

    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda v: v.tanh())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    layer = layer_of(lambda x, r, state, p: (Doubled.apply(x[0] + r[0]),))(2, 3)
    actual = torch.func.grad(lambda x: layer(x)[0].sum())(x)
    torch.testing.assert_close(actual, torch.func.grad(lambda x: run_loop(layer, x).sum())(x))


def test_fullgraph_with_a_function_a_dict_and_super(monkeypatch):
    class Spiking(Leaky):
        def step(self, x, r, state, p):
            (h,) = super().step(x, r, state, p)
            return (Surrogate.apply(h) * CONFIG["gain"] if self.fires else h,)

    torch.compiler.reset()
    x = torch.randn(4, 3, 2)
    for layer in (Spiking(2, 3), Spiking(2, 3, dt=0.6)):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        for gain, layer.fires in ((0.5, True), (0.25, True), (2.0, True), (2.0, False)):
            monkeypatch.setitem(CONFIG, "gain", gain)
            actual = get_results(layer, lambda x, f=compiled: f(x)[0], x)
            expected = get_results(layer, functools.partial(run_loop, layer), x)
            torch.testing.assert_close(actual, expected)
    layer = Learned(2, 3)
    check(layer, torch.compile(layer, backend="aot_eager"))


def test_threads_record_under_anomaly_mode():
    def construct(gain):
        settings = types.SimpleNamespace(gain=gain)
        return make_scaled_layer(lambda: settings.gain)

    with torch.autograd.set_detect_anomaly(True), ThreadPoolExecutor(4) as pool:
        layers = list(pool.map(construct, [0.1, 0.2, 0.3, 0.4] * 2))
        assert torch.is_anomaly_check_nan_enabled()
    check(layers[-1])


@pytest.mark.slow
def test_construction_during_an_import(tmp_path):
    (tmp_path / "model.py").write_text("""
import seqext
GAIN = 0.5
class Mine(seqext.Layer):
    @staticmethod
    def step(x, r, state):
        import model
        return (x[0] * model.GAIN,)
layer = Mine(2, 3)
""")
    program = f"import sys; sys.path.append({str(tmp_path)!r}); import model"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)

"""Compiling at first use: the cache, and that no change to a step is served by old code."""

import os
import subprocess
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from cells_support import SHIPPED, get_compiled_cell, layer_of, run_reference_loop
from support import OpLog, assert_uses_fused_op

import seqext
from seqext._codegen import cache as cache_module

PROGRAM = """
import sys, torch, seqext

class Mine(seqext.Layer):
    step = staticmethod(lambda x, r, state: ((x[0] + r[0]).tanh(),))

layer, theirs, x = Mine(2, 3), torch.nn.RNN(2, 3), torch.randn(4, 5, 2)
theirs.load_state_dict(layer.state_dict())
assert type(layer(x)[0].grad_fn).__name__ == "FusedBackward"
assert torch.allclose(layer(x)[0], theirs(x)[0], atol=1e-6)
print("sympy" in sys.modules or "torch._dynamo" in sys.modules)
"""
SCALE, SETTINGS = 0.5, {"scale": 0.5}


def new_class():
    return layer_of(lambda x, r, state, p: ((x[0] + r[0]).tanh(),))


def check(layer):
    x = torch.randn(4, 3, layer.input_size)
    with assert_uses_fused_op():
        output = layer(x)[0]
    torch.testing.assert_close(output, run_reference_loop(layer, x)[0])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQEXT_CACHE_DIR", str(tmp_path))
    return tmp_path / "cells"


@pytest.mark.slow
def test_cache_is_shared_between_processes_and_rebuilds_corrupt_entries(cache):
    def run(count, **variables):
        command, environment = (
            [sys.executable, "-W", "error", "-c", PROGRAM],
            os.environ | variables,
        )
        started = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(count)
        ]
        outputs = [process.communicate()[0].strip() for process in started]
        assert [process.returncode for process in started] == [0] * count
        return outputs

    run(2)
    assert run(1, CXX="no-such-compiler") == [b"False"]  # and nothing slow was imported
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:5000])
    run(1)
    run(1, CXX="no-such-compiler")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_cache_is_private_and_holds_none_of_the_users_names(cache):
    cell_type = type('x"; #error', (new_class(),), {"states": ("secret",)})
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
        check(cell_type(2, 3))
    texts = get_compiled_cell(cell_type).source, str(run.call_args.args)
    assert not any(word in text for word in ("error", "secret") for text in texts)
    assert cache.stat().st_mode & 0o777 == 0o700
    assert len(list(cache.iterdir())) == 1

    cache.chmod(0o777)
    with (
        mock.patch.object(subprocess, "run", wraps=subprocess.run) as run,
        pytest.warns(UserWarning, match="yours alone"),
    ):
        check(new_class()(2, 3))
    assert run.called  # the entry that was there went unused


@pytest.mark.parametrize("compiler", ["no-such-compiler", f'"{sys.executable}" -c "exit(1)"'])
def test_without_a_compiler(compiler, cache, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cache_module, "_warnings", set())
    x = torch.randn(4, 3, 2)
    with pytest.warns(UserWarning, match="Python loop.*Set CXX") as caught, OpLog() as log:
        for layer in (new_class()(2, 3), new_class()(2, 3)):
            torch.testing.assert_close(layer(x)[0], run_reference_loop(layer, x)[0])
    assert (len(caught), log.names) == (1, [])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for cell_type in SHIPPED:
            check(cell_type(2, 3))


def scaled(value):
    return value * SCALE


def test_changed_constant_is_seen_at_the_next_call(monkeypatch):
    scale, config, tensor, values = 0.5, types.SimpleNamespace(scale=0.5), torch.tensor(0.5), [0.5]

    def set_local():
        nonlocal scale
        scale = 0.25

    class Attribute(seqext.Layer):
        scale = 0.5

        @classmethod
        def step(cls, x, r, state):
            return (x[0] * cls.scale,)

    def default(x, r, state, p, *, scale=0.5):
        return (x[0] * scale,)

    replaced = layer_of(lambda x, r, state, p: (x[0] * 0.5,))
    quarter = staticmethod(lambda x, r, state, p: (x[0] * 0.25,))
    module = sys.modules[__name__]
    changes = {
        lambda x, r, state, p: (x[0] * scale,): set_local,
        lambda x, r, state, p: (scaled(x[0]),): lambda: monkeypatch.setattr(module, "SCALE", 0.25),
        lambda x, r, state, p: (x[0] * config.scale,): lambda: setattr(config, "scale", 0.25),
        lambda x, r, state, p: (x[0] * SETTINGS["scale"],): lambda: monkeypatch.setitem(
            SETTINGS, "scale", 0.25
        ),
        lambda x, r, state, p: (x[0] * tensor,): lambda: tensor.data.fill_(0.25),
        lambda x, r, state, p: (x[0] * sum(values),): lambda: values.append(-0.25),
        default: lambda: default.__kwdefaults__.update(scale=0.25),
    }
    changes = {layer_of(step): change for step, change in changes.items()}
    changes[Attribute] = lambda: setattr(Attribute, "scale", 0.25)
    changes[replaced] = lambda: setattr(replaced, "step", quarter)
    for cell_type, change in changes.items():
        layer, x = cell_type(2, 3), torch.randn(4, 3, 2)
        with assert_uses_fused_op():
            before = layer(x)[0]
        change()
        with assert_uses_fused_op():
            torch.testing.assert_close(layer(x)[0], before / 2)


def test_new_value_of_a_constant_compiles_nothing(cache):
    scale = 0.5
    layer = layer_of(lambda x, r, state, p: ((x[0] + r[0] * scale).tanh(),))(2, 3)
    check(layer)
    with mock.patch.object(cache_module, "load") as load:
        for scale in (0.25, 1.0, 0.0, -1e-3):  # noqa: B007
            check(layer)
    assert not load.called


def test_entry_that_does_not_load_is_rebuilt(cache):
    check(new_class()(2, 3))
    (entry,) = cache.iterdir()
    name, contents = entry.stem.partition("-")[0], b"not a library"
    entry.unlink()
    invalid = cache / f"{name}-{cache_module._hash(contents)}{entry.suffix}"
    invalid.write_bytes(contents)
    check(new_class()(2, 3))
    assert not invalid.exists() and len(list(cache.iterdir())) == 1


def test_least_recently_used_entries_are_evicted(cache, monkeypatch):
    cache.mkdir(0o700)
    monkeypatch.setattr(cache_module, "MAX_CACHE_BYTES", 250)
    entries = [cache / f"{i}-0{cache_module.HOST.suffix}" for i in range(4)]
    for seconds, entry in enumerate(entries):
        entry.write_bytes(bytes(100))
        os.utime(entry, (seconds, seconds))
    check(new_class()(2, 3))
    assert [entry.exists() for entry in entries] == [False, False, True, True]


def test_step_that_stops_reading_r_is_an_error():
    reads = True
    layer = layer_of(lambda x, r, state, p: (x[0] + r[0] if reads else x[0],))(2, 3)
    reads = False
    with pytest.raises(ValueError, match="no longer reads r"):
        layer.to("meta")(torch.empty(4, 3, 2, device="meta"))


def test_first_use_inside_any_mode():
    x = torch.randn(4, 3, 2)
    for mode in (torch.inference_mode, torch.autograd.set_detect_anomaly):
        with mode(True):
            check(new_class()(2, 3))
    layer = new_class()(2, 3).double()
    actual = torch.vmap(lambda x: layer(x)[0], 1, 1)(x.double())
    torch.testing.assert_close(actual, run_reference_loop(layer, x.double())[0])

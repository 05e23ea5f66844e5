"""Signals, threads and forks: no exception is lost, and nothing hangs."""

import gc
import os
import signal
import threading

import pytest
import torch
from support import run_python
from torch import nn

import seqext
from seqext._ops import library as op_library

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and fork")


@needs_posix
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, RuntimeError, ValueError, TypeError])
@pytest.mark.parametrize("library", [seqext, nn], ids=["module", "enable"])
def test_exception_from_a_signal_handler_reaches_the_caller(library, error_type):
    """The layer is large enough to read oneDNN's switch, and has no backward to dilute that."""
    module, x = library.GRU(128, 128), torch.randn(4, 48, 128)
    raised = []

    def handle_signal(number, frame):
        raised.append(error_type("from the handler"))
        raise raised[-1]

    previous = signal.signal(signal.SIGALRM, handle_signal)
    gc.disable()  # Python discards what a handler raises inside a collector's callback
    try:
        with seqext.enable(), torch.no_grad():
            module(x)
            for trial in range(300):
                raised.clear()
                with pytest.raises(error_type) as caught:
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 + trial * 1e-6)
                    while not raised:
                        module(x)
                assert caught.value is raised[0]
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("error_type", [RuntimeError, TypeError, AttributeError, IndexError])
@pytest.mark.parametrize("library", [seqext, nn], ids=["module", "enable"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_internal_error_never_becomes_a_fallback(library, error_type, is_packed, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise error_type("internal")

    x = nn.utils.rnn.pack_sequence([torch.ones(2, 3)]) if is_packed else torch.ones(2, 1, 3)
    monkeypatch.setattr(op_library, "_try_run_op", fail_once)
    with seqext.enable(), pytest.raises(error_type, match="internal"):
        library.GRU(3, 4)(x)


@needs_posix
def test_fibers_keep_a_blocked_signal_pending():
    run_python("""
import signal
native.force_plan(native.Plan(1, 1, 2, 4, 2, *[native.Strategy.packed] * 2))
native.force_threads(native.ExecutionMode.serial)
module, x = seqext.GRU(8, 64), torch.randn(5, 2, 8)
module(x)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.raise_signal(signal.SIGTERM)
module(x)
assert native.get_last_execution_mode().name == "serial" and signal.SIGTERM in signal.sigpending()
""")


def test_threads_share_a_module_under_anomaly_mode():
    run_python("""
from concurrent.futures import ThreadPoolExecutor
module = torch.nn.GRU(8, 16)
def train(_):
    for _ in range(150):
        output = module(torch.randn(5, 2, 8))[0]
        assert "Fused" in output.grad_fn.name()
        output.sum().backward()
torch.autograd.set_detect_anomaly(True)
with seqext.enable(), ThreadPoolExecutor(4) as pool:
    list(pool.map(train, range(4)))
""")


def is_enabled():
    return "Fused" in nn.GRU(2, 2)(torch.ones(1, 1, 2))[0].grad_fn.name()


def test_overlapping_enable_blocks_in_two_threads():
    entered, may_exit = threading.Event(), threading.Event()

    def hold_block():
        with seqext.enable():
            entered.set()
            may_exit.wait()

    (thread := threading.Thread(target=hold_block)).start()
    entered.wait()
    with seqext.enable():
        may_exit.set()
        thread.join()
        assert is_enabled()
    assert not is_enabled()


def test_block_undoes_the_calls_inside_it():
    seqext.enable()
    with seqext.disable():
        for switch in (seqext.enable, seqext.disable) * 3:
            switch()
            assert is_enabled() == (switch is seqext.enable)
    assert is_enabled()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to pin threads")
def test_gradient_bits_do_not_depend_on_the_affinity_at_import():
    code = """
import hashlib
torch.manual_seed(0), torch.set_num_threads(2)
module = seqext.LSTM(64, 64)
module(torch.randn(30, 64, 64))[0].square().sum().backward()
print(native.get_last_plan(), hashlib.sha256(module.weight_hh_l0.grad.numpy()).hexdigest())
"""
    pin = "import os; os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\n"
    assert run_python(code, prologue=pin) == run_python(code)

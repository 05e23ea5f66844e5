"""Workers give the same bits together as in turn, and turn to that when threads don't pay."""

import os
import sys

import pytest
import torch
from support import Case, run_python

from seqext._runtime.native import native

BOTH = {"bidirectional": True}


def workers():
    plan = native.get_last_plan()
    return plan.direction_groups * plan.row_groups * plan.threads_per_group


def in_each_manner(run, cores=0):
    actual = []
    for execution_mode in ("parallel", "serial"):
        native.force_threads(native.ExecutionMode[execution_mode], cores)
        actual.append(run())
        assert native.get_last_execution_mode().name == execution_mode
    torch.testing.assert_close(*actual, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["packed", "int16"])
@pytest.mark.parametrize("split", [(2, 1, 1), (1, 3, 1), (1, 1, 3), (2, 2, 2)], ids=str)
def test_serial_and_parallel_are_bitwise_identical(split, strategy):
    native.force_plan(native.Plan(*split, 4, 2, *[native.Strategy[strategy]] * 2))
    for case in [
        Case("LSTM", 50, 70, 11, 5, arguments={"proj_size": 49, **BOTH}),
        Case("GRU", 50, 70, 11, 5, packed=True, arguments=BOTH),
    ]:
        module = case.module()
        in_each_manner(lambda case=case, module=module: case.run_fused(module))


@torch.no_grad()
def test_serial_and_parallel_wavefronts_are_bitwise_identical():
    native.force_plan(None, native.StackPlan(3, 3))
    case = Case("LSTM", 5, 20, 2, 31, arguments={"num_layers": 4})
    module = case.module()
    in_each_manner(lambda: case.apply(module, *case.tensors()))


@pytest.mark.parametrize("threads", [4, 7, 16, 64])
def test_plans_for_many_cores(threads):
    torch.set_num_threads(threads)
    native.force_threads(native.ExecutionMode.serial, threads)
    for case in [
        Case("LSTM", 64, 128, 130, 9, arguments=BOTH),
        Case("GRU", 300, 700, 2, 16),
        Case("GRU", 8, 20, 1100, 30, packed=True),
    ]:
        case.check_against_torch()
        assert min(threads, 16) / 2 <= workers() <= threads
    Case("LSTM", 64, 128, 1, cell=True).check_against_torch()
    assert workers() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_use_torchs_thread_pool():
    run_python("""
torch.set_num_threads(3)
torch.ones(1 << 20).add_(1)
before = set(os.listdir("/proc/self/task"))
native.force_threads(native.ExecutionMode.parallel, 3)
with torch.no_grad():
    seqext.LSTM(64, 128)(torch.randn(50, 96, 64))
assert native.get_last_execution_mode().name == "parallel"
assert set(os.listdir("/proc/self/task")) == before
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_child_uses_threads_and_gives_its_parents_bits():
    run_python("""
import signal
torch.set_num_threads(2)
native.force_threads(native.ExecutionMode.parallel, 2)
module, x = seqext.LSTM(64, 128, 2), torch.randn(50, 4, 64)
def run():
    output = module(x)[0]
    found = torch.autograd.grad(output, module.weight_hh_l0, output.detach())
    return [tensor.detach().numpy().tobytes() for tensor in (output, *found)]
expected = run()
assert native.get_last_execution_mode().name == "parallel"
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(run() != expected or native.get_last_execution_mode().name != "parallel")
assert os.waitpid(child, 0)[1] == 0 and run() == expected
""")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to pin threads")
def test_contention_switches_to_serial_execution():
    run_python("""
torch.set_num_threads(2)
native.force_threads(native.ExecutionMode.automatic, 2)
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
cell, x, execution_modes = seqext.GRUCell(256, 256), torch.randn(1, 256), []
with torch.no_grad():
    for _ in range(2000):
        cell(x)
        execution_modes.append(native.get_last_execution_mode().name)
assert execution_modes[0] == "parallel" and execution_modes.count("serial") > 1000
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forkserver_worker_uses_threads():
    run_python("""
import multiprocessing
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["seqext"])
code = '''
import torch, seqext
torch.set_num_threads(2)
seqext._C.force_threads(seqext._C.ExecutionMode.parallel, 2)
seqext.LSTM(64, 128)(torch.randn(50, 96, 64))
assert seqext._C.get_last_execution_mode().name == "parallel"
'''
with context.Pool(1) as pool:
    pool.apply(exec, [code, {}])
""")

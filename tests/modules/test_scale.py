"""Many processes, threads, calls and steps, and too little memory."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import Case, assert_uses_fused_op, each_module
from torch import nn
from torch.testing import assert_close

import seqext

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_python(*arguments, timeout=600, **variables):
    """Returns what it printed. A hang or a crash fails the test, not the whole run."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="it names the loopback interface")
def test_ddp_and_fsdp2_on_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    printed = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        Path(__file__).parents[1] / "distributed_worker.py",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
        OMP_NUM_THREADS="1",
    )
    assert printed.count("agrees on rank") == 6


@each_module(state=False)
def test_data_parallel(case, device):
    case = Case(**vars(case) | {"device": device})
    module, x = case.module(), case.tensors()[0]
    if device == "cuda" or not torch.cuda.is_available():
        assert_close(nn.DataParallel(module, dim=0 if case.cell else 1)(x), module(x))
    # What it runs on each of several GPUs: a copy whose weights are plain attributes.
    replica = module._replicate_for_data_parallel()
    for name, parameter in module.named_parameters():
        setattr(replica, name, parameter * 1)
    with assert_uses_fused_op():
        values = case.run(module, lambda _, *inputs: case.apply(replica, *inputs))
    assert_close(values, case.run(module), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("cell", [False, True])
def test_one_module_from_many_threads(cell, threads):
    torch.set_num_threads(threads)
    module = Case(input=32, hidden=96, cell=cell).module()
    inputs = [torch.randn(*[3 + i] * (not cell), 1 + 5 * i, 32) for i in range(8)]

    def work(index):
        torch.set_num_threads(threads)
        with torch.set_grad_enabled(index % 16 < 8):
            output = module(inputs[index % 8])[0]
        slopes = torch.autograd.grad(output.sum(), module.parameters()) if index % 16 < 8 else ()
        return output, slopes

    expected = [work(index) for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        for index, values in enumerate(pool.map(work, range(160))):
            assert_close(values, expected[index % 16], rtol=0, atol=0)


PRELUDE = """
import os, resource, threading, torch, seqext

def memory(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) << 10
"""


@linux
def test_memory_is_flat():
    """Over 100,000 calls, failing calls, and threads that come and go."""
    code = """
cell, layer, wide = seqext.LSTMCell(8, 8), seqext.GRU(8, 8), seqext.LSTM(128, 128)
x, many = torch.randn(2, 8), torch.randn(8, 16, 128)
op = torch.ops.seqext.forward.default

def work(rounds):
    for _ in range(rounds):
        with torch.no_grad():
            state = None
            for _ in range(40):
                state = cell(x, state)
                layer(x)
        for _ in range(5):
            cell(x)[0].sum().backward()
            layer(x)[0].sum()
        for _ in range(10):
            try:
                op([torch.empty(64, 64), torch.empty(999)], 0, 0.0)
            except RuntimeError:
                pass
    for _ in range(rounds // 10):
        thread = threading.Thread(target=lambda: wide(many)[0].sum().backward())
        thread.start()
        thread.join()
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            os.sched_yield()  # join returns before the thread has freed its workspace

work(200)
before = memory("VmRSS")
work(1000)
print(memory("VmRSS") - before)
"""
    assert int(run_python("-c", PRELUDE + code, OMP_NUM_THREADS="1")) < 3 << 20


@linux
def test_request_too_large_for_memory_raises():
    code = """
torch.set_num_threads(2)
small, wide, x = seqext.LSTM(1, 64), seqext.LSTM(2048, 2048), torch.ones(1, 1, 1)
expected = small(x.expand(50, 64, 1))[0]
expected.sum().backward()
pending = wide(x.expand(2, 32, 2048))[0].sum()
cap = memory("VmSize") + (40 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
infer = torch.no_grad()(small.forward)  # training would have torch copy the input first
requests = {
    "output": lambda: infer(x.expand(1 << 20, 1 << 10, 1)),
    "saved": lambda: small(x.expand(1000, 64, 1)),
    "lengths": lambda: infer(x.expand(1 << 32, 1, 1), lengths=[1]),
    "workspace": lambda: wide(x.expand(8, 32, 2048)),
    "gradients": pending.backward,
    "beyond 64 bits": lambda: infer(x.expand(1 << 31, 1 << 31, 1)),
}
for name, request in requests.items():
    try:
        request()
    except torch.OutOfMemoryError as error:
        assert "memory" in str(error), error
    else:
        assert name == "workspace", name  # a plan may need none
assert torch.equal(small(x.expand(50, 64, 1))[0], expected)
"""
    run_python("-c", PRELUDE + code)


@linux
def test_eight_threads_on_two_cores():
    code = """
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
for size, rows in [(512, 1), (64, 64), (4, 300)]:
    module, x = seqext.LSTM(size, size, bidirectional=True), torch.randn(100, rows, size)
    values = []
    for threads in (1, 8, 3):
        torch.set_num_threads(threads)
        output = module(x)[0]
        values.append([output, *torch.autograd.grad(output.mean(), module.parameters())])
        torch.testing.assert_close(values[-1], values[0])
"""
    run_python("-c", PRELUDE + code)


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_100_000_steps(cell_type):
    """The oracle needs only the end, since these weights forget within some hundred steps."""
    case = Case(cell_type, steps=100_000, rows=2, state=False)
    fused_module, exact, x = (
        case.module(),
        case.module(nn).double(),
        case.tensors()[0].requires_grad_(),
    )
    with assert_uses_fused_op():
        actual = fused_module(x)[0][-10:]
    expected = exact(x[-500:].double())[0][-10:].float()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


def test_open_forget_gate_keeps_its_memory_for_100_000_steps():
    module, c0 = seqext.LSTM(1, 5), torch.randn(1, 1, 5, requires_grad=True)
    module.bias_ih_l0.data[:10] = torch.tensor([-200.0] * 5 + [40.0] * 5)
    c_n = module(torch.randn(100_000, 1, 1), (torch.zeros_like(c0), c0))[1][1]
    assert torch.equal(c_n, c0)
    assert torch.equal(torch.autograd.grad(c_n.sum(), c0)[0], torch.ones_like(c0))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_past_32_bits(dim, tmp_path):
    """In a sparse file, so that only the pages in use take memory."""
    case = Case(input=3, rows=3, steps=3, state=False)
    strides = [9, 3, 1]
    strides[dim] = (1 << 31) + 64
    file = torch.from_file(str(tmp_path / "x"), True, 2 * strides[dim] + 27, dtype=torch.float32)
    (tmp_path / "x").unlink()

    def spread(module, x):
        return case.apply(module, Spread.apply(x))

    class Spread(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: file.as_strided(x.shape, strides).copy_(x))
        backward = staticmethod(lambda ctx, grad: grad)

    assert_close(case.run(case.module(), spread), case.run(case.module()))


@linux
@pytest.mark.slow
def test_output_of_more_than_2_to_the_31_elements():
    with open("/proc/meminfo") as lines:
        free = next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable"))
    if free < 6 << 20:
        pytest.skip("needs 6 GiB")
    module, x = seqext.RNN(1, 32).bfloat16(), torch.randn(1030, 1, 1).bfloat16()
    with torch.no_grad():
        output, expected = module(x.expand(-1, 1 << 16, -1))[0], module(x)[0]
    assert output.numel() > 1 << 31
    assert_close(output[:, :: (1 << 16) - 1], expected.expand(-1, 2, -1), rtol=0.02, atol=0.01)

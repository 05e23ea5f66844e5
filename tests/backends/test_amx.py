"""With a mock of AMX, large bfloat16 layers run on torch's ops, and other calls on the kernels."""

import pytest
from support import run_python

MOCK_AMX = """
import torch
capabilities = {**torch.cpu.get_capabilities(), "amx_bf16": %s}
torch.cpu.get_capabilities = lambda: capabilities
"""
PROGRAM = """
import copy

def count_kernel_calls(name, hidden_size=256, batch_size=16, dtype=torch.bfloat16, **call):
    original = getattr(torch.nn, name)(8, hidden_size, batch_first=True)
    x = torch.randn(batch_size, 3, 8)
    expected = original(x)[0]
    module = copy.deepcopy(original).to(dtype)
    before = native.get_call_count(native.Op.forward)
    if not call:
        with seqext.enable(), torch.no_grad():
            module(x.to(dtype))
    seqext.convert(module)
    with torch.no_grad():
        module(x.to(dtype), **call)
    output = module(x.to(dtype), **call)[0]
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=0.03)
    output.mul_(2).sum().backward()
    return native.get_call_count(native.Op.forward) - before

print(
    count_kernel_calls("GRU"),
    count_kernel_calls("RNN"),
    count_kernel_calls("LSTM"),
    count_kernel_calls("GRU", hidden_size=255),
    count_kernel_calls("GRU", batch_size=15),
    count_kernel_calls("GRU", dtype=torch.float32),
    count_kernel_calls("GRU", lengths=[3] * 16),
)
"""


def test_only_large_bfloat16_layers_leave_the_kernels():
    assert run_python(PROGRAM, MOCK_AMX % True).split() == ["0", "0", "0", "3", "3", "3", "2"]


@pytest.mark.slow
def test_every_layer_stays_on_the_kernels_without_amx():
    assert run_python(PROGRAM, MOCK_AMX % False).split() == ["3"] * 6 + ["2"]

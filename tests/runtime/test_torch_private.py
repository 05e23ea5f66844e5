"""A torch that lacks one of the private names costs speed or one feature, and says so."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import seqext
from seqext._runtime.torch_private import NAMES

# torch needs its own names, so each is hidden only while a fresh process imports seqext.
SCRIPT = """
import os, pkgutil, sys, traceback, warnings
from unittest import mock
import torch, torch._subclasses.fake_tensor, torch.utils.flop_counter
from torch import nn

def import_without(name):
    path, _, last = name.rpartition(".")
    if path == "module":
        module = nn.Identity()
        del vars(module)[last]
        with mock.patch.object(nn, "Identity", lambda: module):
            return __import__("seqext")
    owner = pkgutil.resolve_name(path)
    value = getattr(owner, last)
    if last not in vars(owner):  # it is inherited from a class in C, which can't be changed
        resolve = pkgutil.resolve_name
        with mock.patch.object(pkgutil, "resolve_name", lambda n: resolve(n + "_" * (n == name))):
            return __import__("seqext")
    delattr(owner, last)
    seqext = __import__("seqext")
    setattr(owner, last, value)
    return seqext

def check(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seqext = import_without(name)
    assert any(f"has no {name}, so " in str(warning.message) for warning in caught), caught
    for cell_type in ("LSTM", "GRUCell"):
        ours, torch_module = getattr(seqext, cell_type)(3, 5), getattr(nn, cell_type)(3, 5)
        ours.load_state_dict(torch_module.state_dict())
        ours.double(), torch_module.double()
        x = torch.randn(4, 3, dtype=torch.float64)
        for module in (torch_module, ours):
            state = module(x)[1] if cell_type == "LSTM" else module(x)
            result = module(x, state)
            (result[0] if cell_type == "LSTM" else result).sum().backward()
        assert seqext._C.get_last_plan().chunk_steps == (4 if cell_type == "LSTM" else 1)
        for a, b in zip(ours.parameters(), torch_module.parameters()):
            torch.testing.assert_close(a.grad, b.grad)
    if "forward_ad" in name or "functorch" in name:
        torch.testing.assert_close(*(torch.func.jvp(m, (x,), (x,)) for m in (ours, torch_module)))

torch.set_num_threads(1)
for name in sys.argv[1:]:
    if not os.fork():
        try:
            check(name)
            print(name, flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_private_name_has_a_fallback():
    done = subprocess.run([sys.executable, "-c", SCRIPT, *NAMES], capture_output=True, text=True)
    assert done.stdout.split() == list(NAMES), done.stderr


def test_no_other_file_uses_a_private_name():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|^from torch\S* import .*\b_\w", re.MULTILINE)
    sources = Path(seqext.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "torch_private.py"
    ]

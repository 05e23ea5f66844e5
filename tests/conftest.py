import contextlib
import sys

import pytest
import torch
from cuda_support import on_gpu
from emulator import emulating
from hypothesis import HealthCheck, settings
from support import needs_cuda

import seqext
from seqext._runtime.native import native

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items if sys.platform != "linux" else ():
        if item.get_closest_marker("emulated"):
            item.add_marker(pytest.mark.skip("the emulator needs GNU make, g++ and ld"))


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=needs_cuda),
        pytest.param("emulated", marks=[pytest.mark.emulated, pytest.mark.slow]),
    ]
)
def device(request):
    backend = {"cpu": contextlib.nullcontext, "cuda": on_gpu, "emulated": emulating}
    with backend[request.param]():
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=native.list_instruction_sets())
def isa(request):
    native.set_instruction_set(request.param)
    return request.param


@pytest.fixture(autouse=True)
def reset_global_state():
    threads, instruction_set = torch.get_num_threads(), native.get_instruction_set()
    torch.manual_seed(0)
    yield
    seqext.disable()
    native.force_plan(None)
    native.force_threads()
    native.set_instruction_set(instruction_set)
    torch.set_num_threads(threads)

"""What only the emulator can vary: schedules, devices and refusals. And that it catches faults."""

import re
from pathlib import Path

import pytest
import torch
from cuda_support import BOTH, MASKS, PERSISTENT, SEQUENCE, assert_kernel_variant, call_options
from emulator import AMPERE, HOPPER, TURING, emulating
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CELL_TYPES, Case

import seqext
from seqext._cli import suite
from seqext._ops.encoding import KERNEL_VARIANTS, encode_config
from seqext._runtime import cuda_library
from seqext._runtime.native import native

pytestmark = pytest.mark.emulated
SOURCES = Path(__file__).parents[2] / "csrc" / "cuda"


def small_case(variant, packed=True):
    if variant == "single_step":
        return Case("LSTM", 5, 261, 2, cell=True)
    arguments = BOTH | {"layer_norm": variant == "per_step"}
    return Case("LSTM", 5, 37, 5, 4, packed=packed, arguments=arguments)


def run(case):
    return case.run(case.module())


@pytest.mark.parametrize("variant", KERNEL_VARIANTS[1:])
def test_every_schedule_and_a_replay_give_the_same_bits(variant):
    results = []
    for schedule in range(4):
        with (
            emulating(variant, schedule=schedule, replay=schedule == 3),
            assert_kernel_variant(variant),
        ):
            results.append(run(small_case(variant, packed=False)))  # no graph holds lengths
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", ["block", "grid"])
def test_without_tensor_cores(variant, dtype):
    with emulating(variant, tf32=True, **TURING), assert_kernel_variant(variant):
        Case("GRU", 5, 43, 7, dtype=dtype, arguments=BOTH).check_against_torch()


@pytest.mark.parametrize("rows", [13, 29, 60])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", PERSISTENT)
def test_block_groups_with_many_rows(variant, dtype, rows):
    """On two processors teams are wide, and a grid needs several launches."""
    with emulating(variant, processors=2), assert_kernel_variant(variant):
        case = Case("LSTM", 3, 13, rows, 3, packed=True, dtype=dtype, arguments=BOTH)
        case.check_against_torch()


@pytest.mark.parametrize(
    "variant, device",
    [("cluster", {"refuse": True}), ("grid", {"refuse": True}), ("cluster", AMPERE)],
    ids=str,
)
def test_general_path_takes_over(variant, device):
    with emulating(variant, **device), assert_kernel_variant("per_step"):
        small_case(variant).check_against_reference()


H100 = {**HOPPER, "processors": 132}


# Architecture, processors, KB of shared memory; then a letter for each row of gpu_workloads.csv,
# the first of its variant's name, in float32 with TF32 allowed: forward, and backward.
VARIANT_OF_EACH_ROW = {
    "T4": (75, 40, 64, "gppppppppppppppppp", "gppppppppppppppppp"),
    "A100": (80, 108, 163, "ggggppgggbggggppgp", "gggggpggpbggggppgp"),
    "RTX 3060": (86, 28, 99, "ggpppppppppppppppp", "ggpppppppppppppppp"),
    "RTX 4090": (89, 128, 99, "ggggppggggggpgppgp", "gggggpggggggpgppgp"),
    "H100": (90, 132, 227, "ccggggggcbcgggppgg", "ccgggpggcbgggcppgp"),
    "RTX 5090": (120, 170, 99, "ccggppgggcggpgppgp", "ccgggpgcgcggpgppgp"),
}


@pytest.mark.parametrize("name", VARIANT_OF_EACH_ROW)
def test_plans_for_real_models(name):
    architecture, processors, kilobytes, *expected = VARIANT_OF_EACH_ROW[name]
    actual = ["", ""]
    with emulating(architecture=architecture, processors=processors, shared_bytes=kilobytes << 10):
        for row, w, _ in suite.read_rows(suite.ROWS, torch.float32, "meta"):
            mode = encode_config(w.build(seqext)._get_config()) | native.FLAGS["tf32"]
            shape = 4, w.input, w.hidden, w.batch, 1 if w.is_cell else w.steps
            passes = mode, mode | native.FLAGS["weight_grad"]
            variants = [
                KERNEL_VARIANTS[cuda_library.get_library().seqext_get_kernel_variant(m, *shape)]
                for m in passes
            ]
            print(name, row, *variants)
            actual = [
                letters + variant[0] for letters, variant in zip(actual, variants, strict=True)
            ]
    assert actual == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell_type, hidden, rows, dtype, variant",
    [
        ("LSTM", 64, 140, torch.bfloat16, "block"),
        ("LSTM", 256, 16, torch.bfloat16, "cluster"),
        ("LSTM", 512, 64, torch.bfloat16, "grid"),
        ("GRU", 1024, 4, torch.float32, "grid"),
    ],
    ids=str,
)
def test_full_size_on_an_h100(cell_type, hidden, rows, dtype, variant):
    with emulating(**H100), assert_kernel_variant(variant):
        Case(cell_type, 8, hidden, rows, 4, dtype=dtype).check_against_torch()


@settings(max_examples=150)
@given(data=st.data())
def test_random_case(data):
    def between(low, high):
        return data.draw(st.integers(low, high))

    def one_of(choices):
        return data.draw(st.sampled_from(choices))

    variant, rows, steps = one_of(SEQUENCE), between(1, 20), between(2, 5)
    case = Case(one_of(CELL_TYPES), between(1, 40), between(9, 50), rows, steps)
    case.state, case.strided = one_of([False, True]), one_of([False, True])
    options = BOTH | MASKS | {"bias": False}
    case.arguments = {name: value for name, value in options.items() if between(0, 1)}
    case.call = {name: value for name, value in call_options(steps, rows).items() if between(0, 1)}
    device = {"processors": between(4, 8), "schedule": between(0, 99)}
    with emulating(variant, **device), assert_kernel_variant(variant):
        case.check_against_reference()


def barriers():
    return [
        f"{source.name}:{number}"
        for source in sorted([*SOURCES.glob("*.cu"), *SOURCES.glob("*.h")])
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if re.search(r"__syncthreads\(\);", line)
    ]


@pytest.mark.parametrize("barrier", barriers())
def test_dropped_barrier_is_caught(barrier):
    variants = {"single_step.cu": ["single_step"], "per_step.h": ["per_step"]}
    with pytest.raises(RuntimeError, match=r"race in (shared|global) memory"):
        for variant in variants.get(barrier.split(":")[0], PERSISTENT):
            with emulating(variant, tf32=True, dropped=barrier.encode()):
                run(small_case(variant))


@pytest.mark.parametrize("fault", [{"short_shared": 80}, {"short_global": 1}], ids=str)
@pytest.mark.parametrize("variant", ["single_step", *PERSISTENT])
def test_index_out_of_bounds_is_caught(variant, fault):
    """With memory a little short, the last indices fall outside it."""
    case = Case("LSTM", 5, 256, 2, cell=True) if variant == "single_step" else Case("LSTM", 5, 32)
    with emulating(variant, **fault), pytest.raises(RuntimeError, match="out of bounds"):
        case.run(case.module())

"""What users stored in each format version opens with the same numbers.

Version 1 was written by commit 26579a1 under torch 2.10, and version 2 by commit 4a1525f under
torch 2.11. Version 3, which changed only frozen int16 weights, was written by release 0.2.0 under
torch 2.11, and its int8 weights, `checkpoint_steps` and `frozen.exported` under torch 2.16. No file
may be written again.
"""

import io
import pkgutil
from pathlib import Path

import pytest
import stored_classes
import torch
from support import OpLog, flatten

import seqext

STORED = {
    version: torch.load(Path(__file__).parents[1] / "data" / f"stored_{version}.pt")
    for version in ("v1", "v2", "v3", "v3_int8", "v3_export")
}


def parametrize_records(section):
    records = [
        pytest.param(record, id=f"{version}: {name}")
        for version, stored in STORED.items()
        for name, record in stored[section].items()
    ]
    return pytest.mark.parametrize("record", records)


def as_file(data):
    return io.BytesIO(data.numpy().tobytes())


def assert_same_numbers(module, record):
    with OpLog() as log:
        results = flatten(module(record["input"]))
    assert log.names
    # Quantizing turns a last bit of difference between CPUs into one step of 2^-15 or 2^-7.
    bounds = {torch.int16: 1e-4, torch.int8: 2e-3}
    bound = max((bounds.get(buffer.dtype, 2e-6) for buffer in module.buffers()), default=2e-6)
    torch.testing.assert_close(results, record["results"], rtol=0, atol=bound)


def build_module(record):
    class_name, sizes, arguments = record["recipe"]
    module_class = getattr(stored_classes, class_name, None) or getattr(seqext, class_name)
    module = seqext.convert(module_class(*sizes, **arguments).eval())
    return (
        seqext.freeze(module, record["form"])
        if record["form"] in ("float32", "int16", "int8")
        else module
    )


@parametrize_records("modules")
def test_pickle(record):
    module = torch.load(as_file(record["pickle"]), weights_only=False)
    assert_same_numbers(module, record)
    for option, value in record["recipe"][2].items():
        assert option == "nonlinearity" or f"{option}={value}" in repr(module)
    torch.save(module, again := io.BytesIO())
    assert_same_numbers(torch.load(io.BytesIO(again.getvalue()), weights_only=False), record)


@parametrize_records("modules")
def test_pickle_opens_with_weights_only(record):
    names = torch.serialization.get_unsafe_globals_in_checkpoint(as_file(record["pickle"]))
    assert any(name.startswith(("seqext._", "stored_classes.")) for name in names)
    allowed = [pkgutil.resolve_name(name) for name in names]
    if stored_classes.ResidualGRU in allowed:  # a subclass is allowed as the class that it became
        allowed[allowed.index(stored_classes.ResidualGRU)] = type(build_module(record))
    with torch.serialization.safe_globals(allowed):
        assert_same_numbers(torch.load(as_file(record["pickle"]), weights_only=True), record)


@parametrize_records("modules")
def test_state_dict(record):
    module = build_module(record)
    module.load_state_dict(record["state_dict"])
    assert_same_numbers(module, record)


@parametrize_records("programs")
def test_exported_program(record):
    if torch.__version__ < record.get("min_torch", "2.11"):
        pytest.skip("torch.export doesn't promise to load the program of a newer torch")
    module = torch.export.load(as_file(record["program"])).module()
    assert_same_numbers(module, record)
    if "d_input" in record:
        x = record["input"].clone().requires_grad_()
        module(x)[0].square().sum().backward()
        torch.testing.assert_close(x.grad, record["d_input"])

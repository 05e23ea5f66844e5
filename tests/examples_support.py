"""Runs an example's main() in this process, and reads the table that it prints."""

import contextlib
import io
import re
import struct
import sys
import wave
from unittest import mock


def run(example, *arguments):
    with (
        mock.patch.object(sys, "argv", [example.__file__, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        example.main()
    return printed.getvalue()


def figures(printed):
    """The numbers in each row of the table, by the row's name."""
    rows = (re.split(r"  +", line) for line in printed.splitlines())
    number = re.compile(r"\d+(\.\d+)?(e[-+]\d+)?")
    return {
        name: [float(number.match(cell)[0]) for cell in cells]
        for name, *cells in rows
        if cells and all(map(number.match, cells))
    }


def idx_bytes(tensor):
    header = struct.pack(f">{1 + tensor.dim()}I", 0x800 + tensor.dim(), *tensor.shape)
    return header + tensor.byte().numpy().tobytes()


def wav_bytes(samples, rate=16000, channels=1):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.short().numpy().tobytes())
    return buffer.getvalue()

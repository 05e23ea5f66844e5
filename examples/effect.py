"""Learn an overdrive pedal with a small LSTM, export it as a C library, and run that on a WAV file.

Default: synthetic plucked notes. It needs a C compiler, `cc` or the one in CC.
"""

import itertools
import math
import os
import shlex
import subprocess
import sys
import wave
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

import seqext
from common import libraries, options, print_table, train

RATE, HIDDEN, BATCH = 16000, 16, 32
CLIP, WARM_UP = 256, 32  # samples in a training clip, and those of them that aren't scored

State = tuple[Tensor, Tensor]


class Effect(nn.Module):
    def __init__(self, library: ModuleType) -> None:
        super().__init__()
        self.lstm, self.head = library.LSTM(1, HIDDEN), nn.Linear(HIDDEN, 1)

    def forward(self, samples: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """`samples` is (time, batch, 1)."""
        features, state = self.lstm(4 * samples, state)
        return self.head(features), state

    def step(self, sample: Tensor, state: State) -> tuple[Tensor, State]:
        output, state = self(sample[None], state)
        return output[0], state


def synthesize_notes(sample_count: int, note_count: int) -> Tensor:
    """Returns (sample_count, note_count, 1): decaying harmonics, at random pitches and levels."""
    time, harmonics = torch.arange(sample_count)[:, None, None] / RATE, torch.arange(1, 7)
    pitch, level = 82 * 2 ** (3 * torch.rand(note_count, 1)), 0.4 * torch.rand(note_count, 1)
    phase = 2 * math.pi * (pitch * harmonics * time + torch.rand(note_count, len(harmonics)))
    return (level / harmonics * phase.sin() * torch.exp(-2 * harmonics * time)).sum(2, True)


def apply_overdrive(samples: Tensor) -> Tensor:
    """The effect to learn: an asymmetric clipper with feedback, into a low-pass tone control."""

    def step(sample: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        clipped = torch.tanh(8 * sample - 2 * level + 0.3) - math.tanh(0.3)
        level = torch.lerp(level, 0.5 * clipped, 0.4)
        return level, level

    return seqext.unroll(step, samples, torch.zeros_like(samples[0]))[0]


def compute_error_ratio(output: Tensor, target: Tensor) -> Tensor:
    """The error's energy over the signal's."""
    return (output - target)[WARM_UP:].square().sum() / target[WARM_UP:].square().sum()


def write_wav(samples: Tensor, path: Path) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).round().short().numpy().tobytes())


def build_program(model: Effect, directory: Path) -> Path:
    """Exports the model, and links effect.c with it."""
    state = torch.zeros(1, 1, HIDDEN), torch.zeros(1, 1, HIDDEN)
    seqext.compile_step(model.step, torch.zeros(1, 1), state).export_library(directory, "overdrive")
    program, source = directory.absolute() / "effect", Path(__file__).with_name("effect.c")
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", f"-I{directory}", str(source)]
    subprocess.run(
        [*command, program.with_name("liboverdrive.a"), "-lm", "-o", program], check=True
    )
    return program


def main() -> None:
    parser = options(__doc__, steps=1500, out="effect.wav")
    parser.add_argument("--data", type=Path, help="a 16-bit WAV file to run the effect on")
    parser.add_argument("--library", type=Path, default="overdrive", help="directory to export to")
    args = parser.parse_args()
    torch.manual_seed(0)
    riff, clips = synthesize_notes(RATE // 2, 8), synthesize_notes(CLIP, 64 * BATCH)
    pairs = list(zip(clips.split(BATCH, 1), apply_overdrive(clips).split(BATCH, 1), strict=True))
    target = apply_overdrive(riff)
    gain = (riff * target).sum() / riff.square().sum()
    rows, models = [["best gain", f"{compute_error_ratio(gain * riff, target):.5f}", ""]], {}
    for name, library in libraries(args):
        model = models[name] = Effect(library)
        losses = (compute_error_ratio(model(x)[0], y) for x, y in itertools.cycle(pairs))
        seconds = train(model, losses, args.steps, name, rate=0.02, max_norm=1.0)
        with torch.no_grad():
            error = compute_error_ratio(model(riff)[0], target)
        rows.append([name, f"{error:.5f}", f"{seconds:.1f} s"])
    print_table(["model", "held-out error-to-signal ratio", "training"], rows)

    program = build_program(models["seqext"], args.library)
    if not args.data:
        write_wav(riff.transpose(0, 1).flatten(), args.library / "notes.wav")
    command = [program, args.data or args.library / "notes.wav", args.out]
    if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(process.stderr.strip())
    print(f"\nWrote {args.out} with {program}")


if __name__ == "__main__":
    main()

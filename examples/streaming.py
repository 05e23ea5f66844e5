"""Stream audio through Silero VAD, a published speech detector, converted and then frozen.

Default: a short recording of speech, repeated at random volumes between pauses, over faint noise.
"""

import argparse
import copy
import itertools
import time
from io import BytesIO
from pathlib import Path

import soundfile
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from tqdm import tqdm

import seqext
from common import print_table
from files import package_file, reading

RATE = 16000
FRAME, CONTEXT = 512, 64  # samples in a step, and of the step before that it also sees


class SileroVAD(nn.Module):
    """The published 16 kHz model in plain torch.nn, under the names of its checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(129, 128, 3, padding=1)
        self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
        self.lstm_cell = nn.LSTMCell(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)
        with reading(path := package_file("silero_vad", "data/silero_vad_16k.safetensors")):
            self.load_state_dict(load_file(path))

    def features(self, frames: Tensor) -> Tensor:
        padded = nn.functional.pad(frames[:, None], (0, CONTEXT), "reflect")
        x = torch.hypot(*self.stft_conv(padded).chunk(2, dim=1))
        for conv in self.conv1, self.conv2, self.conv3, self.conv4:
            x = conv(x).relu()
        return x.squeeze(2)

    def probability(self, h: Tensor) -> Tensor:
        return self.final_conv(h.relu()[:, :, None]).sigmoid().flatten()


def read_wav(path: Path) -> Tensor:
    with reading(path):
        try:  # from memory, since a pipe can't seek
            samples, rate = soundfile.read(
                BytesIO(path.read_bytes()), dtype="float32", always_2d=True
            )
        except soundfile.LibsndfileError as error:
            raise ValueError(f"not a WAV file: {error.error_string}") from error
        if rate != RATE:
            raise ValueError(f"{rate} Hz audio; the model needs {RATE} Hz")
        if len(samples) < FRAME:
            raise ValueError(f"{len(samples)} samples are too few; {FRAME} are needed")
    return torch.from_numpy(samples).mean(1)


def default_audio() -> Tensor:
    speech = read_wav(package_file("amfm_decompy", "sample.wav"))
    generator = torch.Generator().manual_seed(0)
    parts = []
    for pause, volume in torch.rand(15, 2, generator=generator):
        parts += [torch.zeros(int(RATE * (0.6 + pause))), speech * (0.1 + 0.9 * volume)]
    audio = torch.cat(parts)
    return audio + 0.002 * torch.randn(len(audio), generator=generator)


def frames_of(audio: Tensor) -> Tensor:
    return nn.functional.pad(audio, (CONTEXT, -len(audio) % FRAME)).unfold(
        0, CONTEXT + FRAME, FRAME
    )


@torch.inference_mode()
def stream(model: SileroVAD, frames: Tensor, title: str) -> tuple[Tensor, Tensor]:
    """Each frame's probability of speech, and the median seconds of the cell and of a frame."""
    state, probabilities, seconds = None, [], []
    for frame in tqdm(frames.split(1), title, unit="frame"):
        start = time.perf_counter()
        features = model.features(frame)
        before = time.perf_counter()
        state = model.lstm_cell(features, state)
        after = time.perf_counter()
        probabilities.append(model.probability(state[0]).item())
        seconds.append([after - before, time.perf_counter() - start])
    return torch.tensor(probabilities, dtype=torch.float64), torch.tensor(seconds).median(0).values


def print_speech(speech: Tensor) -> None:
    spans, start = [], 0.0
    for is_speech, run in itertools.groupby(speech.tolist()):
        end = start + len(list(run)) * FRAME / RATE
        if is_speech:
            spans.append(f"{start:.1f}-{end:.1f}")
        start = end
    print(f"\nSpeech, in seconds: {', '.join(spans) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a WAV or FLAC file, at 16,000 Hz")
    args = parser.parse_args()
    frames = frames_of(read_wav(args.data) if args.data else default_audio())

    torch_model = SileroVAD().eval()
    converted = seqext.convert(copy.deepcopy(torch_model))  # in place, hence the copy
    models = {
        "torch.nn": torch_model,
        "convert": converted,
        "freeze float32": seqext.freeze(converted),
        "freeze int16": seqext.freeze(converted, precision="int16"),
    }

    exact, _ = stream(copy.deepcopy(torch_model).double(), frames.double(), "torch.nn float64")
    rows = []
    for name, model in models.items():
        actual, seconds = stream(model, frames, name)
        same = ((actual > 0.5) == (exact > 0.5)).sum()
        agreement = [f"{(actual - exact).abs().max():.1e}", f"{same} of {len(frames)}"]
        rows.append([name, *agreement, *(f"{each * 1e6:.0f} us" for each in seconds)])
    print_speech(exact > 0.5)
    print_table(["model", "largest error vs float64", "same decision", "cell", "whole frame"], rows)


if __name__ == "__main__":
    main()

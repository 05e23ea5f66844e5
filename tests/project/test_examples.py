"""Each example runs briefly, on the kernels, and learns as it does on torch.nn."""

import gzip
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from examples_support import figures, idx_bytes, run, wav_bytes
from music21 import converter
from support import OpLog, import_onnxruntime
from torch import nn

import characters
import common
import effect
import forecast
import images
import melody
import sentences
import seqext
import streaming
from files import package_file

PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_fused(example, *arguments):
    with OpLog() as log:
        printed = run(example, *arguments)
    assert {"forward", "backward"} <= set(log.names)
    return printed


def test_forecast():
    run_fused(forecast, "--steps", 1, "--no-compare")
    table = figures(run(forecast, "--steps", 200))
    assert table["linear"][0] > 0.45  # predicting 0 scores 0.5
    for cell_type in forecast.LAYERS:
        actual, torch_module = table[f"seqext.{cell_type}"], table[f"torch.nn.{cell_type}"]
        assert actual[0] < 0.2 and actual[1] < table["linear"][1]
        assert actual[0] == pytest.approx(torch_module[0], abs=0.03)
    assert Path("forecast.png").read_bytes().startswith(PNG)


def test_images():
    table = figures(run(images, "--steps", 350, "--compare"))
    assert table["seqext"][0] > 85 and table["torch.nn"][0] > 85
    assert Path("images.png").read_bytes().startswith(PNG)


@pytest.mark.slow
def test_images_reach_93_percent_by_default():
    assert figures(run(images))["seqext"][0] >= 93


def test_images_from_idx_files():
    labels = torch.tensor([3, 200, 7]).repeat(20)
    pixels = torch.randint(50, (60, 4, 6))
    pixels[range(60), 0, labels % 6] = 255
    Path("images.gz").write_bytes(gzip.compress(idx_bytes(pixels)))
    Path("labels").write_bytes(idx_bytes(labels))
    printed = run_fused(images, "--steps", 40, "--data", "images.gz", "labels")
    assert figures(printed)["seqext"][0] == 100


@pytest.mark.skipif(sys.platform == "win32", reason="its torchrun asks for libuv, which it lacks")
def test_torchrun_trains_the_model_that_one_process_does():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", images.__file__, "--steps=30"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        command, env=os.environ | loopback, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote images.png") == 1
    alone = figures(run(images, "--steps=30"))["seqext"][0]
    assert alone > 30 and figures(done.stdout)["seqext"][0] == pytest.approx(alone, abs=0.5)


def test_characters():
    table = figures(run(characters, "--steps", 50, "--compare"))
    assert table["seqext"][0] < table["frequencies"][0] - 1
    assert table["seqext"][0] == pytest.approx(table["torch.nn"][0], abs=0.02)


def test_characters_sample_what_they_learned():
    Path("text").write_text("naïve 雪 " * 150, encoding="utf-8")
    printed = run_fused(characters, "--steps", 30, "--data", "text", "--temperature", 0.1)
    assert "naïve 雪 " * 20 in printed


def test_text_survives_the_code_page_of_redirected_output(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    Path("text").write_text("雪雨" * 500, encoding="utf-8")
    command = [sys.executable, characters.__file__, "--steps=1", "--data=text"]
    assert "雪" in subprocess.check_output(command, encoding="utf-8")


def test_characters_carry_the_state_across_chunks(monkeypatch):
    model, text = characters.LanguageModel(seqext, 9).eval(), torch.randint(9, (1000,))
    whole = torch.cat(list(characters.one_pass(model, text)))
    monkeypatch.setattr(characters, "CHUNK", 7)
    torch.testing.assert_close(torch.cat(list(characters.one_pass(model, text))), whole)


@pytest.mark.parametrize("temperature, share", [(1, 0.75), (0.5, 0.9), (1e-300, 1)])
def test_sampling_follows_the_temperature(temperature, share):
    logits = torch.tensor([1.0, 3.0]).log()
    drawn = torch.cat([common.draw(logits, temperature) for _ in range(2000)])
    assert drawn.float().mean() == pytest.approx(share, abs=0.03)


def midi_notes(path):
    return list(converter.parse(path, forceSource=True).stripTies().flatten().notes)


@pytest.mark.skipif(sys.platform == "win32", reason="needs cc")
def test_effect_runs_from_c():
    table = figures(run(effect, "--steps", 300))
    assert table["seqext"][0] < table["best gain"][0] / 10
    dry, wet = (streaming.read_wav(Path(name)) for name in ("overdrive/notes.wav", "effect.wav"))
    target = effect.apply_overdrive(dry[:, None, None]).flatten()
    assert effect.compute_error_ratio(wet, target) < table["best gain"][0] / 10
    for content, message in ((b"RIFF", "not a WAV file"), (b"RIFF0000WAVEdata", "no 16-bit")):
        Path("bad.wav").write_bytes(content)
        command = ["overdrive/effect", "bad.wav", "out.wav"]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 1 and process.stderr.startswith(f"bad.wav: {message}")


def test_melody():
    table = figures(run(melody, "--steps", 40, "--compare"))
    assert table["seqext"][0] < table["frequencies"][0] - 0.3
    assert table["seqext"][0] == pytest.approx(table["torch.nn"][0], abs=0.05)
    assert len(midi_notes("melody.mid")) >= 20


def test_melody_plays_what_it_learned():
    tunes = (f"X:{n}\nL:1/4\nK:D\n{'D2 F A|' * n}\n\n" for n in range(12, 18))
    Path("tunes.abc").write_text("".join(tunes))
    run_fused(melody, "--steps", 20, "--data", "tunes.abc", "--temperature", 0.1)
    played = [(note.pitch.midi, note.quarterLength) for note in midi_notes("melody.mid")]
    assert played[:30] == [(62, 2), (66, 1), (69, 1)] * 10


def test_sentences():
    table = figures(run(sentences, "--steps", 250, "--compare"))
    for name in "bag of embeddings", "Relation Network", "seqext.GRU":
        assert table[name][0] > table["commonest label"][0] + 12, name
    assert table["seqext.GRU"][0] == pytest.approx(table["torch.nn.GRU"][0], abs=1)


def test_only_the_gru_sees_word_order():
    rows = (f"dog bites man {i},usual\nman bites dog {i},news\n" for i in range(50))
    Path("news.csv").write_text("text,label\n" + "".join(rows))
    table = figures(run_fused(sentences, "--steps", 25, "--data", "news.csv"))
    assert table["seqext.GRU"][0] == 100 and table["bag of embeddings"][0] < 75


def test_padding_changes_no_prediction():
    tokens = torch.tensor([[4, 2, 0, 0, 0], [3, 1, 5, 2, 2]])
    grus = [sentences.BidirectionalGRU(library) for library in (seqext, nn)]
    for encoder in sentences.Bag(), sentences.Relations(), *grus:
        model = sentences.Classifier(encoder, 6, 3).eval()
        torch.testing.assert_close(model(tokens)[:1], model(tokens[:1, :2]))


def test_streaming():
    printed = run(streaming)
    table = figures(printed)
    for name, bound in ("convert", 1e-4), ("freeze float32", 1e-4), ("freeze int16", 2e-3):
        assert table[name][0] < bound and table[name][1] == table["torch.nn"][1]
    spans = printed.split("Speech, in seconds: ")[1].splitlines()[0]
    assert len(spans.split(",")) == 15  # as many as default_audio() holds


def test_streaming_a_wav_file_runs_the_kernels():
    Path("quiet.wav").write_bytes(wav_bytes(torch.zeros(2 * 1500), channels=2))
    with OpLog() as log:
        assert "Speech, in seconds: none" in run(streaming, "--data", "quiet.wav")
    assert log.names == ["forward"] * 3 + ["frozen"] * 6


def test_detector_is_the_published_one():
    frames = streaming.frames_of(streaming.default_audio())[:100].contiguous()
    onnx = package_file("silero_vad", "data/silero_vad_16k_sequence.onnx")
    zeros = np.zeros((1, 1, 128), np.float32)
    inputs = {"input": frames.numpy(), "h": zeros, "c": zeros}
    published = import_onnxruntime().InferenceSession(onnx).run(None, inputs)[0]
    fused_module, _ = streaming.stream(seqext.convert(streaming.SileroVAD()), frames, "")
    assert published.min() < 0.1 and published.max() > 0.9
    np.testing.assert_allclose(fused_module, published, atol=1e-4)

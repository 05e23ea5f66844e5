"""Frozen layers on trained weights and real inputs, whose ranges are wider than random ones'."""

import copy
import warnings

import torch
from support import OpLog, flatten

import characters
import images
import seqext
import streaming
from common import hold_out, train
from seqext._cli.workload import relative_error

BOUNDS = {"float32": 2e-6, "int16": 5e-4, "int8": 3e-2}


def whole(layer, inputs):
    return flatten(layer(inputs))


def stepwise(cell, inputs):
    states = [None]
    for step in inputs.split(1):
        states.append(cell(step, states[-1]))
    return [torch.cat(history) for history in zip(*states[1:], strict=True)]


@torch.no_grad()
def check(module, inputs, apply=whole):
    exact = apply(seqext.revert(copy.deepcopy(module)).double(), inputs.double())
    panels = "panels_hh" if apply is stepwise else "panels_hh_l0"
    for precision, bound in BOUNDS.items():
        frozen = seqext.freeze(module, precision)
        assert frozen.state_dict()[panels].dtype == getattr(torch, precision)
        with OpLog() as log:
            results = apply(frozen, inputs)
        assert set(log.names) == {"frozen"}
        assert relative_error(results, exact) < bound, precision
    # torch has deprecated this, and may remove it.
    if quantize := getattr(torch.ao.quantization, "quantize_dynamic", None):
        with warnings.catch_warnings(action="ignore"):
            baseline = quantize(torch.nn.Sequential(seqext.revert(copy.deepcopy(module))))[0]
        assert relative_error(results, exact) < relative_error(apply(baseline, inputs), exact)


def test_image_classifier():
    pixels, labels = images.load(None)
    model = images.RowReader(seqext, 28, 10)
    train(model, images.losses(model, pixels, labels.long(), []), 150, "", 0.01, max_norm=1.0)
    check(model.lstm, pixels[hold_out(len(pixels))[1]] / 255)


def test_language_model_over_1000_steps():
    alphabet, training, held_out = characters.load(None)
    model = characters.LanguageModel(seqext, len(alphabet))
    train(model, characters.losses(model, training), 60, "", 0.01, max_norm=0.5)
    check(model.lstm, model.embedding(held_out[:4000].view(4, 1000).T))


def test_published_speech_detector():
    model = seqext.convert(streaming.SileroVAD())
    features = model.features(streaming.frames_of(streaming.default_audio()))
    check(model.lstm_cell, features, stepwise)

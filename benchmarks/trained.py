"""Compares the error of int8 in three engines, on the examples' trained LSTMs and real inputs."""

import copy
import logging
import sys
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import seqext
from seqext._cli.workload import Workload, relative_error

from . import baselines, common
from .frozen import torch_int8


def train_layers() -> Iterator[tuple[str, nn.LSTM, Tensor]]:
    """Yields each model's name, its layer, and a time-major input that it wasn't trained on."""
    sys.path.insert(0, str(common.DOCS.parent / "examples"))
    import characters
    import images
    import streaming
    from common import hold_out, train

    torch.manual_seed(0)
    pixels, labels = images.load(None)
    reader = images.RowReader(seqext, 28, 10)
    train(reader, images.losses(reader, pixels, labels.long(), []), 500, "", 0.01, max_norm=1.0)
    reader.lstm.batch_first = False
    yield "`images.py`", reader.lstm, pixels[hold_out(len(pixels))[1]].transpose(0, 1) / 255

    alphabet, training, held_out = characters.load(None)
    model = characters.LanguageModel(seqext, len(alphabet))
    train(model, characters.losses(model, training), 200, "", 0.01, max_norm=0.5)
    yield "`characters.py`", model.lstm, model.embedding(held_out[:4000].view(4, 1000).T)

    detector, layer = streaming.SileroVAD(), nn.LSTM(128, 128)
    layer.load_state_dict({f"{k}_l0": x for k, x in detector.lstm_cell.state_dict().items()})
    features = detector.features(streaming.frames_of(streaming.default_audio()))
    yield "silero-vad", layer, features[:, None]


@torch.no_grad()
def measure_errors(layer: nn.LSTM, x: Tensor) -> list[float]:
    layer, x = seqext.revert(layer).eval(), x.detach().contiguous()
    workload = Workload("LSTM", x.shape[2], layer.hidden_size, x.shape[1], len(x), layer.num_layers)
    engine = baselines.onnxruntime_int8_engine(baselines.onnx_model(workload, layer))
    outputs = [seqext.freeze(layer, precision)(x)[0] for precision in ("int16", "int8")]
    outputs += [torch.from_numpy(engine({"x0": x.numpy()})[0]), torch_int8(layer)(x)[0]]
    expected = copy.deepcopy(layer).double()(x.double())[0]
    return [relative_error([output], [expected]) for output in outputs]


def main() -> None:
    args = common.parser(__doc__, workloads=False).parse_args()
    warnings.simplefilter("ignore")  # both quantizers announce their successors
    logging.disable(logging.WARNING)
    report = common.Report("trained")
    report.table("Error on", "int16", "int8", "ORT int8", "torch int8")
    for name, layer, x in train_layers():
        report.row(name, *(f"{error:.1e}" for error in measure_errors(layer, x)))
    if args.write:
        report.write("freeze.md")


if __name__ == "__main__":
    main()

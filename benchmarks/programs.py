"""Whole programs from other libraries, with and without `seqext.enable()`.

If the libraries are missing, it installs them from PyPI in build/programs, an environment that
borrows this one's torch and seqext, and runs there.
"""

import importlib.metadata
import logging
import os
import re
import site
import subprocess
import sys
import time
import venv
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import seqext
from seqext._cli.workload import relative_error

from .common import DOCS, Report, machine, parser

LIBRARIES = {
    "pytorch-forecasting": "1.8.0",
    "darts": "0.48.1",
    "keras": "3.16.0",
    "torchrl": "0.15.1",
    "sb3-contrib": "2.9.2",
}
# Training amplifies rounding. A layer that was wrong would differ in the first digits.
TOLERANCE = 1e-3
TRAINER = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
TRAINER |= {"enable_progress_bar": False, "enable_model_summary": False}

# A program's setup returns the part that is timed, which returns the results to compare.
Timed = Callable[[], list[Tensor]]


def deepar_model(cell: str, past: int, future: int, layers: int, units: int, batch: int):
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet
    from pytorch_forecasting.data.examples import generate_ar_data

    data = generate_ar_data(seasonality=10.0, timesteps=400, n_series=100, seed=42)
    dataset = TimeSeriesDataSet(
        data.astype({"series": str}),
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        static_categoricals=["series"],
        time_varying_unknown_reals=["value"],
        max_encoder_length=past,
        max_prediction_length=future,
    )
    model = DeepAR.from_dataset(
        dataset, cell_type=cell, hidden_size=units, rnn_layers=layers, optimizer="adam"
    )
    return model, dataset.to_dataloader(batch_size=batch)


def deepar_steps(cell: str, sizes: tuple[int, ...]) -> Timed:
    model, loader = deepar_model(cell, *sizes)
    optimizer, (x, y) = torch.optim.Adam(model.parameters()), next(iter(loader))

    def run():
        for _ in range(10):
            optimizer.zero_grad()
            prediction = model(x)["prediction"]
            model.loss(prediction, y).backward()
            optimizer.step()
        return [prediction]

    return run


def deepar_fit(cell: str, sizes: tuple[int, ...]) -> Timed:
    from lightning.pytorch import Trainer

    model, loader = deepar_model(cell, *sizes)

    def run():
        Trainer(max_steps=10, **TRAINER).fit(model, loader)
        return [torch.nn.utils.parameters_to_vector(model.parameters())]

    return run


def darts_fit(cell_type: str) -> Timed:
    from darts import TimeSeries
    from darts.models import BlockRNNModel

    values = np.sin(np.arange(1500) / 7) + np.random.default_rng(0).normal(0, 0.1, 1500)
    series = TimeSeries.from_values(values.astype(np.float32))
    sizes = {"input_chunk_length": 96, "output_chunk_length": 12, "hidden_dim": 32}
    model = BlockRNNModel(
        model=cell_type,
        n_rnn_layers=2,
        n_epochs=1,
        random_state=0,
        pl_trainer_kwargs=TRAINER,
        **sizes,
    )
    return lambda: [torch.as_tensor(model.fit(series).predict(12).values())]


def keras_fit(layer_name: str, is_masked: bool = False, **options: object) -> Timed:
    """One epoch of 16 batches of Keras's default size, 32, with 100 steps of 16 features."""
    import keras

    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(512, 100, 16)).astype(np.float32)
    y = x[:, -10:, :1].sum(1)
    if is_masked:
        x[np.arange(100) < np.random.randint(50, size=(512, 1))] = 0  # padded at the front
    layers = [keras.layers.Masking()] * is_masked
    layers += [getattr(keras.layers, layer_name)(64, **options), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile("adam", "mse")

    def run():
        model.fit(x, y, verbose=0)
        return [weight.value for weight in model.trainable_weights]

    return run


def torchrl_steps(module_name: str) -> Timed:
    """32 rows of 128 steps of 32 features, with stored states and a reset at 2% of the steps."""
    from tensordict import TensorDict
    from torchrl import modules

    module = getattr(modules, module_name)(32, 128, in_key="input", out_key="output")
    data = TensorDict(input=torch.randn(32, 128, 32), batch_size=[32, 128])
    data["is_init"] = torch.rand(32, 128, 1) < 0.02
    for key in module.in_keys[1:-1]:
        data[key] = torch.randn(32, 128, 1, 128) / 4

    def run():
        for _ in range(10):
            module.zero_grad()
            with modules.set_recurrent_mode(True):
                output = module(data.copy())["output"]
            output.square().mean().backward()
        return [output, *(parameter.grad for parameter in module.parameters())]

    return run


def recurrent_ppo() -> Timed:
    """The library's defaults, which give the actor and the critic 256 units each."""
    from sb3_contrib import RecurrentPPO

    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu")
    return lambda: [torch.nn.utils.parameters_to_vector(model.learn(1024).policy.parameters())]


# Steps of history and of forecast, layers, units, batch. The second is a week of hourly values.
SHORT, LONG = (60, 20, 2, 30, 128), (168, 24, 3, 40, 64)
PROGRAMS: dict[str, Callable[[], Timed]] = {
    "pytorch-forecasting: DeepAR, short, 10 training steps": lambda: deepar_steps("LSTM", SHORT),
    "pytorch-forecasting: DeepAR, long, 10 training steps": lambda: deepar_steps("LSTM", LONG),
    "pytorch-forecasting: DeepAR, long, the same with a GRU": lambda: deepar_steps("GRU", LONG),
    "pytorch-forecasting: DeepAR, long, `Trainer.fit`": lambda: deepar_fit("LSTM", LONG),
    "darts: GRU `BlockRNNModel`, fit and predict": lambda: darts_fit("GRU"),
    "darts: LSTM `BlockRNNModel`, fit and predict": lambda: darts_fit("LSTM"),
    "Keras: `LSTM`, `fit`": lambda: keras_fit("LSTM"),
    "Keras: `GRU`, `fit`": lambda: keras_fit("GRU"),
    "Keras: `LSTM` after `Masking`, `fit`": lambda: keras_fit("LSTM", is_masked=True),
    "Keras: `GRU(reset_after=False)`, `fit`": lambda: keras_fit("GRU", reset_after=False),
    "Keras: `LSTM(recurrent_dropout=0.2)`, `fit`": lambda: keras_fit("LSTM", recurrent_dropout=0.2),
    "TorchRL: `LSTMModule`, 10 forward and backward passes": lambda: torchrl_steps("LSTMModule"),
    "TorchRL: `GRUModule`, 10 forward and backward passes": lambda: torchrl_steps("GRUModule"),
    "sb3-contrib: `RecurrentPPO.learn`, 1,024 steps": recurrent_ppo,
}


def measure(setup: Callable[[], Timed], rounds: int) -> tuple[float, float, float]:
    """The least seconds without and with seqext, taken in turns, and how far the results differ."""
    times: dict[object, list[float]] = {seqext.disable: [], seqext.enable: []}
    results = {}
    for switch in [seqext.enable, *list(times) * rounds]:  # the first pays for lazy imports
        with switch():
            torch.manual_seed(0)
            run = setup()
            start = time.perf_counter()
            results[switch] = run()
            times[switch].append(time.perf_counter() - start)
    error = relative_error(results[seqext.enable], results[seqext.disable])
    torch_module, fused = (min(each[-rounds:]) for each in times.values())
    return torch_module, fused, error


def installed() -> bool:
    try:
        return all(importlib.metadata.version(name) == v for name, v in LIBRARIES.items())
    except importlib.metadata.PackageNotFoundError:
        return False


def run_in_own_environment() -> None:
    directory = DOCS.parent / "build" / "programs"
    if Path(sys.prefix) == directory:
        sys.exit(f"The libraries are still missing from {directory}")
    venv.create(directory, with_pip=True)
    python = directory / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    own = next(directory.glob("[lL]ib/**/site-packages"))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (own / "borrowed.pth").write_text("".join(lines), encoding="utf-8")
    expected = [f"{name}=={version}" for name, version in LIBRARIES.items()]
    expected += ["darts[torch]", f"torch=={importlib.metadata.version('torch')}"]
    subprocess.run([python, "-m", "pip", "install", "-q", *expected], check=True)
    sys.exit(subprocess.run([python, "-m", "benchmarks.programs", *sys.argv[1:]]).returncode)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=3)
    args = options.parse_args()
    if not installed():
        run_in_own_environment()
    os.environ["KERAS_BACKEND"] = "torch"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(args.threads)

    report = Report("programs")
    versions = ", ".join(f"{name} {version}" for name, version in LIBRARIES.items())
    report.say(f"{machine()}; {versions}.\n")
    report.table("Program", "Unchanged, s", "`enable()`, s", "Speed-up", "Results differ by")
    for name, setup in PROGRAMS.items():
        if re.search(args.only, name):
            torch_module, fused, error = measure(setup, args.rounds)
            report.row(
                name,
                f"{torch_module:.3f}",
                f"{fused:.3f}",
                f"{torch_module / fused:.2f}×",
                f"{error:.0e}",
            )
            if not error <= TOLERANCE:
                sys.exit(f"{name}: the results differ by more than {TOLERANCE}")
    if args.write:
        report.write("enable.md")


if __name__ == "__main__":
    main()

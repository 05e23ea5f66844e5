"""Forecast the chirp sin((0.1 t)²) from windows of 10 values, training on its first half.

The frequency keeps changing, so no one linear recurrence fits it. A recurrent network learns to
read the frequency off the window.
"""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from common import libraries, options, print_table, train

LENGTH, SPLIT, WINDOW, HIDDEN = 400, 200, 10, 32
HORIZON = 5  # steps of a free run that are scored; by about 10, every model has lost the phase
LAYERS = {"RNN": {"nonlinearity": "relu"}, "GRU": {}, "LSTM": {}}

series = torch.sin((0.1 * torch.arange(LENGTH, dtype=torch.float64)) ** 2).float()


class Forecaster(nn.Module):
    def __init__(self, library: ModuleType, kind: str) -> None:
        super().__init__()
        self.recurrent = getattr(library, kind)(1, HIDDEN, batch_first=True, **LAYERS[kind])
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, windows: Tensor) -> Tensor:
        output, _ = self.recurrent(windows.unsqueeze(-1))
        return self.head(output[:, -1])


def models(args: Namespace) -> Iterator[tuple[str, nn.Module]]:
    torch.manual_seed(args.seed)
    yield "linear", nn.Linear(WINDOW, 1)
    for kind in LAYERS:
        for name, library in libraries(args):
            yield f"{name}.{kind}", Forecaster(library, kind)


def losses(model: nn.Module) -> Iterator[Tensor]:
    windows, targets = series[:SPLIT].unfold(0, WINDOW + 1, 1).split(WINDOW, dim=1)
    while True:
        yield nn.functional.mse_loss(model(windows), targets)


@torch.no_grad()
def predict(model: nn.Module, windows: Tensor, steps: int) -> Tensor:
    """The `steps` values after each window, every prediction being fed back as input."""
    for _ in range(steps):
        windows = torch.cat([windows, model(windows[:, -WINDOW:])], dim=1)
    return windows[:, WINDOW:]


def held_out_error(model: nn.Module, steps: int) -> float:
    """Mean squared error of predicting `steps` values from each point of the second half."""
    cases = series[SPLIT - WINDOW :].unfold(0, WINDOW + steps, 1)
    predicted = predict(model, cases[:, :WINDOW], steps)
    return nn.functional.mse_loss(predicted, cases[:, WINDOW:]).item()


def plot_times(axis: Axes, seconds: dict[str, float]) -> None:
    """For each layer, a bar for each library that trained it."""
    names = [name for name in seconds if name != "linear"]
    colors = ["C0" if name.startswith("seqext") else "0.6" for name in names]
    bars = axis.barh(names, [seconds[name] for name in names], color=colors)
    labels = []
    for name in names:
        baseline = seconds.get(name.replace("seqext", "torch.nn"), seconds[name])
        saved = f", {1 - seconds[name] / baseline:.0%} saved" if baseline != seconds[name] else ""
        labels.append(f" {seconds[name]:.1f} s{saved}")
    axis.bar_label(bars, labels)
    axis.margins(x=0.2)
    axis.invert_yaxis()
    axis.set_title("Time to train, with the optimizer")


def plot(models: dict[str, nn.Module], seconds: dict[str, float], path: Path) -> None:
    windows = series[SPLIT - WINDOW : -1].unfold(0, WINDOW, 1)
    figure = Figure(figsize=(13, 10), layout="constrained")
    times, forecasts = figure.subfigures(2, height_ratios=[1, 4])
    plot_times(times.subplots(), seconds)
    axes = forecasts.subplots(len(models), 2, sharex="col", width_ratios=[5, 2])
    for (name, model), row in zip(models.items(), axes, strict=True):
        curves = predict(model, windows, 1)[:, 0], predict(model, windows[:1], 50)[0]
        for axis, curve in zip(row, curves, strict=True):
            t = range(SPLIT, SPLIT + len(curve))
            axis.plot(t, series[t], color="0.75", linewidth=3, label="truth")
            axis.plot(t, curve, linewidth=1, label="forecast")
            axis.set_ylim(-1.6, 1.6)
        row[0].set_ylabel(name)
    axes[0, 0].set_title("One step ahead, on the held-out half")
    axes[0, 1].set_title(f"Free-running from t = {SPLIT}")
    axes[-1, 0].set_xlabel("t")
    axes[-1, 1].set_xlabel("t")
    figure.legend(handles=list(axes[0, 0].lines), loc="outside lower center", ncols=2)
    figure.savefig(path)
    print(f"\nWrote {path}")


def main() -> None:
    args = options(__doc__, steps=1000, out="forecast.png", compare=True).parse_args()
    # These models are too small to gain from threads, and torch's wait long for a busy core.
    torch.set_num_threads(1)
    rows, plotted, seconds = [], {}, {}
    for name, model in models(args):
        seconds[name] = train(model, losses(model), args.steps, name, rate=0.02, max_norm=1.0)
        errors = [f"{held_out_error(model, steps):.4f}" for steps in (1, HORIZON)]
        rows.append([name, *errors, f"{seconds[name]:.1f} s"])
        if not name.startswith("torch.nn"):
            plotted[name] = model
    print_table(["model", "one-step MSE", f"{HORIZON}-step free-running MSE", "training"], rows)
    plot(plotted, seconds, args.out)


if __name__ == "__main__":
    main()

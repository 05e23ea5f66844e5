"""A shape to time or check: its modules, its input, and the calls that a user would make."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

type Call = Callable[[], list[Tensor]]
type Forward = Callable[..., Any]
type Input = Tensor | PackedSequence


def flatten(value: Any) -> list[Tensor]:
    if isinstance(value, PackedSequence):
        return [value.data]
    return [value] if isinstance(value, Tensor) else [x for part in value for x in flatten(part)]


@dataclass(frozen=True)
class Workload:
    module: str
    input: int
    hidden: int
    batch: int
    steps: int
    layers: int = 1
    bidirectional: bool = False
    feed: str = "dense"  # or "packed", or "stepwise": one call per step
    batch_first: bool = False
    proj_size: int = 0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    transposed: bool = False  # the weights are views, as those of a tied or converted model can be

    def __str__(self) -> str:
        changed = [f for f in fields(self) if f.default not in (MISSING, getattr(self, f.name))]
        options = "".join(f", {f.name}={getattr(self, f.name)}" for f in changed)
        sizes = f"batch {self.batch}, {self.steps} step{'s' * (self.steps != 1)}"
        return f"{self.module} {self.input}→{self.hidden}, {sizes}{options.replace('torch.', '')}"

    @property
    def is_cell(self) -> bool:
        return self.module.endswith("Cell")

    def build(self, library: Any, **options: Any) -> nn.Module:
        """The module from `torch.nn` or `seqext`, with the same weights from either."""
        if not self.is_cell:
            options |= {"num_layers": self.layers, "bidirectional": self.bidirectional}
            options |= {"batch_first": self.batch_first}
            options |= {"proj_size": self.proj_size} if self.proj_size else {}
        torch.manual_seed(0)
        module = getattr(library, self.module)(self.input, self.hidden, **options)
        module = module.to(self.device, self.dtype)
        for weight in module.parameters() if self.transposed else ():
            weight.data = weight.data.t().contiguous().t()
        return module

    def lengths(self) -> Tensor:
        if self.feed != "packed":
            return torch.full((self.batch,), self.steps)
        generator, shortest = torch.Generator().manual_seed(1), max(1, self.steps // 3)
        return torch.randint(shortest, self.steps + 1, (self.batch,), generator=generator)

    def padded_input(self) -> Tensor:
        tokens = (self.batch, self.steps) if self.batch_first else (self.steps, self.batch)
        values = torch.randn(*tokens, self.input, generator=torch.Generator().manual_seed(2))
        return values.to(self.device, self.dtype)

    def inputs(self) -> list[Input]:
        """The input of each call."""
        x = self.padded_input()
        if self.feed == "packed":
            return [pack_padded_sequence(x, self.lengths(), self.batch_first, enforce_sorted=False)]
        if self.is_cell or self.feed == "stepwise":
            time_dim = int(self.batch_first)
            steps = x.unbind(time_dim) if self.is_cell else x.split(1, time_dim)
            return [step.clone() for step in steps]
        return [x]

    def flops(self, training: bool = False) -> float:
        """Of the matrix products alone."""
        gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[self.module.removesuffix("Cell")]
        output, directions = self.proj_size or self.hidden, 1 + self.bidirectional
        depth = self.input + (self.layers - 1) * directions * output + self.layers * output
        per_token = self.hidden * (gates * depth + self.layers * self.proj_size)
        return 2.0 * per_token * directions * int(self.lengths().sum()) * (3 if training else 1)

    def _forward(self, module: Forward, inputs: list[Input]) -> tuple[list[Input], Any]:
        outputs, state = [], None
        if self.is_cell:
            paired = self.module == "LSTMCell"
            for x in inputs:
                state = module(x, state)
                outputs.append(state[0] if paired else state)
            return outputs, state
        for x in inputs:
            output, state = module(x, state)
            outputs.append(output)
        return outputs, state

    def inference(self, module: Forward) -> Call:
        """Returns the last call's output, then the final states."""
        inputs = self.inputs()

        def call() -> list[Tensor]:
            with torch.no_grad():
                outputs, state = self._forward(module, inputs)
            return flatten([outputs[-1], state])

        return call

    def training(
        self,
        module: nn.Module,
        forward: Forward | None = None,
        inputs: list[Input] | None = None,
    ) -> Call:
        """Forward, then backward from every output to the inputs and weights, which it returns."""
        inputs = inputs or self.inputs()
        leaves = [x.requires_grad_() for x in flatten(inputs)] + list(module.parameters())
        with torch.no_grad():
            outputs = flatten(self._forward(forward or module, inputs)[0])
        generator = torch.Generator().manual_seed(3)
        grads = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]

        def call() -> list[Tensor]:
            outputs = flatten(self._forward(forward or module, inputs)[0])
            return list(torch.autograd.grad(outputs, leaves, grads))

        return call


@torch.no_grad()
def relative_error(values: Iterable[Tensor], expected_values: Iterable[Tensor]) -> float:
    """Returns the largest |value - expected| / |expected| in the L2 norm; NaN counts as inf."""
    errors = []
    for value, expected in zip(values, expected_values, strict=True):
        value, expected = value.to("cpu", torch.float64), expected.to("cpu", torch.float64)
        errors.append(
            (value.reshape(expected.shape) - expected).norm() / expected.norm().clamp(min=1e-30)
        )
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def _wait_until_idle() -> None:
    """An engine's threads spin for tens of milliseconds after a call, and would slow the next's."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def time_calls(
    calls: dict[str, Call], device: str = "cpu", rounds: int = 7, seconds: float = 0.03
) -> dict[str, float]:
    """The median seconds per call. The calls take turns, so that noise reaches them all alike."""

    def timed(call: Call) -> float:
        start = time.perf_counter()
        call()
        if device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    def repeat(call: Call, duration: float) -> float:
        times = [timed(call)]
        end = time.perf_counter() + duration - times[0]
        while time.perf_counter() < end:
            times.append(timed(call))
        return statistics.median(times)

    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_until_idle()
            repeat(call, seconds)  # warms the caches
            medians[name].append(repeat(call, seconds))
    return {name: statistics.median(times) for name, times in medians.items()}


def tolerance(workload: Workload) -> float:
    """The relative error beyond which two engines are not computing the same thing."""
    if workload.dtype.itemsize == 2:
        return 20 * torch.finfo(workload.dtype).eps
    if workload.dtype == torch.float64:
        return 1e-10
    return 1e-4 if workload.device == "cpu" else 1e-2  # GPUs multiply in TF32 by default

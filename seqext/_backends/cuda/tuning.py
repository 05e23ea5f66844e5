"""Under `torch.backends.cudnn.benchmark`: times the candidate plans and cuDNN on a call."""

import math
import time
from collections.abc import Callable

import torch

from ..._autograd import gradients
from ..._core.inputs import RNNInputs
from ..._ops.encoding import encode_cuda_flags, encode_inputs
from ..._ops.library import run_forward
from .. import cudnn

CUDNN = -1
# The default comes first, so that it wins a tie.
CANDIDATES = (
    *(encode_cuda_flags(plan_rank=rank) for rank in range(6)),
    encode_cuda_flags(variant="per_step"),
)


def select_fastest(inputs: RNNInputs, tf32: bool, is_training: bool, with_cudnn: bool) -> int:
    """Returns one of CANDIDATES, or CUDNN."""
    inputs = inputs._replace(
        input=inputs.input.detach().requires_grad_(is_training),
        states=[x.detach().requires_grad_(is_training) for x in inputs.states],
        weights=[x.detach().requires_grad_(is_training) for x in inputs.weights],
    )
    needs_grad = [True, *[False] * len(inputs.states), *[True] * len(inputs.weights)]

    @torch.no_grad()
    def run_kernels(choice: int) -> None:
        settings, tensors = encode_inputs(inputs, encode_cuda_flags(tf32=tf32) | choice)
        if not is_training:
            run_forward(tensors, settings.flags, settings.zoneout)
            return
        results, saved = gradients.run_forward_and_save(settings, tensors)
        # The first result stands in for its own gradient.
        gradients.compute_kernel_grads(settings, tensors + saved, needs_grad, results[:1])

    def run_cudnn(_: int) -> None:
        with torch.set_grad_enabled(is_training):
            output = cudnn.run_checked(inputs).get_output()
        if is_training:
            # The device's autograd thread may be the one that waits for this, in a checkpoint.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(output, [inputs.input, *inputs.weights], output.detach())

    calls = dict.fromkeys(CANDIDATES, run_kernels) | ({CUDNN: run_cudnn} if with_cudnn else {})
    return min(
        calls, key=lambda choice: measure_seconds(calls[choice], choice, inputs.input.device)
    )


def measure_seconds(call: Callable[[int], None], choice: int, device: torch.device) -> float:
    """Returns the minimum over a few calls, host time included, or infinity if memory runs out."""
    times: list[float] = []
    try:
        while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 0.005):
            torch.cuda.synchronize(device)
            start = time.perf_counter()
            call(choice)
            torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        pass
    return min(times[1:], default=math.inf)

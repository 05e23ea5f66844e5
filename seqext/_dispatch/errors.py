"""Where torch.nn rejects a call too, its exception is the one that users' code expects.

Nothing is checked twice: a call goes to torch's forward only after it has failed.
"""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.autocast import is_autocast_active
from .._core.config import LayerSizes, RNNConfig
from .._core.validation import InvalidOptionError, check_batch_sizes, check_tensor
from .layouts import Input, State


def is_bad_argument(error: Exception) -> bool:
    """Whether `error` may be about an argument that torch.nn has too."""
    if (
        type(error) is RuntimeError
    ):  # torch's, since the native ops' failures have types of their own
        return True
    error_types = ValueError | TypeError | AttributeError | IndexError
    return isinstance(error, error_types) and not isinstance(error, InvalidOptionError)


def check_safe_for_torch(
    module: nn.RNNBase, config: RNNConfig, weights: Sequence[Tensor], input: Input, hx: State
) -> None:
    """Raises on what torch's layers pass on unchecked, to kernels that may crash on it."""
    if isinstance(input, PackedSequence) and not isinstance(module, nn.LSTM):
        module.check_input(input.data, input.batch_sizes)  # torch's own words come first
    sizes = LayerSizes(module.hidden_size, module.proj_size or module.hidden_size)
    shapes = config.get_weight_shapes(module.input_size, sizes)
    try:
        for name, weight, shape in zip(config.weight_names, weights, shapes, strict=False):
            if weight is not None:  # torch names a missing weight itself
                check_tensor(
                    name, weight, shape, weight if is_autocast_active(weight) else weights[0]
                )
        if isinstance(input, PackedSequence):
            check_batch_sizes(input.batch_sizes, len(input.data))
    except ValueError as error:
        raise RuntimeError(str(error)) from None
    if hx is None or not isinstance(module, nn.LSTM):
        return
    if isinstance(input, PackedSequence):
        h, c = module.permute_hidden(hx, input.sorted_indices)[:2]
        module.check_hidden_size(h, module.get_expected_hidden_size(*input[:2]))
        module.check_hidden_size(c, module.get_expected_cell_size(*input[:2]))
    elif isinstance(input, Tensor) and isinstance(hx, tuple | list):
        for state in hx:
            if isinstance(state, Tensor) and state.device != input.device:
                raise RuntimeError(
                    "Input and hidden tensors are not at the same device, found input tensor at "
                    f"{input.device} and hidden tensor at {state.device}"
                )

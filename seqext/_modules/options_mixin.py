"""What seqext's layers and cells share: their options, and layer norm's parameters."""

import math
from typing import Any

from torch import Tensor, nn

from .._core.config import LayerSizes, RNNConfig
from .._core.options import EnabledOptions

_VERSION_1_OPTIONS = (
    "recurrent_dropout",
    "weight_dropout",
    "zoneout",
    "layer_norm",
    "state_grad_clip",
)


class OptionsMixin(nn.Module):
    """An option is an attribute, but only if the constructor enabled it: a subclass may have
    attributes of its own with the same names."""

    # A default lets a torch.nn module become seqext's by changing class.
    _seqext_options: tuple[str, ...] = ()
    hidden_size: int

    def _get_config(self) -> RNNConfig:
        raise NotImplementedError

    def _register_options(self, options: EnabledOptions, like: Tensor) -> None:
        """Layer norm's parameters come after torch's, whose order therefore stays as it is."""
        vars(self).update(options, _seqext_options=tuple(options))
        if "layer_norm" in options:
            config = self._get_config()
            shapes = config.get_weight_shapes(0, LayerSizes(self.hidden_size, 0))
            for name, shape in zip(config.weight_names, shapes, strict=True):
                if name.startswith("ln_"):
                    self.register_parameter(name, nn.Parameter(like.new_empty(shape)))
                    _reset_norm_parameter(name, getattr(self, name))

    def reset_parameters(self) -> None:
        """torch's initialization, with layer norm's parameters drawing no random numbers."""
        bound = 1.0 / math.sqrt(self.hidden_size) if self.hidden_size > 0 else 0
        for name, parameter in self.named_parameters():
            if name.startswith("ln_") and "layer_norm" in self._seqext_options:
                _reset_norm_parameter(name, parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        options = "".join(f", {name}={value}" for name, value in get_enabled_options(self).items())
        return super().extra_repr() + options

    def __prepare_scriptable__(self) -> nn.Module:
        raise NotImplementedError(
            "seqext: torch.jit.script can't compile seqext's modules. Script seqext.revert(model), "
            "and call seqext.enable() to run it on the fused kernels."
        )

    def __getstate__(self) -> dict[str, object]:
        return {"_seqext_options": (), **super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_seqext_options" in state:
            return
        # Format version 1, whose constructor set every option; or the pickle of a subclass that
        # then derived from torch.nn's, whose attributes are its own.
        is_version_1 = type(self).__module__.startswith("seqext.") or state.keys() >= {
            *_VERSION_1_OPTIONS
        }
        names = (
            _VERSION_1_OPTIONS if is_version_1 else ["layer_norm"] * hasattr(self, "ln_gain_ih")
        )  # a cell
        self._seqext_options = tuple(name for name in names if state.get(name))


def get_enabled_options(module: nn.Module) -> EnabledOptions:
    """Returns the construction options that are still on, in a module of seqext's or torch's."""
    values = {name: getattr(module, name) for name in getattr(module, "_seqext_options", ())}
    return {name: value for name, value in values.items() if value}


def _reset_norm_parameter(name: str, parameter: Tensor) -> None:
    nn.init.constant_(parameter, 1.0 if name.startswith("ln_gain") else 0.0)

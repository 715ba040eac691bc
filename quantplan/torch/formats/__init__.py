"""A module for each weight format, with its `Format` and the thin layer that names it. Each is found by being here."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from torch import nn

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.linear import LAYERS, PackedLinear

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)


def encoder(name: str, **fields: Any) -> Callable[[nn.Linear], PackedLinear]:
    """Return what packs a dense layer in a named format, such as `w4a16`. `fields` go to its layer's `from_linear`."""
    presets = {name: (layer, preset) for layer in LAYERS.values() for name, preset in layer._presets.items()}
    if name.lower() not in presets:
        raise UnsupportedError(f"format: expected one of {', '.join(sorted(presets))}, got {name!r}")
    layer, preset = presets[name.lower()]

    def encode(linear: nn.Linear) -> Any:
        try:
            return layer._from_preset(linear, preset, fields)
        except TypeError as error:
            raise InvalidProblemError(f"expected fields that {name} has: {error}") from None

    return encode

"""`merge`: adding adapters to packed weights without losing them.

A fine-tuning moves most weights by far less than a step, so rounding to nearest would put each back where it was.
"""

import copy
import warnings
from collections.abc import Iterator
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn

from quantplan.calibration.codebooks import codebook_of
from quantplan.calibration.stochastic import rounded_stochastically
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedExperts, PackedLinear
from quantplan.torch.nn.base import making_state
from quantplan.torch.nn.stacks import MixedStack
from quantplan.torch.nn.swapping import name_layers
from quantplan.torch.nn.unpacking import to_dense
from quantplan.transformers.experts import as_rows, in_packed_order, weights_of

_LEAST_KEPT = 0.75  # of the change, with no warning. Even a small one loses up to a tenth, at the outermost levels.
_NOISE = 4  # standard deviations of the share that is kept, which a warning allows for


def merge(peft_model: Any, *, seed: int = 0) -> Any:
    """Return the base model with its active adapters merged, still packed in the same format, under the same scales.

    Weights are rounded stochastically, and the same `seed` gives the same draws on every device. As with PEFT's own
    `merge_and_unload`, the base model is changed in place.
    """
    if not hasattr(peft_model, "merge_and_unload"):
        kind = type(peft_model).__name__
        raise InvalidProblemError(f"peft_model: expected one whose adapters PEFT can merge, got a {kind}")
    if not isinstance(seed, int):
        raise InvalidProblemError(f"seed: expected an integer, got {seed!r}")
    wrappers = dict(_wrappers_of_packed(peft_model))
    for name, wrapper in wrappers.items():
        _refuse_unfit(name, wrapper)
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    with making_state():
        for name, wrapper in wrappers.items():
            peft_model.set_submodule(name, _merged(wrapper, f"{seed} {name}", sums))
    wanted, kept, variance = sums.tolist()
    if kept + _NOISE * variance**0.5 < _LEAST_KEPT * wanted:
        warnings.warn(
            f"merge kept only {kept / wanted:.0%} of the adapters' change, as the weights outgrew their scales: "
            "merge them into the dense model, and quantize that",
            stacklevel=2,
        )
    return name_layers(peft_model.merge_and_unload())


def _wrappers_of_packed(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the outermost of PEFT's modules around each packed one. Experts have one for each adapted weight."""
    for name, module in model.named_modules():
        is_outermost = "base_layer" in module._modules and not name.endswith(".base_layer")
        if is_outermost and isinstance(_nested(module)[-1].base_layer, PackedLinear | PackedExperts):
            yield name, module


def _nested(wrapper: Any) -> list[Any]:
    return [wrapper, *(_nested(wrapper.base_layer) if hasattr(wrapper.base_layer, "base_layer") else ())]


def _refuse_unfit(name: str, wrapper: nn.Module) -> None:
    for layer in wrapper.modules():
        if isinstance(layer, MixedStack):
            raise UnsupportedError(f"{name}: expected experts that are packed alike: use merge_and_unload")
        if isinstance(layer, PackedLinear) and codebook_of(layer.packed.format) is None:
            raise UnsupportedError(
                f"{name}: expected a format in which each weight has a code of its own, got {layer.format}: "
                "keep the adapter apart, or use merge_and_unload for a dense model"
            )
    if not all(parameter.isfinite().all() for parameter in wrapper.parameters()):
        raise InvalidProblemError(f"{name}: expected a finite adapter, got NaN or infinity")


def _merged(wrapper: Any, seed: str, sums: Tensor) -> nn.Module:
    """PEFT merges into a dense module in f32, which serves every kind of adapter and rounds nothing away.

    `sums` gains the square of the change, the part of that which is kept, and a bound on that part's variance.
    """
    *_, innermost = nested = _nested(wrapper)
    packed = innermost.base_layer
    innermost.base_layer = dense = to_dense(packed, torch.float32)
    try:
        for one in nested:
            type(one).merge(one)
    finally:
        innermost.base_layer = packed
    merged: nn.Module = copy.deepcopy(packed)  # the planes may be another model's too
    for name, values in _weights(dense, packed).items():
        layer: Any = merged.get_submodule(name)
        old, new = (
            layer.dequantize(torch.float32),
            rounded_stochastically(values, layer.packed, crc32(f"{seed} {name}".encode())),
        )
        change, moved = values - old, new.dequantize(torch.float32) - old
        terms = change * change, change * moved, (change * moved).square()
        sums += torch.stack([one.sum(dtype=torch.float64) for one in terms]).cpu()
        layer.load_state_dict(layer.state_dict() | (dense.state_dict() if layer is merged else {}) | {**new.planes})
    return merged


def _weights(dense: Any, packed: Any) -> dict[str, Tensor]:
    """Return the dense module's values for each packed layer within `packed`, itself included."""
    if isinstance(packed, PackedLinear):
        return {"": dense.weight}
    parts = {part: as_rows(dense, getattr(dense, end)) for end, part in weights_of(dense).items()}
    if "gate_up" in parts:
        both = in_packed_order(dense, packed, parts.pop("gate_up"))
        parts |= {"gate_up": both} if packed.gate_up else dict(zip(("gate", "up"), both.chunk(2, 1), strict=True))
    return parts

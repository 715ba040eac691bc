"""The record of the formats that weights had before PEFT merged adapters into them, and so made them dense.

Their values still lie close to that format's levels. Rounding to nearest would put them back there, less the tuning.
"""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

from torch import Tensor

from quantplan.calibration.codebooks import codebook_of
from quantplan.calibration.stochastic import rounded_stochastically
from quantplan.torch import PackedLinear, PackedWeight
from quantplan.torch.integrations.peft import MERGED_FROM


def merged_from(model: Any) -> dict[str, str]:
    """Return the old layout of each such layer or stack that is still dense, even if it was saved since."""
    record, modules = {**getattr(model.config, MERGED_FROM, {})}, dict(model.named_modules())
    for name, module in modules.items():
        record |= {f"{name}.{part}".removesuffix("."): old for part, old in vars(module).get(MERGED_FROM, {}).items()}
    return {name: old for name, old in record.items() if not isinstance(modules.get(name), PackedLinear)}


def record_merged(model: Any) -> None:
    """Bring the record in the model's config up to date."""
    record = merged_from(model)
    vars(model.config).pop(MERGED_FROM, None)
    vars(model.config).update({MERGED_FROM: record} if record else {})


def was_merged_from(record: Mapping[str, str], name: str, weight: PackedWeight) -> bool:
    return record.get(name) == str(weight.format.layout(*weight.shape[-2:])) and codebook_of(weight.format) is not None


def keeping_tuning(config: Any, name: str, values: Tensor, nearest: PackedLinear) -> PackedLinear:
    """Return `nearest`, which is `values` rounded to nearest, unless they were merged from that very format."""
    if not was_merged_from(getattr(config, MERGED_FROM, {}), name, nearest.packed):
        return nearest
    return nearest.from_packed(rounded_stochastically(values, nearest.packed, crc32(name.encode())))

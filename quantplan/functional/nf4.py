"""bitsandbytes' 4-bit codes."""

from typing import Any, NamedTuple, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import TensorFields, call
from quantplan.ops import nf4
from quantplan.ops.nf4 import Levels


class Nf4Fields(TensorFields, total=False):
    block_size: int


class Nf4DecodingFields(Nf4Fields, total=False):
    levels: Levels


class Nf4Codes(NamedTuple):
    """Flat codes, and each block's largest magnitude."""

    codes: Any
    absmax: Any


def nf4_quantize(
    input: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[Nf4Fields]
) -> Nf4Codes:
    """Flat NF4 codes and their `absmax`, as bitsandbytes stores them."""
    done = call(nf4.NF4_QUANTIZE, {"input": input}, fields, out, preference)
    return Nf4Codes(done["output"], done["absmax"])


def nf4_dequantize(
    input: Any,
    absmax: Any,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[Nf4DecodingFields],
) -> Any:
    """The weights in `shape`, or else flat and two for each byte."""
    return call(nf4.NF4_DEQUANTIZE, {"input": input, "absmax": absmax}, fields, out, preference)["output"]

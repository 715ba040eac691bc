"""Affine codes, with scales that are given or computed."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.core.vocabulary import QuantizeKindLike
from quantplan.functional.calls import TensorFields, call
from quantplan.interop.elements import ElementLike, FloatLike
from quantplan.ops import affine, dynamic
from quantplan.ops.dynamic import Activation, Mode
from quantplan.planning.quantization import Division, Rounding


class AffineFields(TensorFields, total=False):
    kind: QuantizeKindLike
    axis: int | None
    group_size: int | None
    block_shape: Sequence[int] | None
    quantized: ElementLike
    q_min: int | None
    q_max: int | None
    scale_element: FloatLike | None
    division: Division


class ScaleFields(AffineFields, total=False):
    mode: Mode


class QuantizeFields(AffineFields, total=False):
    rounding: Rounding


class DynamicQuantizeFields(ScaleFields, QuantizeFields):
    pass


class FakeQuantizeFields(AffineFields, total=False):
    learnable: bool


class GatedQuantizeFields(AffineFields, total=False):
    activation: Activation
    dynamic: bool


class Scales(NamedTuple):
    """Computed scales, with zero points if they are asymmetric."""

    scale: Any
    zero_point: Any = None


class Quantized(NamedTuple):
    """Codes, and what `dequantize` needs beside them."""

    codes: Any
    scale: Any
    zero_point: Any = None


def quantize(
    input: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    seed: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[QuantizeFields],
) -> Any:
    """The codes: s8 unless `quantized` says otherwise, and two to a u8 for s4 and u4."""
    operands = {"input": input, "scale": scale, "zero_point": zero_point, "seed": seed}
    return call(affine.QUANTIZE, operands, fields, out, preference)["output"]


def dequantize(
    input: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[AffineFields],
) -> Any:
    """The values of codes. `quantized` is their own type, so it need only be given for s4 and u4."""
    operands = {"input": input, "scale": scale, "zero_point": zero_point}
    return call(affine.DEQUANTIZE, operands, fields, out, preference)["output"]


def fake_quantize(
    input: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[FakeQuantizeFields],
) -> Any:
    """The values that the codes of `input` stand for."""
    operands = {"input": input, "scale": scale, "zero_point": zero_point}
    return call(affine.FAKE_QUANTIZE, operands, fields, out, preference)["output"]


def compute_scale(
    input: Any,
    scale_ub: Any = None,
    valid_rows: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[ScaleFields],
) -> Scales:
    """The scale of each block, and its zero point if `mode` is asymmetric."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}
    done = call(dynamic.COMPUTE_SCALE, operands, fields, out, preference)
    return Scales(done["scale"], done.get("zero_point"))


def dynamic_quantize(
    input: Any,
    scale_ub: Any = None,
    valid_rows: Any = None,
    *,
    seed: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[DynamicQuantizeFields],
) -> Quantized:
    """What `compute_scale` and then `quantize` give."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows, "seed": seed}
    done = call(dynamic.DYNAMIC_QUANTIZE, operands, fields, out, preference)
    return Quantized(done["output"], done["scale"], done.get("zero_point"))


def gated_quantize(
    gate: Any,
    up: Any,
    scale: Any = None,
    scale_ub: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[GatedQuantizeFields],
) -> Quantized:
    """The codes of `activation(gate) * up`, and their scale, which is computed if none is given."""
    operands = {"gate": gate, "up": up, "scale": scale, "scale_ub": scale_ub}
    done = call(dynamic.GATED_QUANTIZE, operands, fields, out, preference)
    return Quantized(done["output"], done["scale"])

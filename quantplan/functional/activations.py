"""Activations, plain and gated."""

from collections.abc import Sequence
from typing import Any, Required, Unpack

from quantplan.core.names import UnaryKindLike
from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import TensorFields, call
from quantplan.ops import gated
from quantplan.ops.gated import GatedKindLike, GatePlace
from quantplan.ops.unary import UNARY


class UnaryFields(TensorFields, total=False):
    kind: Required[UnaryKindLike]
    params: Sequence[float] | None


class GatedFields(TensorFields, total=False):
    kind: Required[GatedKindLike]
    axis: int
    gate: GatePlace
    alpha: float | None
    limit: float | None


def unary(x: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[UnaryFields]) -> Any:
    """The function `kind` of each element."""
    return call(UNARY, {"x": x}, fields, out, preference)["y"]


def gated_activation(
    x: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[GatedFields]
) -> Any:
    """`a * g(b)`, for the halves `a` and `b` of `x` along `axis`. `gate` says where `b` lies."""
    return call(gated.GATED_ACTIVATION, {"x": x}, fields, out, preference)["y"]

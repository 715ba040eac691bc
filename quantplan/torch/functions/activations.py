"""Activations, plain and gated."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.activations import GatedFields, UnaryFields
from quantplan.ops import gated
from quantplan.ops.unary import UNARY
from quantplan.torch.dispatch.calls import call


def unary(x: Tensor, **fields: Unpack[UnaryFields]) -> Any:
    """Every kind but `lgamma` has a gradient."""
    return call(UNARY, {"x": x}, fields)


def gated_activation(x: Tensor, **fields: Unpack[GatedFields]) -> Any:
    """`a * g(b)` for the halves of `x`, with a gradient."""
    return call(gated.GATED_ACTIVATION, {"x": x}, fields)

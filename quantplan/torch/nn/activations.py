"""Turning 8-bit activations on for a model's packed layers."""

from numbers import Integral
from typing import TypeVar

from torch import nn

from quantplan.interop.elements import ElementKind, ElementLike
from quantplan.ops.gemm.descriptor import CODES
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.nn.linear import PackedLinear

Module = TypeVar("Module", bound=nn.Module)


def quantize_activations(
    module: Module, quantized: ElementLike | None = "s8", *, min_tokens: int | None = None, backward: bool = False
) -> Module:
    """Have each packed layer in `module` quantize its input to s8 or fp8e4m3, token by token. `None` turns that off.

    Calls of fewer than `min_tokens` keep float activations. The default is where 8 bits become faster, and with 0 a
    token's result in s8 does not depend on the rest of its batch. `backward` quantizes the output's gradient too,
    except for experts. A `ScaledLinear` keeps its own scheme.
    """
    codes = checked_codes(quantized)
    if min_tokens is not None and (
        not isinstance(min_tokens, Integral) or isinstance(min_tokens, bool) or min_tokens < 0
    ):
        raise InvalidProblemError(f"min_tokens: expected None or an integer from 0, got {min_tokens!r}")
    if not (layers := [one for one in module.modules() if isinstance(one, PackedLinear)]) and codes:
        raise InvalidProblemError("module: expected a packed layer in it: quantize its weights first")
    for layer in layers:
        layer._quantize_activations(codes, None if min_tokens is None else int(min_tokens), bool(backward))
    return module


def checked_codes(quantized: ElementLike | None, name: str = "quantized") -> str | None:
    try:
        if quantized is None or ElementKind(quantized) in CODES:
            return None if quantized is None else ElementKind(quantized).value
    except ValueError:
        pass
    raise InvalidProblemError(f"{name}: expected None or one of {', '.join(CODES)}, got {quantized!r}")

"""The ops under `torch.ops.quantplan`. `Library.impl` costs a quarter of the host time of `custom_op`.

An op takes its tensors in order, and the descriptor's fields as keywords. An operand that is given as a number comes
as the keyword `<name>_value`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from quantplan import functional
from quantplan.functional import table
from quantplan.functional.calls import Function
from quantplan.torch import shapes

LIBRARY = torch.library.Library("quantplan", "DEF")
NUMBERS = {name: f"{name}_value" for name in ("scale", "zero_point", "scale_ub", "valid_rows", "global_scale")}
FIELD_TYPES = {
    **dict.fromkeys(("axis", "group_size", "q_min", "q_max", "block_size"), "int"),
    **dict.fromkeys(("m", "n", "k"), "SymInt"),
    "shape": "SymInt[]",
    "block_shape": "int[]",
    "params": "float[]",
    "dynamic": "bool",
}  # every other is a string


def _define(name: str, function: Function, operands: str, results: Callable[..., Any], run: Any = None) -> None:
    """`operands` marks with `?` those that may be `None`. `run` defaults to the function of that name."""
    names, run = [operand.rstrip("?") for operand in operands.split()], run or getattr(functional, name)
    numbers = {NUMBERS[one]: place for place, one in enumerate(names) if one in NUMBERS}
    many = results.__annotations__["return"] is not torch.Tensor
    tensors = [f"Tensor{'?' * operand.endswith('?')} {operand.rstrip('?')}" for operand in operands.split()]
    keywords = [f"Scalar? {number}=None" for number in numbers]
    keywords += [f"{FIELD_TYPES.get(field, 'str')}? {field}=None" for field in function.descriptor.model_fields]
    schema = f"{name}({', '.join([*tensors, '*', *keywords])}) -> Tensor{'[]' * many}"

    def operands_of(tensors: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        values = [*tensors]
        for keyword, place in numbers.items():
            values[place] = keywords.pop(keyword, values[place])
        return values

    def real(*given: Any, **fields: Any) -> Any:
        values = operands_of(given, fields)
        with torch.no_grad():
            result = run(*values, **fields)
        if not many:
            return result
        return [one for one in result if one is not None and not any(one is value for value in values)]

    def fake(*given: Any, **fields: Any) -> Any:
        return results(function, *operands_of(given, fields), **fields)

    LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantplan::{name}", fake, lib=LIBRARY)


def _define_backward(name: str, function: Function, operands: str, output: str) -> None:
    def run(*values: Any, **fields: Any) -> Any:
        return function(dict(zip(operands.replace("?", "").split(), values, strict=True)), fields)[output]

    _define(name, function, operands, shapes.floats, run)


def _with_autocast(name: str, device: str, activation: torch.Tensor, *others: Any, **fields: Any) -> Any:
    """Like `linear`, but the weight's f32 scales stay as they are."""
    if activation.is_floating_point() and activation.dtype != torch.float64:
        activation = activation.to(torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return getattr(torch.ops.quantplan, name).default(activation, *others, **fields)


_define("quantize", table.QUANTIZE, "input scale? zero_point?", shapes.codes)
_define("dequantize", table.DEQUANTIZE, "input scale? zero_point?", shapes.floats)
_define("fake_quantize", table.FAKE_QUANTIZE, "input scale? zero_point?", shapes.floats)
_define("compute_scale", table.COMPUTE_SCALE, "input scale_ub? valid_rows?", shapes.scales)
_define("dynamic_quantize", table.DYNAMIC_QUANTIZE, "input scale_ub? valid_rows?", shapes.codes_and_scales)
_define("gated_quantize", table.GATED_QUANTIZE, "gate up scale? scale_ub?", shapes.gated_codes)
_define("mx_quantize", table.MX_QUANTIZE, "input global_scale?", shapes.mx_codes)
_define("mx_dequantize", table.MX_DEQUANTIZE, "input scale? global_scale?", shapes.floats)
_define("unary", table.UNARY, "x", shapes.floats)
_define("gated_activation", table.GATED_ACTIVATION, "x", shapes.half)
_define("nf4_quantize", table.NF4_QUANTIZE, "input", shapes.nf4_codes)
_define("nf4_dequantize", table.NF4_DEQUANTIZE, "input absmax", shapes.floats)
_define("nf4_gemm", table.NF4_GEMM, "activation weight absmax bias?", shapes.product)
_define("gguf_dequantize", table.GGUF_DEQUANTIZE, "input", shapes.floats)
_define("gguf_gemm", table.GGUF_GEMM, "activation weight bias?", shapes.product)
_define_backward("fake_quantize_backward", table.FAKE_QUANTIZE_BACKWARD, "input scale? zero_point? d_output", "d_input")
_define_backward("unary_backward", table.UNARY_BACKWARD, "dy x? y?", "dx")
_define_backward("gated_activation_backward", table.GATED_ACTIVATION_BACKWARD, "x dy", "dx")

for _name in ("nf4_gemm", "gguf_gemm"):
    for _device in ("cpu", "cuda"):
        LIBRARY.impl(_name, partial(_with_autocast, _name, _device), f"Autocast{_device.upper()}")

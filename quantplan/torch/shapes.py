"""The shape and type of each op's results, for `torch.compile`. Extents may be symbolic, so no plan can be asked."""

from math import prod
from typing import Any

from torch import Tensor

from quantplan.elements import ElementKind
from quantplan.functional.arrays import torch_type
from quantplan.functional.calls import Function
from quantplan.functional.fields import Fields, of_activation
from quantplan.operands import Operand
from quantplan.ops.gated import half_shape
from quantplan.ops.granularity import scale_shape
from quantplan.ops.microscaling import mx_operands
from quantplan.ops.nf4 import nf4_operands
from quantplan.ops.quantization import codes_operand


def _like(x: Tensor, *operands: Operand) -> list[Tensor]:
    return [x.new_empty(operand.shape, dtype=torch_type(operand.element)) for operand in operands]


def _stand_in(function: Function, x: Tensor, fields: Fields) -> Any:
    """A descriptor with the call's fields and their defaults, and with only the rank of its shape."""
    return function.descriptor(**{**function.infer((), x.dtype, fields), "shape": (2,) * x.dim()})


def floats(function: Function, x: Tensor, *others: Any, **fields: Any) -> Tensor:
    inferred = function.infer(tuple(x.shape), x.dtype, fields)
    return x.new_empty(inferred["shape"], dtype=torch_type(ElementKind(inferred["element"])))


def codes(function: Function, x: Tensor, *others: Any, **fields: Any) -> Tensor:
    return _like(x, codes_operand(tuple(x.shape), _stand_in(function, x, fields).quantized, "output"))[0]


def scales(function: Function, x: Tensor, *others: Any, **fields: Any) -> list[Tensor]:
    desc = _stand_in(function, x, fields)
    elements = desc.scale_element, *[ElementKind.I32] * (getattr(desc, "mode", None) == "asymmetric")
    return _like(x, *(Operand(scale_shape(desc, tuple(x.shape)), element, "output") for element in elements))


def codes_and_scales(function: Function, x: Tensor, *others: Any, **fields: Any) -> list[Tensor]:
    return [codes(function, x, **fields), *scales(function, x, **fields)]


def gated_codes(function: Function, gate: Tensor, up: Tensor, scale: Any, scale_ub: Any, **fields: Any) -> list[Tensor]:
    return codes_and_scales(function, gate, **fields)[: 1 + (scale is None)]


def mx_codes(function: Function, x: Tensor, *others: Any, **fields: Any) -> list[Tensor]:
    return _like(x, *mx_operands(_stand_in(function, x, fields).format, tuple(x.shape), "output"))


def nf4_codes(function: Function, x: Tensor, **fields: Any) -> list[Tensor]:
    return _like(x, *nf4_operands(x.numel(), _stand_in(function, x, fields).block_size, "output"))


def half(function: Function, x: Tensor, **fields: Any) -> Tensor:
    return x.new_empty(half_shape(tuple(x.shape), _stand_in(function, x, fields).axis))


def product(function: Function, x: Tensor, weight: Tensor, *others: Any, **fields: Any) -> Tensor:
    n = of_activation(tuple(x.shape), x.dtype, {**fields, "weight_bytes": prod(weight.shape)})["n"]
    return x.new_empty((*x.shape[:-1], n))

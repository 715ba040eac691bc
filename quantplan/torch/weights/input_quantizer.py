"""Quantizing a layer's input, for a GEMM whose two operands are both codes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantplan.core.op import Fields, Op
from quantplan.core.plan import Descriptor
from quantplan.ops.affine import FAKE_QUANTIZE_BACKWARD, QUANTIZE
from quantplan.ops.dynamic import DYNAMIC_QUANTIZE
from quantplan.torch.dispatch.calls import call
from quantplan_kernels.jobs.gemm import GROUP


@dataclass(frozen=True)
class InputQuantizer:
    """A static one has its scale and zero point in the planes `activation_scale` and `activation_zero_point`."""

    quantized: str
    kind: str
    dynamic: bool
    mode: str

    @property
    def op(self) -> Op:
        return DYNAMIC_QUANTIZE if self.dynamic else QUANTIZE

    @property
    def fields(self) -> Fields:
        size = {"group_size": GROUP} if self.kind == "per_group" else {}
        return {"quantized": self.quantized, "kind": self.kind, **size, **({"mode": self.mode} if self.dynamic else {})}

    def for_experts(self) -> "InputQuantizer":
        """Each expert has a static scale of its own, so each routed token has one."""
        return self if self.dynamic else InputQuantizer(self.quantized, "per_token", False, self.mode)

    def quantize(self, input: Tensor, planes: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the GEMM's `activation`, and its scale and zero point if they were computed."""
        if not self.dynamic:
            return {"activation": call(QUANTIZE, _static_operands(input, planes), self.fields)}
        results = call(DYNAMIC_QUANTIZE, {"input": input}, self.fields)
        return dict(zip(("activation", "activation_scale", "activation_zero_point"), results, strict=False))

    def mask(self, gradient: Tensor, input: Any, planes: Mapping[str, Tensor]) -> Any:
        """Zero the gradient wherever a static scale clamped the input, as `fake_quantize` does."""
        if self.dynamic:
            return gradient
        return call(FAKE_QUANTIZE_BACKWARD, {**_static_operands(input, planes), "d_output": gradient}, self.fields)

    def descriptors(self, shape: tuple[int, int], dtype: torch.dtype) -> Iterator[Descriptor[Any]]:
        for op in [DYNAMIC_QUANTIZE] if self.dynamic else [QUANTIZE, FAKE_QUANTIZE_BACKWARD]:
            yield op.descriptor(element=dtype, shape=shape, **self.fields)


def _static_operands(input: Tensor, planes: Mapping[str, Tensor]) -> dict[str, Any]:
    return {"input": input, "scale": planes["activation_scale"], "zero_point": planes.get("activation_zero_point")}

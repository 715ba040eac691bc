"""A linear layer that trains through quantization, and then becomes the packed layer that it stood for."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantplan.functional.gemm import AffineWeightFields
from quantplan.interop.elements import ElementKind
from quantplan.ops.microscaling import MxFakeQuantizeDescriptor
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.formats.affine import GRANULARITY, AffineLinear, weight_fields
from quantplan.torch.formats.mx import MxLinear, nvfp4_global_scale
from quantplan.torch.formats.scaled import ScaledLinear
from quantplan.torch.functions.affine import quantize
from quantplan.torch.functions.microscaling import mx_fake_quantize, mx_quantize
from quantplan.torch.nn.unpacking import conv1d_of, remember_conv1d
from quantplan.torch.qat.fake_quantize import FakeQuantize
from quantplan_kernels.jobs.gemm import GROUP


class MxRounding(nn.Module):
    """`mx_fake_quantize`, with NVFP4's global scale from each input."""

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        desc = MxFakeQuantizeDescriptor(element="f32", shape=(32,), **fields)
        self.fields: Any = desc.model_dump(include={"format", "scale_rounding"}, exclude_none=True)

    def global_scale(self, input: Tensor) -> Tensor | None:
        return nvfp4_global_scale(input) if self.fields["format"] == "nvfp4" else None

    def forward(self, input: Tensor) -> Any:
        return mx_fake_quantize(input, self.global_scale(input), **self.fields)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.fields.items())


class FakeQuantizedLinear(nn.Module):
    """`nn.Linear` on its weight and its input as quantizing would leave them.

    `weight` and `activation` have `FakeQuantize`'s keywords, or with a `format` those of `mx_fake_quantize`. Unless
    told, a weight has a scale for each row, and an input one for each token, or one in all if that is kept or learnt.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight: Mapping[str, Any],
        activation: Mapping[str, Any] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        self.in_features, self.out_features, self.weight = in_features, out_features, dense.weight
        self.bias: nn.Parameter | None = dense.bias
        sizes = {"shape": (out_features, in_features)} if weight.get("learnable") else {}
        self.weight_quantizer = _quantizer(weight if "format" in weight else weight_fields(weight) | sizes, device)
        if activation is not None and not activation.keys() & {"format", *GRANULARITY}:
            is_static = activation.get("momentum") or activation.get("learnable")
            activation = {"kind": "per_tensor" if is_static else "per_token", **activation}
        self.activation_quantizer = None if activation is None else _quantizer(activation, device)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, weight: Mapping[str, Any], activation: Mapping[str, Any] | None = None
    ) -> Self:
        """It shares the parameters of `linear`."""
        layer = cls(linear.in_features, linear.out_features, False, weight=weight, activation=activation, device="meta")
        layer.weight, layer.bias = linear.get_parameter("weight"), linear.bias
        for quantizer in layer.children():
            if isinstance(quantizer, FakeQuantize):
                quantizer.to_empty(device=layer.weight.device).reset_parameters()
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        rounded = input if self.activation_quantizer is None else self.activation_quantizer(input)
        return nn.functional.linear(rounded, self.weight_quantizer(self.weight), self.bias)

    def to_packed(self) -> AffineLinear | MxLinear | ScaledLinear:
        """The layer with just the codes and scales that this one has in evaluation."""
        remember_conv1d(layer := self._packed(), conv1d_of(self))
        return layer

    @torch.no_grad()
    def _packed(self) -> AffineLinear | MxLinear | ScaledLinear:
        weight, of_weight, of_input = self.weight.detach(), self.weight_quantizer, self.activation_quantizer
        common: Any = {"in_features": self.in_features, "dtype": weight.dtype}
        if isinstance(of_input, FakeQuantize) and not of_input._has_observed():
            raise InvalidProblemError("activation: expected a scale, and it has met no input: train on a batch first")
        if isinstance(of_weight, FakeQuantize) and of_weight.momentum and not of_weight.range.any() and weight.any():
            raise InvalidProblemError("weight: expected a range, and it has met no weight: train on a batch first")
        if of_input is not None:
            return _scaled(weight, self.bias, of_weight, of_input).to(weight.dtype).train(self.training)
        if isinstance(of_weight, MxRounding):
            global_scale, format = of_weight.global_scale(weight), of_weight.fields["format"]
            planes = mx_quantize(weight, global_scale, **of_weight.fields)
            return MxLinear.from_codes(*planes, global_scale, self.bias, format=format, **common).train(self.training)
        scale, zero_point = of_weight.scales(weight)
        codes = quantize(weight, scale, zero_point, **of_weight.fields)
        if zero_point is not None and of_weight.fields["q_min"] >= 0:
            zero_point = zero_point.to(torch.uint8)
        own = {name: value for name, value in of_weight.fields.items() if name in AffineWeightFields.__annotations__}
        return AffineLinear.from_codes(codes, scale, zero_point, self.bias, **common, **own).train(self.training)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


def _quantizer(fields: Mapping[str, Any], device: Any) -> FakeQuantize | MxRounding:
    return MxRounding(**fields) if "format" in fields else FakeQuantize(**fields, device=device)


def _scaled(weight: Tensor, bias: Any, of_weight: Any, of_input: Any) -> ScaledLinear:
    """Codes of fewer bits are stored as s8."""
    if isinstance(of_weight, MxRounding) or isinstance(of_input, MxRounding):
        raise UnsupportedError("activation: no packed layer has an MX format and a quantized input")
    inputs, weights, quantized = of_input.fields, of_weight.fields, of_input.fields["quantized"]
    served: Any = {"quantized": quantized, "kind": inputs["kind"]}
    served |= {"group_size": GROUP} if inputs["kind"] == "per_group" else {}
    if quantized not in ("s8", "fp8e4m3") or inputs["kind"] == "per_channel" or inputs != FakeQuantize(**served).fields:
        raise UnsupportedError(f"activation: expected all of s8 or fp8e4m3, as ScaledLinear quantizes it, got {inputs}")
    fits = (
        weights["quantized"] in ({"s8", "s4"} if quantized == "s8" else {quantized}) and of_weight.mode == "symmetric"
    )
    if not fits or weights.get("axis", 0) or weights.get("block_shape", (GROUP, GROUP)) != (GROUP, GROUP):
        raise UnsupportedError(f"weight: expected symmetric {quantized} by tensor, row or block of 128, got {weights}")
    scale, _ = of_weight.scales(weight)
    codes = quantize(weight, scale, **weights | {"quantized": ElementKind(quantized)})
    static = of_input.scales() if of_input.momentum or of_input.learnable else (None, None)
    how: Any = {"weight_kind": weights["kind"], "activation_kind": inputs["kind"], "mode": of_input.mode}
    return ScaledLinear.from_codes(
        codes, scale, bias, activation_scale=static[0], activation_zero_point=static[1], **how
    )

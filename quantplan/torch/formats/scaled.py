"""W8A8 and FP8: 8-bit weights, whose input is quantized to the same codes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypedDict, Unpack

import torch
from torch import Tensor, nn

from quantplan.core.op import Fields
from quantplan.core.vocabulary import QuantizeKindLike
from quantplan.interop.elements import ElementKind, ElementLike
from quantplan.ops.dynamic import Mode
from quantplan.ops.scaled_gemm import SCALED_GEMM, ScaledGemmDescriptor, weight_kind_of
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.formats.affine import AffineFormat
from quantplan.torch.functions.affine import dynamic_quantize
from quantplan.torch.nn.hooks import current_weight
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.weights.format import Cell, Format
from quantplan.torch.weights.input_quantizer import InputQuantizer
from quantplan.torch.weights.layout import Layout
from quantplan.torch.weights.packed_weight import PackedWeight
from quantplan_kernels.jobs.gemm import GROUP

_GRANULARITIES: Mapping[str, Any] = {
    "per_tensor": {"kind": "per_tensor"},
    "per_channel": {"kind": "per_channel", "axis": 0},
    "per_block": {"kind": "per_block", "block_shape": (GROUP, GROUP)},
}


@dataclass(frozen=True)
class ScaledFormat(Format):
    quantized: str
    weight_kind: str
    activation_kind: str
    dynamic: bool
    mode: str
    op = SCALED_GEMM

    @property
    def quantizer(self) -> InputQuantizer:
        return InputQuantizer(self.quantized, self.activation_kind, self.dynamic, self.mode)

    def cells(self, k: int) -> dict[str, Cell]:
        static = [] if self.dynamic else ["activation_scale", *["activation_zero_point"] * (self.mode == "asymmetric")]
        cells = {"weight": Cell(), "weight_scale": self._affine().cells(k)["scale"]}
        return cells | dict.fromkeys(static, Cell(None, None))

    def layout(self, n: int, k: int) -> Layout:
        block_size = {"per_tensor": n * k, "per_channel": k, "per_block": GROUP**2}[self.weight_kind]
        return Layout(f"{self.quantized} {self.weight_kind}", n, k, block_size)

    def gemm_fields(self) -> Fields:
        return {"quantized": self.quantized, "activation_kind": self.activation_kind, "weight_kind": self.weight_kind}

    def by_row(self) -> Self:
        return replace(self, weight_kind="per_channel") if self.weight_kind == "per_tensor" else self

    def weight_only(self, weight: PackedWeight) -> PackedWeight:
        planes = {"weight": weight.planes["weight"], "scale": weight.planes["weight_scale"]}
        return PackedWeight(self._affine(), weight.shape, planes, weight.dtype)

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Any:
        return self.weight_only(weight).dequantize(dtype)

    def decode_rows(self, weight: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Any:
        return self._affine().decode_rows(self.weight_only(weight), ids, dtype)

    def _affine(self) -> AffineFormat:
        return AffineFormat(quantized=self.quantized, **_GRANULARITIES[self.weight_kind])


class ScaledLinearFields(TypedDict, total=False):
    quantized: ElementLike
    weight_kind: QuantizeKindLike
    activation_kind: QuantizeKindLike | None
    dynamic: bool
    mode: Mode


class ScaledLinear(PackedLinear, format=ScaledFormat):
    """`nn.Linear` on s8 or FP8 weights, which quantizes its input to the same codes. Gradients pass straight through.

    `activation_kind` is `per_token` unless the weight is `per_block`, which takes `per_group`. With `dynamic=False` it
    is `per_tensor`, and the layer holds the `activation_scale`. `mode="asymmetric"` gives s8 inputs a zero point.
    """

    weight_scale: Tensor
    activation_scale: Tensor | None
    activation_zero_point: Tensor | None
    _presets: ClassVar = {"w8a8": {"quantized": "s8"}, "fp8": {"quantized": "fp8e4m3"}}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        quantized: ElementLike = "s8",
        weight_kind: QuantizeKindLike = "per_channel",
        activation_kind: QuantizeKindLike | None = None,
        dynamic: bool = True,
        mode: Mode = "symmetric",
        experts: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        usual: Any = "per_tensor" if not dynamic else "per_group" if weight_kind == "per_block" else "per_token"
        desc = ScaledGemmDescriptor(
            element="f32",
            m=1,
            n=out_features,
            k=in_features,
            quantized=quantized,
            weight_kind=weight_kind,
            activation_kind=activation_kind or usual,
        )
        kinds = str(desc.weight_kind), str(desc.activation_kind)
        if mode not in ("symmetric", "asymmetric"):
            raise InvalidProblemError(f"mode: expected symmetric or asymmetric, got {mode!r}")
        if mode == "asymmetric" and "activation_zero_point" not in SCALED_GEMM.operands(desc):
            got = f"{desc.quantized} {kinds[1]}"
            raise InvalidProblemError(f"mode: an activation_zero_point needs s8 per_tensor or per_token, got {got}")
        if not dynamic and kinds[1] != "per_tensor":
            raise InvalidProblemError(f"activation_kind: a static scale is per_tensor, not {kinds[1]}")
        format = ScaledFormat(str(desc.quantized), *kinds, bool(dynamic), mode)
        super().__init__(format, desc.k, desc.n, bias, experts, device, dtype)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        activation_scale: Any = None,
        activation_zero_point: Any = None,
        **fields: Unpack[ScaledLinearFields],
    ) -> Self:
        """Quantizes the weight symmetrically, on its own device. A layer on meta gives an empty one there."""
        dense, static = current_weight(linear), _static(activation_scale, activation_zero_point)
        layer = cls._empty(linear.in_features, linear.out_features, dense, dense.dtype, static, fields)
        own = layer.settings()
        granularity = _GRANULARITIES[own["weight_kind"]]
        codes, scale, _ = dynamic_quantize(dense.detach(), quantized=own["quantized"], **granularity)
        return layer._holding(linear.bias, weight=codes, weight_scale=scale, **static).train(linear.training)

    @classmethod
    def from_codes(
        cls,
        weight: Tensor,
        weight_scale: Any,
        bias: Tensor | None = None,
        *,
        activation_scale: Any = None,
        activation_zero_point: Any = None,
        **fields: Unpack[ScaledLinearFields],
    ) -> Self:
        """Shares a checkpoint's tensors, which tell `quantized` and `weight_kind`. Narrow scales widen to f32.

        A given `activation_scale` is static and `per_tensor`. With none, each input is quantized dynamically.
        """
        if weight.dim() != 2 or weight.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise InvalidProblemError(
                f"weight: expected a matrix of int8 or float8_e4m3fn, got {weight.dtype} of shape {tuple(weight.shape)}"
            )
        (n, k), scale = weight.shape, torch.as_tensor(weight_scale)
        kind = weight_kind_of(n, k, tuple(scale.shape))
        if scale.numel() == 1 and fields.get("activation_kind") == "per_group":  # a weight of just one block
            kind = "per_block"
        found = {"quantized": ElementKind(weight.dtype), "weight_kind": kind, **fields}
        layer = cls._empty(k, n, weight, None, static := _static(activation_scale, activation_zero_point), found)
        return layer._holding(bias, weight=weight, weight_scale=scale, **static)

    @classmethod
    def _empty(cls, k: int, n: int, weight: Tensor, dtype: Any, static: Fields, fields: Fields) -> Self:
        """A layer on the meta device, with a place for each of the `static` tensors and for no other."""
        implied: Any = {"dynamic": not static, "mode": "asymmetric" if len(static) > 1 else "symmetric"}
        layer = cls(k, n, False, device="meta", dtype=dtype, **{**implied, **fields})
        for name in ("activation_scale", "activation_zero_point"):
            wanted = getattr(layer, name) is not None
            if wanted != (name in static) and not (wanted and weight.is_meta):
                settings = "dynamic={dynamic} and mode={mode!r}".format(**layer.settings())
                raise InvalidProblemError(f"{name}: expected {'one' if wanted else 'None'}, given {settings}")
        return layer


def _static(scale: Any, zero_point: Any) -> dict[str, Tensor]:
    """Those that are given, each as a tensor with no axes."""
    if scale is None and zero_point is not None:
        raise InvalidProblemError("activation_zero_point: expected an activation_scale too, or mode='asymmetric' alone")
    given = {"activation_scale": scale, "activation_zero_point": zero_point}
    tensors = {name: torch.as_tensor(one).detach() for name, one in given.items() if one is not None}
    for name, tensor in tensors.items():
        if tensor.numel() != 1:
            raise InvalidProblemError(f"{name}: expected one number, as it is static, got shape {tuple(tensor.shape)}")
    if zero_point is not None and tensors["activation_zero_point"].is_floating_point():
        raise InvalidProblemError("activation_zero_point: expected an integer, got a float")
    types = {"activation_scale": torch.float32, "activation_zero_point": torch.int32}
    return {name: tensor.reshape(()).to(types[name]) for name, tensor in tensors.items()}

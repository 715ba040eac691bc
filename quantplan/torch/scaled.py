"""The linear layer that quantizes its input too: W8A8 and FP8."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Fields
from quantplan.core.plan import Descriptor
from quantplan.core.vocabulary import QuantizeKindLike
from quantplan.interop import torch_private
from quantplan.interop.elements import ElementKind, ElementLike
from quantplan.interop.torch_private import own_tensors
from quantplan.ops import affine, dynamic
from quantplan.ops.dynamic import Mode
from quantplan.ops.gemm.problem import token_buckets
from quantplan.ops.quantized_gemm import AFFINE_GEMM
from quantplan.ops.scaled_gemm import SCALED_GEMM, ScaledGemmDescriptor, weight_kind_of
from quantplan.ops.scaled_gemm.problem import GROUP
from quantplan.runtime.errors import InvalidProblemError
from quantplan.runtime.forking import lazy
from quantplan.torch.autograd import sum_rows
from quantplan.torch.calls import call, is_watched, may_autocast
from quantplan.torch.checkpoints import Layout
from quantplan.torch.eager import Route
from quantplan.torch.hooks import current_weight
from quantplan.torch.library import autocast
from quantplan.torch.packed import PackedLinear

_GRANULARITIES: Mapping[str, Fields] = {
    "per_channel": {"axis": 0},
    "per_group": {"group_size": GROUP},
    "per_block": {"block_shape": (GROUP, GROUP)},
}


class ScaledLinearFields(TypedDict, total=False):
    quantized: ElementLike
    weight_kind: QuantizeKindLike
    activation_kind: QuantizeKindLike | None
    dynamic: bool
    mode: Mode


@dataclass(frozen=True)
class _Scheme:
    """How a layer's weight and input are quantized."""

    quantized: str
    weight_kind: str
    activation_kind: str
    dynamic: bool
    mode: str

    def __post_init__(self) -> None:
        if self.mode not in ("symmetric", "asymmetric"):
            raise InvalidProblemError(f"mode: expected symmetric or asymmetric, got {self.mode!r}")
        if self.mode == "asymmetric" and (self.quantized != "s8" or self.activation_kind == "per_group"):
            raise InvalidProblemError(
                "mode: an activation_zero_point needs s8 that is per_tensor or per_token, "
                f"got {self.quantized} {self.activation_kind}"
            )

    def of(self, kind: str) -> Fields:
        """The fields of a `Quantize`."""
        return {"quantized": self.quantized, "kind": kind, **_GRANULARITIES.get(kind, {})}

    def of_gemm(self) -> Fields:
        return {"quantized": self.quantized, "activation_kind": self.activation_kind, "weight_kind": self.weight_kind}

    def multiply(
        self, input: Tensor, bias: Any, weight: Tensor, weight_scale: Tensor, ids: Any, scale: Any, zero_point: Any
    ) -> Any:
        fields = self.of(self.activation_kind)
        if self.dynamic:
            codes, scale, *computed = call(dynamic.DYNAMIC_QUANTIZE, {"input": input}, {**fields, "mode": self.mode})
            zero_point = computed[0] if computed else None
        else:
            codes = call(affine.QUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point}, fields)
        operands = {"activation": codes, "activation_scale": scale, "activation_zero_point": zero_point}
        operands |= {"weight": weight, "weight_scale": weight_scale, "bias": bias, "expert_ids": ids}
        return call(SCALED_GEMM, operands, {"element": input.dtype, **self.of_gemm()})

    def dense_product(self, floats: Tensor, weight: Tensor, weight_scale: Tensor, ids: Any, transposed: bool) -> Any:
        """With the weight's values, and no quantizing."""
        if ids is not None:
            operands = {"activation": floats, "weight": weight, "scale": weight_scale, "expert_ids": ids}
            return call(AFFINE_GEMM, operands, {**self.of(self.weight_kind), "transposed": transposed})
        fields = {**self.of(self.weight_kind), "element": floats.dtype}
        values = call(affine.DEQUANTIZE, {"input": weight, "scale": weight_scale}, fields)
        return floats @ (values if transposed else values.T)

    def unclamped(self, gradient: Tensor, input: Tensor | None, scale: Any, zero_point: Any) -> Any:
        """Zero wherever a static scale clamped the input, as in `fake_quantize`."""
        operands = {"input": input, "scale": scale, "zero_point": zero_point, "d_output": gradient}
        return (
            gradient if self.dynamic else call(affine.FAKE_QUANTIZE_BACKWARD, operands, self.of(self.activation_kind))
        )


class _StraightThrough(torch.autograd.Function):
    """The gradients of a dense layer with the weight's values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        scheme: _Scheme,
        input: Tensor,
        bias: Any,
        weight: Tensor,
        weight_scale: Tensor,
        ids: Any,
        scale: Any,
        zero_point: Any,
    ) -> Any:
        return scheme.multiply(input, bias, weight, weight_scale, ids, scale, zero_point)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.scheme, input, _, weight, weight_scale, ids, scale, zero_point = inputs
        ctx.axes = input.dim()
        ctx.save_for_backward(weight, weight_scale, ids, None if ctx.scheme.dynamic else input, scale, zero_point)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight, weight_scale, ids, *clamping = ctx.saved_tensors
        dx = d_bias = None
        if ctx.needs_input_grad[1]:
            dx = ctx.scheme.dense_product(dy, weight, weight_scale, ids, True)
            dx = ctx.scheme.unclamped(dx if dx.dim() == ctx.axes else dx.sum(-2), *clamping)
        if ctx.needs_input_grad[2]:
            d_bias = sum_rows(dy, ids, len(weight))
        return None, dx, d_bias, None, None, None, None, None


class _WithTangent(_StraightThrough):
    """For `torch.func` and forward mode. The compiler refuses a function that has a `jvp`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _StraightThrough.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[3:6], inputs[1], *inputs[6:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (weight, weight_scale, ids, *clamping), (_, of_input, of_bias, *_) = ctx.saved_tensors, tangents
        tangent = ctx.scheme.dense_product(ctx.scheme.unclamped(of_input, *clamping), weight, weight_scale, ids, False)
        if of_bias is not None and ids is not None:
            of_bias = of_bias[ids.clamp(0, len(weight) - 1)] * ((ids >= 0) & (ids < len(weight)))[..., None]
        return tangent if of_bias is None else tangent + of_bias.to(tangent.dtype)


class ScaledLinear(PackedLinear):
    """`nn.Linear` on s8 or FP8 weights, which quantizes its input to the same codes. Gradients pass straight through.

    `activation_kind` is `per_token` unless the weight is `per_block`, which takes `per_group`. With `dynamic=False` it
    is `per_tensor`, and the layer holds the `activation_scale`. `mode="asymmetric"` gives s8 inputs a zero point.
    """

    weight_scale: Tensor
    activation_scale: Tensor | None
    activation_zero_point: Tensor | None
    _op = SCALED_GEMM
    _transient = *PackedLinear._transient, "_routes"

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
        scheme = _Scheme(str(desc.quantized), str(desc.weight_kind), str(desc.activation_kind), bool(dynamic), mode)
        if not dynamic and scheme.activation_kind != "per_tensor":
            raise InvalidProblemError(f"activation_kind: a static scale is per_tensor, not {scheme.activation_kind}")
        operands = SCALED_GEMM.operands(desc)
        planes = {
            "weight": operands["weight"],
            "weight_scale": operands["weight_scale"],
            "activation_scale": None if dynamic else operands["activation_scale"],
            "activation_zero_point": None if dynamic or mode == "symmetric" else operands["activation_zero_point"],
        }
        block_size = {"per_tensor": desc.n * desc.k, "per_channel": desc.k, "per_block": GROUP**2}[scheme.weight_kind]
        layout = Layout(f"{scheme.quantized} {scheme.weight_kind}", desc.n, desc.k, block_size)
        super().__init__(layout, planes, bias, experts, device, dtype)
        self._scheme = self._in_use = scheme
        if experts and not dynamic:  # each slot has its expert's scale
            self._in_use = replace(scheme, activation_kind="per_token")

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
        scheme = layer._scheme
        codes, scale = call(dynamic.DYNAMIC_QUANTIZE, {"input": dense.detach()}, scheme.of(scheme.weight_kind))
        planes = layer._planes() | {"weight": codes, "weight_scale": scale, **static}
        return layer._holding(linear.bias, **planes).train(linear.training)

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
        if scale.squeeze().shape == layer.weight_scale.squeeze().shape:
            scale = scale.reshape(layer.weight_scale.shape)
        return layer._holding(bias, **layer._planes() | {"weight": weight, "weight_scale": scale, **static})

    @classmethod
    def _empty(cls, k: int, n: int, weight: Tensor, dtype: Any, static: Fields, fields: Fields) -> Self:
        """A layer on the meta device, with a place for each of the `static` tensors and for no other."""
        implied: Any = {"dynamic": not static, "mode": "asymmetric" if len(static) > 1 else "symmetric"}
        layer = cls(k, n, False, device="meta", dtype=dtype, **{**implied, **fields})
        for name in ("activation_scale", "activation_zero_point"):
            wanted = getattr(layer, name) is not None
            if wanted != (name in static) and not (wanted and weight.is_meta):
                settings = f"dynamic={layer._scheme.dynamic} and mode={layer._scheme.mode!r}"
                raise InvalidProblemError(f"{name}: expected {'one' if wanted else 'None'}, given {settings}")
        return layer

    def forward(self, input: Tensor, expert_ids: Tensor | None = None) -> Any:
        if (expert_ids is None) is not (self.experts is None):
            raise self._wrong_ids()
        is_plain = not (is_dynamo_compiling() or type(input) is not Tensor or is_watched(input) or may_autocast())
        if is_plain and not (torch.is_grad_enabled() or self.experts) and (result := self._eagerly(input)) is not None:
            return result
        self._check()
        if input.shape[-1:] != (self.in_features,):
            raise InvalidProblemError(f"input: expected {self.in_features} features, got shape {tuple(input.shape)}")
        input, bias = autocast("cuda" if input.is_cuda else "cpu", input), self.bias
        scheme, scale, zero_point = self._in_use, self.activation_scale, self.activation_zero_point
        if expert_ids is not None and scale is not None:
            own = expert_ids.clamp(0, len(scale) - 1)
            scale, zero_point = scale[own], None if zero_point is None else zero_point[own]
            input = input.unsqueeze(-2).expand(*own.shape, -1) if input.dim() == own.dim() else input
        tensors = input, bias, self.weight, self.weight_scale, expert_ids, scale, zero_point
        if torch_private.is_transforming():
            apply: Any = torch.compiler.disable(_WithTangent.apply) if is_dynamo_compiling() else _WithTangent.apply
            return apply(scheme, *tensors)
        if torch.is_grad_enabled() and input.requires_grad:
            return _StraightThrough.apply(scheme, *tensors)  # type: ignore[no-untyped-call]
        return scheme.multiply(*tensors)

    def _eagerly(self, input: Tensor) -> Any:
        """For inference on plain tensors, once a call has found the layer sound."""
        own, (quantizer, names, gemms) = own_tensors(self), self._routes
        if not (own.keys() >= names and own["layout"] is self._checked and input.shape[-1:] == (self.in_features,)):
            return None
        if not (gemm := gemms.get(input.dtype)):
            fields, vet = {"element": input.dtype, **self._scheme.of_gemm()}, self._eager[0].vet
            gemm = gemms[input.dtype] = Route(SCALED_GEMM, fields, vet)
        done = {"input": input, "scale": own["activation_scale"], "zero_point": own["activation_zero_point"]}
        done |= quantizer.run(done)
        own["activation_scale"], own["activation_zero_point"] = done["scale"], done["zero_point"]
        own["activation"] = done["output"]
        return gemm.run(own)["output"]

    @lazy
    def _routes(self) -> tuple[Route, frozenset[str], dict[torch.dtype, Route]]:
        scheme, names = self._scheme, frozenset(["layout", *self._names])
        op, mode = (dynamic.DYNAMIC_QUANTIZE, {"mode": scheme.mode}) if scheme.dynamic else (affine.QUANTIZE, {})
        return Route(op, {**scheme.of(scheme.activation_kind), **mode}), names, {}

    @property
    def _ends_whole(self) -> bool:
        return self._scheme.weight_kind != "per_block" or not self.out_features % GROUP

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings().items())

    def _format_fields(self) -> Fields:
        return asdict(self._scheme)

    def _decoded(self, **fields: Any) -> Any:
        fields = {"element": fields["element"], **self._scheme.of(self._scheme.weight_kind)}
        return call(affine.DEQUANTIZE, {"input": self.weight, "scale": self.weight_scale}, fields)

    def _descriptors(self, tokens: int, dtype: torch.dtype, **routing: Any) -> Iterator[Descriptor[Any]]:
        scheme, sizes = self._in_use, {"element": dtype, "m": tokens, "n": self.out_features, "k": self.in_features}
        sizes |= {"variable_m": True, "experts": self.experts, **routing}
        if self.experts:
            yield AFFINE_GEMM.descriptor(
                **sizes | {"shared_activation": False}, **scheme.of(scheme.weight_kind), transposed=True
            )
            sizes["shared_activation"] = routing["shared_activation"] and scheme.dynamic
        yield SCALED_GEMM.descriptor(**sizes, **scheme.of_gemm())
        for m in token_buckets(tokens * routing.get("top_k", 1)):
            fields = {"element": dtype, "shape": (m, self.in_features), **scheme.of(scheme.activation_kind)}
            if scheme.dynamic:
                yield dynamic.DYNAMIC_QUANTIZE.descriptor(mode=scheme.mode, **fields)
            else:
                yield from (op.descriptor(**fields) for op in (affine.QUANTIZE, affine.FAKE_QUANTIZE_BACKWARD))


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

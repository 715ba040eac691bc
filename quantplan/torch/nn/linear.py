"""The linear layer on a packed weight, whatever the format."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any, ClassVar, Self, Unpack

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Fields
from quantplan.functional.gemm import ProductFields
from quantplan.interop import torch_private
from quantplan.interop.elements import ElementKind
from quantplan.interop.torch_private import own_tensors
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.runtime.forking import lazy
from quantplan.torch.dispatch.calls import is_watched
from quantplan.torch.nn.base import KeepsBuffers, making_state, refuse_rounded
from quantplan.torch.weights.decoded import Decoded, stored
from quantplan.torch.weights.format import FORMATS, Format
from quantplan.torch.weights.layout import Layout
from quantplan.torch.weights.packed_weight import Activations, PackedWeight
from quantplan.torch.weights.product import packed_linear, plain_product
from quantplan.torch.weights.requantizing import row_scales

LAYERS: dict[type[Format], Any] = {}  # the subclass for each format

# These load, move, shard or record a module's tensors by their keys, and compute with none. To them `layer.weight` is
# the codes, as in a state dict. No hook tells a module who is asking, and accelerate checks and casts a value by it.
_STORAGE_HANDLERS = (
    *("accelerate.utils.", "accelerate.hooks"),
    *("transformers.core_model_loading", "transformers.integrations.accelerate"),
    *("torch.nn.modules.module", "torch.distributed.", "torch.export.", "torch._export.", "torch.fx.", "torch.jit."),
)


class PackedLinear(KeepsBuffers, nn.Linear):
    """`nn.Linear` on a `PackedWeight`, whose planes are its buffers, and so are frozen. The bias is a parameter."""

    format: Any
    layout: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    experts: int | None = None  # of a stack, whose planes and bias have a leading axis of so many

    _presets: ClassVar[Mapping[str, Fields]] = {}  # `from_linear`'s keywords for each name in `QuantplanConfig`
    _path = ""  # in its model, for errors
    _checked: Tensor | None = None  # the `layout` that a call has found right
    _dtype = torch.float32  # what a dense layer in its place would have, for when there is no bias to tell
    _activations: Activations | None = None
    _transient = "_checked", "_plain"

    def __init_subclass__(cls, format: type[Format] | None = None) -> None:
        if format:
            LAYERS[format] = cls

    def __init__(
        self,
        format: Format,
        in_features: int,
        out_features: int,
        bias: bool,
        experts: int | None,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)
        self._dtype, stack = dtype or torch.get_default_dtype(), () if experts is None else (experts,)
        self._activations = None  # the class's default would cost the compiler more guards
        planes = self._take_format(format, (*stack, out_features, in_features))
        function: Any = format.op.function
        with making_state():
            for name, plane in planes.items():
                self.register_buffer(name, torch.zeros(plane.shape, dtype=plane.dtype, device=device))
            for name in sorted({*function.inputs[1:]} - {*function.added, *planes, "bias"}):
                self.register_buffer(name, None)
            self.register_buffer("layout", self._layout.stored(device))
            zeros = torch.zeros(self._shape[:-1], dtype=dtype, device=device)
            self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    def _take_format(self, format: Format, shape: tuple[int, ...]) -> dict[str, Tensor]:
        planes = format.empty_planes(shape)
        self._format, self._shape = format, (shape := tuple(map(int, shape)))
        self._layout, self._types = format.layout(*shape[-2:]), {name: one.dtype for name, one in planes.items()}
        self.format, self.out_features, self.in_features, self.block_size = self._layout
        fields, types = (*asdict(format).items(),), (*self._types.items(),)
        self._literals = format.key, fields, shape, (*self._layout,), types
        self.experts = shape[0] if len(shape) == 3 else None
        return planes

    @classmethod
    def from_packed(cls, weight: PackedWeight, bias: Tensor | None = None) -> Self:
        """Return the layer for the weight's format. It shares the planes, and has a copy of the bias."""
        *stack, n, k = weight.shape
        kind: Any = cls if issubclass(cls, LAYERS[type(weight.format)]) else LAYERS[type(weight.format)]
        keywords = {"experts": stack[0] if stack else None, "device": "meta", "dtype": weight.dtype}
        layer: Self = kind(k, n, False, **weight.format.settings(), **keywords)
        layer._activations = weight.activations
        return layer._holding(bias, **weight.planes)

    @classmethod
    def _from_preset(cls, linear: nn.Linear, preset: Fields, fields: Fields) -> Any:
        """Encode a dense layer in one of the `_presets`, with `fields` in place of that one's own."""
        return cls.from_linear(linear, **{**preset, **fields})  # type: ignore[attr-defined]

    @classmethod
    def stack(cls, layers: Sequence[Self]) -> Self:
        """One layer that holds a copy of each as an expert. It is called with `expert_ids` too, as the GEMMs are."""
        if not layers or not isinstance(first := layers[0], cls) or first.experts:
            raise InvalidProblemError(f"layers: expected one or more of {cls.__name__}, none of which is a stack")
        for number, layer in enumerate(layers):
            if type(layer) is not type(first) or layer.settings() != first.settings():
                raise InvalidProblemError(f"layers: expected each to be like {first}, got {layer} as number {number}")
        with making_state():
            bias = None if first.bias is None else torch.stack([one.get_parameter("bias") for one in layers])
            return first.from_packed(PackedWeight.stack([one.packed for one in layers]), bias).train(first.training)

    def expert(self, number: int) -> Self:
        """One of a stack, as a layer that shares its weight and has a copy of its bias."""
        weight = self.packed.expert(number)
        return self.from_packed(weight, None if self.bias is None else self.bias[number]).train(self.training)

    def settings(self) -> dict[str, Any]:
        """The keywords, in plain values, that make an empty layer of this class which can load this one's state."""
        sizes = {"in_features": self.in_features, "out_features": self.out_features, "bias": self.bias is not None}
        return {**sizes, **self._format.settings(), **({"experts": self.experts} if self.experts else {})}

    @property
    def packed(self) -> PackedWeight:
        """The weight, on the layer's own memory."""
        if is_dynamo_compiling():
            return _traced(self)
        self._check()
        return self._unchecked()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight's values, which are decoded for each computation and cannot be written to."""
        if is_dynamo_compiling():
            return self.dequantize()
        if (codes := own_tensors(self).get("weight")) is None:
            raise AttributeError("weight")
        if sys._getframe(1).f_globals.get("__name__", "").startswith(_STORAGE_HANDLERS):
            return codes  # type: ignore[no-any-return]
        like = torch.empty(self._shape, dtype=_float_type(self), device="meta")
        return Decoded(like, codes.device, partial(self.dequantize, like.dtype), self._path or repr(self), codes)

    def forward(
        self,
        input: Tensor,
        expert_ids: Tensor | None = None,
        routing_weights: Tensor | None = None,
        **fields: Unpack[ProductFields],
    ) -> Any:
        if is_dynamo_compiling():  # as at the end, but `self.packed` would be one more guard for each layer
            routing = {"expert_ids": expert_ids, "routing_weights": routing_weights}
            return packed_linear(input, _traced(self), self.bias, **routing, **fields)
        is_dense = expert_ids is None
        fits = is_dense is (self.experts is None) and (routing_weights is None or not torch.is_grad_enabled())
        if fits and type(input) is Tensor and not is_watched(input):
            operands, (product, products, names) = own_tensors(self), self._plain
            if operands.keys() >= names:  # a pruned or parametrized tensor is not among them
                if operands["layout"] is not self._checked:
                    self._check()
                operands["activation"] = input
                if not is_dense or routing_weights is not None:
                    operands["expert_ids"], operands["routing_weights"] = expert_ids, routing_weights
                if (result := (products(**fields) if fields else product)(operands)) is not None:
                    return result
        return packed_linear(
            input, self.packed, self.bias, expert_ids=expert_ids, routing_weights=routing_weights, **fields
        )

    @lazy
    def _plain(self) -> tuple[Callable[[dict[str, Any]], Any], Callable[..., Any], frozenset[str]]:
        """The product for plain calls, what gives the one for some fields, and the tensors that those need."""
        vet, like = partial(_check_types, self._layout, self._types), torch.empty(0, device=self.layout.device)
        hollow = PackedWeight(self._format, self._shape, {"weight": like}, activations=self._activations)
        products = cache(lambda **fields: plain_product(hollow, fields, vet))
        return products(), products, frozenset(["layout", "bias", *self._types])

    def _quantize_activations(
        self, quantized: str | None, min_tokens: int | None = None, backward: bool = False
    ) -> None:
        is_on = quantized and not self._format.quantizer
        self._activations = (
            self._unchecked()._quantizing(str(quantized), min_tokens, backward).activations if is_on else None
        )
        self._derive()

    def _derive(self) -> None:
        """Find the rows' scales now, since a CUDA graph could not keep them."""
        vars(self).pop("_plain", None)
        if self._activations and all(map(torch_private.has_values, (weight := self._unchecked()).planes.values())):
            row_scales(weight)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's `(out, in)` values, or a stack of those. `dtype` defaults to the layer's own."""
        return self.packed.dequantize(dtype)

    def to_linear(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A dense layer with `dequantize(dtype)` as its weight, which trains, and a copy of the bias."""
        if self.experts:
            raise UnsupportedError("a stack is no one linear layer: use expert(number).to_linear()")
        with making_state():
            linear = linear_with(self.dequantize(dtype)).requires_grad_()
            if self.bias is not None:
                linear.bias = nn.Parameter(self.bias.to(linear.weight.dtype, copy=True), self.bias.requires_grad)
        return linear.train(self.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Make it as a new layer is: all zeros."""
        for tensor in (*self._planes().values(), *self.parameters()):
            tensor.zero_()
        self.layout.copy_(self._layout.stored(self.layout.device))

    def extra_repr(self) -> str:
        notes: dict[str, Any] = {
            "bias": self.bias is not None,
            "experts": self.experts,
            "input": self._format.quantizer,
        }
        notes["activations"] = self._activations and self._activations.quantized
        return ", ".join([str(self._layout), *(f"{name}={one}" for name, one in notes.items() if one is not None)])

    def _unchecked(self) -> PackedWeight:
        return PackedWeight(self._format, self._shape, self._planes(), _float_type(self), self._activations)

    def _planes(self) -> dict[str, Tensor]:
        return _tensors_of(self, self._types)

    def _kept(self) -> dict[str, Tensor]:
        return super()._kept() | self._planes()  # which `shardable` makes parameters

    def _buffer_type(self, name: str, own: Tensor) -> torch.dtype:
        return self._types.get(name, own.dtype)

    def _metadata_buffers(self) -> dict[str, Tensor]:
        return {"layout": self._layout.stored("cpu")}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self._unchecked().device)).dtype
        super()._apply(fn, recurse)
        self._derive()
        return self

    def _holding(self, bias: Tensor | None, **planes: Tensor | None) -> Self:
        """Give these tensors to a layer that was made on the meta device. Axes of extent 1 do not count."""
        if bias is not None and bias.shape != self._shape[:-1]:
            raise InvalidProblemError(f"bias: expected shape {self._shape[:-1]}, got {tuple(bias.shape)}")
        held = {name: plane for name, plane in planes.items() if plane is not None}
        device = held["weight"].device
        for name, own in self._planes().items():
            if (plane := held.get(name, own)).squeeze().shape != own.squeeze().shape:
                raise InvalidProblemError(f"{name}: expected shape {tuple(own.shape)}, got {tuple(plane.shape)}")
            held[name] = plane if plane.shape == own.shape else plane.reshape(own.shape)
        with making_state():
            state = {name: tensor.to(device) for name, tensor in (self._metadata_buffers() | held).items()}
            self.bias = None  # an empty one would be missing from the state
            self.load_state_dict(state, assign=True)
            if bias is not None:
                trains = bias.requires_grad or not isinstance(bias, nn.Parameter)
                self.bias = nn.Parameter(bias.to(device, copy=True), trains)
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Refuse, before anything of this layer is written, bytes that would only seem to fit."""
        if (layout := state.get(f"{prefix}layout")) is not None and not layout.is_meta:
            _refuse_another(f"{prefix}weight", self._layout, Layout.read(f"{prefix}layout", layout))
        if (weight := state.get(f"{prefix}weight")) is not None and weight.dtype != self._types["weight"]:
            expected = ElementKind(self._types["weight"])
            raise InvalidProblemError(
                f"{prefix}weight: expected packed {expected}, got {weight.dtype}: load, and then swap"
            )
        super()._load_from_state_dict(state, prefix, *others)
        self._derive()

    def _check(self) -> None:
        """Refuse what loading a state dict would have, for loaders that set the tensors themselves."""
        _check_types(self._layout, self._types, self._planes())
        if self.layout is not self._checked and _check_layout(self.layout, *self._layout):
            self._checked = self.layout

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, stored(value))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from before 0.3 has no `Format`, but attributes that differ by class."""
        super().__setstate__({name: one for name, one in state.items() if name not in ("_own", "_scheme", "_in_use")})  # type: ignore[no-untyped-call]
        if "_format" in state:
            return
        own, settings = own_tensors(self), {"format": self.format}
        if "absmax" in own:
            settings = {"block_size": self.block_size, "levels": self.format.lower()}
        elif "_own" in state:
            settings = state["_own"] | {name: own[name] is not None for name in ("zero_point", "column_order")}
        elif "_scheme" in state:
            settings = vars(state["_scheme"])
        format = next(format for format, kind in LAYERS.items() if isinstance(self, kind))(**settings)
        self._take_format(format, (*filter(None, [self.experts]), self.out_features, self.in_features))


def linear_with(weight: Tensor) -> nn.Linear:
    """Return a dense layer with this frozen weight, and no bias."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], False, "meta")
    linear.weight = nn.Parameter(weight.detach().contiguous(), False)
    return linear


def _traced(layer: PackedLinear) -> PackedWeight:
    """Return the weight to the compiler, with as few guards as can be: they take most of a small step's host time.

    Each attribute or method that is read is a guard for each layer, and a tuple of literals is one. That has every
    field of the format, since torch 2.11 guards a default by running Python.
    """
    kind, fields, shape, layout, types = layer._literals
    _check_types(Layout(*layout), dict(types), planes := _tensors_of(layer, dict(types)))
    _check_layout(*_tensors_of(layer, ["layout"]).values(), *layout)
    return PackedWeight(FORMATS[kind](**dict(fields)), shape, planes, _float_type(layer), layer._activations)


def _tensors_of(layer: PackedLinear, names: Iterable[str]) -> dict[str, Tensor]:
    own = own_tensors(layer)
    return {name: own[name] if name in own else getattr(layer, name) for name in names}


def _float_type(layer: PackedLinear) -> torch.dtype:
    return layer._dtype if layer.bias is None else layer.bias.dtype


def _check_types(layout: Layout, types: Mapping[str, torch.dtype], tensors: Mapping[str, Any]) -> None:
    """A function would convert a scale that has been rounded, and be none the wiser."""
    if (dtype := tensors["weight"].dtype) != types["weight"]:
        expected = ElementKind(types["weight"])
        raise InvalidProblemError(f"weight: expected {layout} as {expected}, got {dtype}: leave a tied layer dense")
    for name, dtype in types.items():
        refuse_rounded(name, tensors[name], dtype)


def _refuse_another(name: str, expected: Layout, found: Layout) -> None:
    if found != expected:
        raise InvalidProblemError(f"{name}: expected {expected}, got {found}")


@torch_private.run_while_compiling
def _check_layout(tensor: Tensor, *expected: Any) -> bool:
    """Return whether it could be read just now. One that a loader left empty speaks of no other layer, and passes."""
    if not torch_private.has_values(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    try:
        found = Layout.read("layout", tensor)
    except InvalidProblemError:
        return True
    _refuse_another("weight", Layout(*expected), found)
    return True

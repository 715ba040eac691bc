"""What every linear layer on a packed weight does, whatever the format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Fields, Op
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor
from quantplan.interop import torch_private
from quantplan.interop.allocation import torch_type
from quantplan.interop.elements import ElementKind
from quantplan.interop.torch_private import own_tensors
from quantplan.ops.gemm import Nf4GemmDescriptor
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.runtime.forking import lazy
from quantplan.torch.base import KeepsBuffers, making_state, refuse_rounded
from quantplan.torch.calls import call, is_watched
from quantplan.torch.checkpoints import Layout
from quantplan.torch.eager import Route


class PackedLinear(KeepsBuffers):
    """The weight's planes are buffers, and so are frozen. The bias is a parameter."""

    format: Any
    weight: Tensor
    layout: Tensor
    bias: nn.Parameter | None
    experts: int | None = None  # of a stack, whose planes and bias have a leading axis of so many

    _op: ClassVar[Op]  # the GEMM, whose inputs are the activation and then the layer's tensors of the same names
    _checked: Tensor | None = None  # the `layout` that a call has found right
    _dtype = torch.float32  # what a dense layer in its place would have, for when there is no bias to tell
    _types: Mapping[str, torch.dtype] = {"weight": torch.uint8, "absmax": torch.float32}  # for pickles that have none
    _transient: ClassVar[tuple[str, ...]] = "_checked", "_eager"

    def __init__(
        self,
        layout: Layout,
        planes: Mapping[str, Operand | None],
        bias: bool,
        experts: int | None,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        """A plane that is `None` is an optional one, which this layer does without."""
        super().__init__()
        self.format, self.out_features, self.in_features, self.block_size = layout
        self.experts = Nf4GemmDescriptor(**gemm_sizes(0, 0), experts=experts).experts
        self._dtype = dtype or torch.get_default_dtype()
        self._types = {name: torch_type(plane.element) for name, plane in planes.items() if plane}
        with making_state():
            for name, plane in planes.items():
                empty = (
                    torch.zeros((*self._stack, *plane.shape), dtype=self._types[name], device=device) if plane else None
                )
                self.register_buffer(name, empty)
            self.register_buffer("layout", layout.stored(device))
            zeros = torch.zeros(*self._stack, self.out_features, dtype=dtype, device=device)
            self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    def settings(self) -> dict[str, Any]:
        """The keywords, in plain values, that make an empty layer of this class which can load this one's state."""
        sizes = {"in_features": self.in_features, "out_features": self.out_features, "bias": self.bias is not None}
        return {**sizes, **self._format_fields(), **({"experts": self.experts} if self.experts else {})}

    @classmethod
    def stack(cls, layers: Sequence[Self]) -> Self:
        """One layer that holds a copy of each as an expert. It is called with `expert_ids` too, as the GEMMs are."""
        if not layers or not isinstance(first := layers[0], cls) or first.experts:
            raise InvalidProblemError(f"layers: expected one or more of {cls.__name__}, none of which is a stack")
        for number, layer in enumerate(layers):
            if type(layer) is not type(first) or layer.settings() != first.settings():
                raise InvalidProblemError(f"layers: expected each to be like {first}, got {layer} as number {number}")
        with making_state():
            planes = {name: torch.stack([getattr(one, name) for one in layers]) for name in first._planes()}
            bias = None if first.bias is None else torch.stack([one.get_parameter("bias") for one in layers])
        return first._empty_like(experts=len(layers))._holding(bias, **planes)

    def expert(self, number: int) -> Self:
        """One of a stack, as a layer that shares its weight and has a copy of its bias."""
        if not 0 <= number < (self.experts or 0):
            raise InvalidProblemError(f"number: expected one of this layer's {self.experts or 0} experts, got {number}")
        planes = {name: plane.detach()[number] for name, plane in self._planes().items()}
        return self._empty_like(experts=None)._holding(None if self.bias is None else self.bias[number], **planes)

    def _empty_like(self, **changes: Any) -> Self:
        settings = {**self.settings(), **changes, "bias": False}
        return type(self)(**settings, device="meta", dtype=self._dtype).train(self.training)

    @property
    def _ends_whole(self) -> bool:
        """Whether its last row ends its last block, so that more rows could follow."""
        return True

    def _format_fields(self) -> Fields:
        """The descriptors' fields that name the format."""
        raise NotImplementedError

    def _decoded(self, **fields: Any) -> Any:
        raise NotImplementedError

    def _rows(self, ids: Tensor, element: torch.dtype) -> Any:
        """`dequantize(element)[ids]`, for a vector of ids, with no other row decoded."""
        raise UnsupportedError(f"a {type(self).__name__} cannot decode single rows")

    def forward(self, input: Tensor, expert_ids: Tensor | None = None) -> Any:
        if (expert_ids is None) is not (self.experts is None):
            raise self._wrong_ids()
        if not is_dynamo_compiling() and type(input) is Tensor and not is_watched(input):
            operands, (route, names) = own_tensors(self), self._eager
            if operands.keys() >= names:  # a pruned or parametrized tensor is not among them
                if operands["layout"] is not self._checked:
                    self._check()
                operands["activation"], operands["expert_ids"] = input, expert_ids
                return route.call(operands)
        self._check()
        return call(self._op, {"activation": input, **self._tensors(), "expert_ids": expert_ids}, self._fields())

    def _wrong_ids(self) -> InvalidProblemError:
        return InvalidProblemError(f"expert_ids: expected {'some' if self.experts else 'None'}, as this is {self}")

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's `(out, in)` values, or a stack of those. `dtype` defaults to the layer's own."""
        self._check()
        if self.experts:
            return torch.stack([self.expert(one).dequantize(dtype or self._float_type) for one in range(self.experts)])
        element = dtype or self._float_type
        values: Tensor = self._decoded(element=element, shape=self._layout[1:3], **self._format_fields())
        return values

    def to_linear(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A dense layer with `dequantize(dtype)` as its weight, which trains, and a copy of the bias."""
        if self.experts:
            raise UnsupportedError("a stack is no one linear layer: use expert(number).to_linear()")
        with making_state():
            linear = nn.Linear(self.in_features, self.out_features, False, "meta")
            linear.weight = nn.Parameter(self.dequantize(dtype))
            if self.bias is not None:
                linear.bias = nn.Parameter(self.bias.to(linear.weight.dtype, copy=True), self.bias.requires_grad)
        return linear.train(self.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Make it as a new layer is: all zeros."""
        for tensor in self._tensors().values():
            if tensor is not None:
                tensor.zero_()
        self.layout.copy_(self._layout.stored(self.layout.device))

    def extra_repr(self) -> str:
        return f"{self._layout}, bias={self.bias is not None}" + f", experts={self.experts}" * bool(self.experts)

    @property
    def _stack(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    @property
    def _names(self) -> tuple[str, ...]:
        """Of its tensors that the GEMM takes: all the inputs between the activation and `expert_ids`."""
        assert self._op.function
        return self._op.function.inputs[1:-1]

    @property
    def _layout(self) -> Layout:
        return Layout(self.format, self.out_features, self.in_features, self.block_size)

    @property
    def _float_type(self) -> torch.dtype:
        return self._dtype if self.bias is None else self.bias.dtype

    @lazy
    def _eager(self) -> tuple[Route, frozenset[str]]:
        """The way for plain calls, and the tensors that it needs."""
        route = Route(self._op, self._fields(), partial(_check_types, self._layout, self._types))
        return route, frozenset(["layout", *self._names])

    def _descriptors(self, tokens: int, dtype: torch.dtype, **routing: Any) -> Iterator[Descriptor[Any]]:
        """Of all that it calls for up to so many tokens, forward and backward. A stack needs its `routing` fields."""
        fields = {
            **self._fields(),
            "element": dtype,
            "m": tokens,
            "variable_m": True,
            "experts": self.experts,
            **routing,
        }
        yield self._op.descriptor(**fields)
        yield self._op.descriptor(**fields | {"transposed": True, "shared_activation": not self.experts})

    def _fields(self) -> Fields:
        return {"n": self.out_features, "k": self.in_features, **self._format_fields()}

    def _tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def _planes(self) -> dict[str, Tensor]:
        return {name: plane for name in self._types if (plane := getattr(self, name, None)) is not None}

    def _kept(self) -> dict[str, Tensor]:
        return super()._kept() | self._planes()  # which `shardable` makes parameters

    def _buffer_type(self, name: str, own: Tensor) -> torch.dtype:
        return self._types.get(name, own.dtype)

    def _notes(self) -> dict[str, Tensor]:
        return {"layout": self._layout.stored("cpu")}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.weight.device)).dtype
        return super()._apply(fn, recurse)

    def _holding(self, bias: Tensor | None, **planes: Tensor | None) -> Self:
        """A layer that was made on the meta device, with these tensors as its own. Axes of extent 1 do not count."""
        if bias is not None and bias.shape != (shape := (*self._stack, self.out_features)):
            raise InvalidProblemError(f"bias: expected shape {shape}, got {tuple(bias.shape)}")
        held = {name: plane for name, plane in planes.items() if plane is not None}
        device = held["weight"].device
        for name, own in self._planes().items():
            if name in held:
                if held[name].squeeze().shape != own.squeeze().shape:
                    raise InvalidProblemError(
                        f"{name}: expected shape {tuple(own.shape)}, got {tuple(held[name].shape)}"
                    )
                held[name] = held[name].reshape(own.shape) if held[name].shape != own.shape else held[name]
        with making_state():
            state = {name: tensor.to(device) for name, tensor in (self._notes() | held).items()}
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

    def _check(self) -> None:
        """What loading a state dict refuses, for loaders that set the tensors themselves."""
        _check_types(self._layout, self._types, self._tensors())
        if is_dynamo_compiling():
            _check_layout(self.layout, *self._layout)
        elif self.layout is not self._checked and _check_layout(self.layout, *self._layout):
            self._checked = self.layout


def gemm_sizes(in_features: int, out_features: int) -> dict[str, Any]:
    """The fields with which a descriptor can check a layer's others."""
    return {"element": "f32", "m": 1, "n": out_features, "k": in_features}


def select_rows(plane: Tensor, ids: Tensor) -> Tensor:
    """As bytes, since torch indexes few of the narrow types."""
    if plane.element_size() > 1:
        return plane.index_select(0, ids)
    return plane.view(torch.uint8).index_select(0, ids).view(plane.dtype)


def _check_types(layout: Layout, types: Mapping[str, torch.dtype], tensors: Mapping[str, Any]) -> None:
    """A function would convert a scale that has been rounded, and be none the wiser."""
    if (dtype := tensors["weight"].dtype) != types["weight"]:
        expected = ElementKind(types["weight"])
        raise InvalidProblemError(f"weight: expected {layout} as {expected}, got {dtype}: leave a tied layer dense")
    for name, dtype in types.items():
        if (plane := tensors.get(name)) is not None:
            refuse_rounded(name, plane, dtype)


def _refuse_another(name: str, expected: Layout, stored: Layout) -> None:
    if stored != expected:
        raise InvalidProblemError(f"{name}: expected {expected}, got {stored}")


@torch_private.run_while_compiling
def _check_layout(tensor: Tensor, *expected: Any) -> bool:
    """Whether it could be read just now. One that a loader left empty speaks of no other layer, and so passes."""
    if not torch_private.has_values(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    try:
        stored = Layout.read("layout", tensor)
    except InvalidProblemError:
        return True
    _refuse_another("weight", Layout(*expected), stored)
    return True

"""What every linear layer on a packed weight does, whatever the format."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Backward, Fields, Like, Op
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor
from quantplan.interop import torch_private
from quantplan.interop.allocation import torch_type
from quantplan.interop.elements import ElementKind
from quantplan.interop.torch_private import own_tensors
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

    _op: ClassVar[Op]  # the GEMM, whose inputs are the activation and then the layer's tensors of the same names
    _checked: Tensor | None = None  # the `layout` that a call has found right
    _dtype = torch.float32  # what a dense layer in its place would have, for when there is no bias to tell
    _types: Mapping[str, torch.dtype] = {"weight": torch.uint8, "absmax": torch.float32}  # for pickles that have none
    _transient = "_checked", "_eager"

    def __init__(
        self, layout: Layout, planes: Mapping[str, Operand | None], bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        """A plane that is `None` is an optional one, which this layer does without."""
        super().__init__()
        self.format, self.out_features, self.in_features, self.block_size = layout
        self._dtype = dtype or torch.get_default_dtype()
        self._types = {name: torch_type(plane.element) for name, plane in planes.items() if plane}
        with making_state():
            for name, plane in planes.items():
                empty = torch.zeros(plane.shape, dtype=self._types[name], device=device) if plane else None
                self.register_buffer(name, empty)
            self.register_buffer("layout", layout.stored(device))
            zeros = torch.zeros(self.out_features, dtype=dtype, device=device)
            self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    def settings(self) -> dict[str, Any]:
        """The keywords, in plain values, that make an empty layer of this class which can load this one's state."""
        sizes = {"in_features": self.in_features, "out_features": self.out_features, "bias": self.bias is not None}
        return {**sizes, **self._format_fields()}

    def _format_fields(self) -> Fields:
        """The descriptors' fields that name the format."""
        raise NotImplementedError

    def _decoded(self, **fields: Any) -> Any:
        raise NotImplementedError

    def _rows(self, ids: Tensor, element: torch.dtype) -> Any:
        """`dequantize(element)[ids]`, for a vector of ids, with no other row decoded."""
        raise UnsupportedError(f"a {type(self).__name__} cannot decode single rows")

    def forward(self, input: Tensor) -> Any:
        if not is_dynamo_compiling() and type(input) is Tensor and not is_watched(input):
            operands, (route, names) = own_tensors(self), self._eager
            if operands.keys() >= names:  # a pruned or parametrized tensor is not among them
                if operands["layout"] is not self._checked:
                    self._check()
                operands["activation"] = input
                return route.call(operands)
        self._check()
        return call(self._op, {"activation": input, **self._tensors()}, self._fields())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's `(out, in)` values. `dtype` defaults to the one that the layer was made for or cast to."""
        self._check()
        element = dtype or self._float_type
        values: Tensor = self._decoded(element=element, shape=self._layout[1:3], **self._format_fields())
        return values

    def to_linear(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A dense layer with `dequantize(dtype)` as its weight, which trains, and a copy of the bias."""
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
        return f"{self._layout}, bias={self.bias is not None}"

    @property
    def _layout(self) -> Layout:
        return Layout(self.format, self.out_features, self.in_features, self.block_size)

    @property
    def _float_type(self) -> torch.dtype:
        return self._dtype if self.bias is None else self.bias.dtype

    @lazy
    def _eager(self) -> tuple[Route, frozenset[str]]:
        """The way for plain calls, and the tensors that it needs."""
        assert self._op.function
        route = Route(self._op, self._fields(), partial(_check_types, self._layout, self._types))
        return route, frozenset(["layout", *self._op.function.inputs[1:]])

    def _descriptors(self, tokens: int, dtype: torch.dtype) -> Iterator[Descriptor[Any]]:
        """Of all that it calls for up to so many tokens, forward and backward."""
        op, fields, tensors = self._op, self._fields(), self._tensors()
        assert op.function
        assert op.function.gradient
        x, dy = (Like((tokens, width), dtype) for width in (self.in_features, self.out_features))
        calls: list[tuple[Op, Mapping[str, Any], Fields]] = [(op, {"activation": x, **tensors}, fields)]
        saved, shapes = {name: tensors[name] for name in op.function.gradient.saves(fields)}, {"activation": x.shape}
        backward = Backward(dy, saved, fields, shapes, shapes, lambda *call: calls.append(call), *[lambda *_: x] * 3)
        op.function.gradient.of(backward)
        for op, operands, fields in calls:
            assert op.function
            likes = (Like.of(operands.get(name)) for name in op.function.inputs)
            yield op.descriptor(**op.function.infer(fields, *likes), variable_m=True)

    def _fields(self) -> Fields:
        return {"n": self.out_features, "k": self.in_features, **self._format_fields()}

    def _tensors(self) -> dict[str, Any]:
        assert self._op.function
        return {name: getattr(self, name) for name in self._op.function.inputs[1:]}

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
        if bias is not None and bias.shape != (self.out_features,):
            raise InvalidProblemError(f"bias: expected shape ({self.out_features},), got {tuple(bias.shape)}")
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

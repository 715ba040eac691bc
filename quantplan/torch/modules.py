"""`FakeQuantize`, and the running range or the learnt scales that it can keep."""

from collections import deque
from functools import partial
from math import inf
from numbers import Real
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.module_tracker import ModuleTracker

from quantplan.core.op import Like
from quantplan.core.schema import MAX_RANK
from quantplan.functional.affine import ScaleFields, Scales
from quantplan.interop import torch_private
from quantplan.interop.elements import FP8, TRAITS
from quantplan.ops.dynamic import ComputeScaleDescriptor
from quantplan.planning.granularity import of_scaled_floats, scale_shape
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.autograd import with_gradient_times
from quantplan.torch.base import KeepsBuffers, as_state, is_narrow, making_state, refuse_rounded
from quantplan.torch.functions.affine import compute_scale, fake_quantize

_SMALLEST_SCALE = 2.0**-60
_LARGEST_FP8 = {str(one): code_range[1] for one in FP8 if (code_range := TRAITS[one].code_range)}
_REMEMBERED = 32  # calls that may be awaiting their backward pass at once
_TRACKER = ModuleTracker()  # never entered: it only tells whether a backward pass is running


class FakeQuantize(KeepsBuffers):
    """Rounds its input as quantizing would, with a straight-through gradient. `fields` are `compute_scale`'s.

    By default each input has its own scales, which suits weights and dynamically quantized activations. With a
    `momentum`, they come from the buffer `range`: a running average of the lowest and highest finite values, which is
    updated in training and fixed in evaluation. That is for `per_tensor`, or for `per_channel` with a number of
    `channels`.

    If `learnable`, they are the parameters `scale` and, if asymmetric, `zero_point`, which start from the first input.
    That needs `channels` for `per_channel`, and the input's `shape` for any finer kind. Their gradients are multiplied
    by `gradient_factor`, which may be `"lsq"` for `1 / sqrt(q_max * the elements under a scale)`.
    """

    range: Tensor
    scale: nn.Parameter
    zero_point: nn.Parameter | None
    started: Tensor
    learnable = _known_to_have_started = False
    _transient = "_calls", "_known_to_have_started"

    def __init__(
        self,
        *,
        momentum: float | None = None,
        channels: int | None = None,
        learnable: bool = False,
        gradient_factor: float | Literal["lsq"] = 1.0,
        device: Any = None,
        **fields: Unpack[ScaleFields],
    ):
        super().__init__()
        desc = ComputeScaleDescriptor(**of_scaled_floats(fields, Like((2,) * MAX_RANK, "f32")))
        if momentum is not None and not 0 < momentum <= 1:
            raise InvalidProblemError(f"momentum: expected a number above 0 and at most 1, got {momentum}")
        if momentum and desc.kind not in ("per_tensor", "per_channel"):
            raise InvalidProblemError(f"momentum: expected None, as {desc.kind} keeps no running range")
        if momentum and learnable:
            raise InvalidProblemError("momentum: expected None, as a learnable scale keeps no running range")
        is_sized = learnable and "shape" in fields
        if bool((momentum or learnable) and desc.kind == "per_channel" and not is_sized) != (channels is not None):
            raise InvalidProblemError("channels: expected a number for scales that are kept per channel, and only then")
        if learnable and not is_sized and desc.kind not in ("per_tensor", "per_channel"):
            raise InvalidProblemError(f"shape: expected that of the input, to learn scales that are {desc.kind}")
        if gradient_factor != "lsq" and not (isinstance(gradient_factor, Real) and 0 <= gradient_factor < inf):
            raise InvalidProblemError(f"gradient_factor: expected 'lsq' or a number from 0 on, got {gradient_factor!r}")
        self.momentum, self.learnable, self.gradient_factor = momentum, learnable, gradient_factor
        given = desc.model_dump(exclude={"element", "shape", "scale_element"}, exclude_none=True)
        self.fields: Any = {name: str(value) if isinstance(value, str) else value for name, value in given.items()}
        self.mode = self.fields.pop("mode")
        self._calls: deque[Tensor] = deque(maxlen=_REMEMBERED)  # each one's extremes, and the range that it used
        new = partial(torch.zeros, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device=device)
        with making_state():
            if momentum:
                self.register_buffer("range", new(channels or 1, 2))
            if learnable:
                shape = scale_shape(desc) if channels is None else (channels,)
                self.scale = nn.Parameter(new(shape) + 1)
                self.register_parameter("zero_point", nn.Parameter(new(shape)) if self.mode == "asymmetric" else None)
                self.register_buffer("started", new((), dtype=torch.bool))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Forget the running range, or what has been learnt."""
        self._known_to_have_started = False
        for name, tensor in self._kept().items():
            tensor.fill_(name == "scale")

    def forward(self, input: Tensor) -> Any:
        self._check_axes(input)
        if self.learnable:
            return fake_quantize(input, *self._learnt(input), learnable=True, **self.fields)
        if self.momentum and self.training and input.numel():
            refuse_rounded("range", self.range)
            return fake_quantize(input, *self._of_range(self._observe(input.detach(), self.momentum)), **self.fields)
        return fake_quantize(input, *self.scales(input), **self.fields)

    def scales(self, input: Tensor | None = None) -> Scales:
        """What it applies in evaluation, as `quantize` takes it. Only scales that are not kept need an `input`."""
        if self.momentum:
            refuse_rounded("range", self.range)
            return self._of_range(self.range)
        if self.learnable and (input is not None or self.started):
            scale, zero_point = (None if one is None else one.detach() for one in self._learnt(input))
            low, high = self.fields.get("q_min"), self.fields.get("q_max")
            return Scales(scale, None if zero_point is None else zero_point.round().clamp(low, high).int())
        if input is None:
            raise InvalidProblemError("input: expected one, as this module has no scales of its own yet")
        return compute_scale(input, mode=self.mode, **self.fields)

    def _of_range(self, range: Tensor) -> Scales:
        return compute_scale(range, mode=self.mode, **{**self.fields, "kind": "per_channel", "axis": 0})

    def _learnt(self, input: Tensor | None) -> list[Any]:
        """A scale that a step has taken below 0 is reflected. Nothing here waits for the GPU."""
        learnt = self.scale, self.zero_point
        with torch.no_grad():
            if not self._known_to_have_started and input is not None and input.numel():
                firsts = compute_scale(input.detach().nan_to_num(0, 0, 0), mode=self.mode, **self.fields)
                if firsts.scale.shape != self.scale.shape:
                    shapes = f"{(*self.scale.shape,)}, got one with {(*firsts.scale.shape,)}"
                    raise InvalidProblemError(f"input: expected one with scales of shape {shapes}")
                for own, first in zip(learnt, firsts, strict=True):
                    if own is not None:
                        own.copy_(own.where(self.started, first))
                self.started.fill_(True)
                self._known_to_have_started = torch.compiler.is_dynamo_compiling() or torch_private.has_values(input)
            self.scale.abs_().clamp_(min=_SMALLEST_SCALE)
        factor = self._factor(0 if input is None else input.numel())
        return [None if one is None else with_gradient_times(one, factor) for one in learnt]

    def _factor(self, elements: int) -> Any:
        if self.gradient_factor != "lsq":
            return self.gradient_factor
        largest = self.fields.get("q_max", _LARGEST_FP8.get(self.fields["quantized"]))
        return max(elements / max(self.scale.numel(), 1) * largest, 1) ** -0.5

    def _kept(self) -> dict[str, Tensor]:
        learnt = dict(self.named_parameters())
        return (
            super()._kept()
            | learnt
            | {f"{name}.grad": one.grad for name, one in learnt.items() if one.grad is not None}
        )

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._known_to_have_started = False
        super()._load_from_state_dict(*arguments)

    def _check_axes(self, input: Tensor) -> None:
        kind, axis = self.fields["kind"], self.fields.get("axis")
        least = {"per_tensor": 0, "per_token": 1, "per_block": 2}[kind] if axis is None else max(axis + 1, -axis)
        if input.ndim < least:
            need = kind if axis is None else f"axis {axis}"
            raise InvalidProblemError(f"input: expected {least} or more axes for {need}, got shape {(*input.shape,)}")
        if self.momentum and axis is not None and input.shape[axis] != self.range.shape[0]:
            raise InvalidProblemError(f"input: expected {self.range.shape[0]} channels, got {input.shape[axis]}")

    def _observe(self, input: Tensor, momentum: float) -> Tensor:
        """The range for this input. When checkpointing runs a call again, that is the one which the call had."""
        rows = input.movedim(self.fields["axis"], 0) if "axis" in self.fields else input[None]
        seen = _finite_extremes(rows.reshape(rows.shape[0], -1)).to(self.range.dtype)
        if torch.compiler.is_dynamo_compiling():
            used: Tensor = checkpoint(_averaged, self.range, seen, momentum, use_reentrant=False, context_fn=_save_all)
        elif _TRACKER.is_bw:
            return self._range_that_met(seen)
        else:
            used = _averaged(self.range, seen, momentum)
            if torch_private.has_values(seen):
                self._calls.append(torch.stack([seen, used]))
        self.range.copy_(used)
        return used

    def _range_that_met(self, seen: Tensor) -> Tensor:
        """That of the latest call with these extremes, or else the present one. It does not wait for the GPU."""
        calls = [call for call in self._calls if call.device == seen.device]
        extremes, ranges = torch.stack([torch.stack([seen, self.range]), *calls]).unbind(1)
        matches = (extremes == seen).flatten(1).all(1)
        latest = (matches * torch.arange(len(matches), device=seen.device)).amax(0, keepdim=True)
        return ranges.index_select(0, latest)[0]

    def _notes(self) -> dict[str, Tensor]:
        return {name: torch.zeros_like(one, device="cpu") for name, one in self.named_buffers()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_calls": deque(maxlen=_REMEMBERED)})  # type: ignore[no-untyped-call]
        if self.momentum and is_narrow(self.range):  # as 0.1.0 made it under a 16-bit default type
            self.range = as_state(self.range, torch.float32)

    def extra_repr(self) -> str:
        settings = {**self.fields, "mode": self.mode, "momentum": self.momentum} | (
            {"learnable": True} if self.learnable else {}
        )
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _save_all() -> Any:
    """A compiled backward pass must not work out the average again, as the range has moved on by then."""
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


def _finite_extremes(rows: Tensor) -> Tensor:
    """Each row's lowest and highest finite value; infinite if it has none, and never -0."""
    low, high = rows.nan_to_num(inf, inf, inf).amin(1), rows.nan_to_num(-inf, -inf, -inf).amax(1)
    extremes = torch.stack([low, high], 1)
    return extremes.masked_fill(extremes == 0, 0)


def _averaged(range: Tensor, seen: Tensor, momentum: float) -> Tensor:
    """A channel starts from its first finite values. Until then it holds -0, or the whole range is zeros."""
    unseen = ((range == 0) & range.signbit()) | ~range.any()
    average = torch.where(unseen, seen, range.lerp(seen, momentum))
    return torch.where(seen.isfinite(), average, range.masked_fill(unseen, -0.0))

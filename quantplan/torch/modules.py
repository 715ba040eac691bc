"""`FakeQuantize`, and the running range that it can keep."""

from collections import deque
from math import inf
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.module_tracker import ModuleTracker

from quantplan.core.op import Like
from quantplan.core.schema import MAX_RANK
from quantplan.functional.affine import ScaleFields
from quantplan.interop import torch_private
from quantplan.ops.dynamic import ComputeScaleDescriptor
from quantplan.planning.granularity import of_scaled_floats
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.base import KeepsBuffers, as_state, is_narrow, making_state, refuse_rounded
from quantplan.torch.functions.affine import compute_scale, fake_quantize

_REMEMBERED = 32  # calls that may be awaiting their backward pass at once
_TRACKER = ModuleTracker()  # never entered: it only tells whether a backward pass is running


class FakeQuantize(KeepsBuffers):
    """Rounds its input as quantizing would, with a straight-through gradient. `fields` are `compute_scale`'s.

    By default each input has its own scales, which suits weights and dynamically quantized activations. With a
    `momentum`, they come from the buffer `range`: a running average of the lowest and highest finite values, which is
    updated in training and fixed in evaluation. That is for `per_tensor`, or for `per_channel` with a number of
    `channels`.
    """

    range: Tensor
    _transient = ("_calls",)

    def __init__(
        self,
        *,
        momentum: float | None = None,
        channels: int | None = None,
        device: Any = None,
        **fields: Unpack[ScaleFields],
    ):
        super().__init__()
        desc = ComputeScaleDescriptor(**of_scaled_floats(fields, Like((2,) * MAX_RANK, "f32")))
        if momentum is not None and not 0 < momentum <= 1:
            raise InvalidProblemError(f"momentum: expected a number above 0 and at most 1, got {momentum}")
        if momentum and desc.kind not in ("per_tensor", "per_channel"):
            raise InvalidProblemError(f"momentum: expected None, as {desc.kind} keeps no running range")
        if bool(momentum and desc.kind == "per_channel") != (channels is not None):
            raise InvalidProblemError("channels: expected a number for a running range per channel, and only then")
        self.momentum = momentum
        given = desc.model_dump(exclude={"element", "shape", "scale_element"}, exclude_none=True)
        self.fields: Any = {name: str(value) if isinstance(value, str) else value for name, value in given.items()}
        self.mode = self.fields.pop("mode")
        self._calls: deque[Tensor] = deque(maxlen=_REMEMBERED)  # each one's extremes, and the range that it used
        if momentum:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            with making_state():
                self.register_buffer("range", torch.zeros(channels or 1, 2, dtype=dtype, device=device))

    def reset_parameters(self) -> None:
        """Forget the running range."""
        if self.momentum:
            self.range.zero_()

    def forward(self, input: Tensor) -> Any:
        self._check_axes(input)
        if self.momentum is None:
            return fake_quantize(input, *compute_scale(input, mode=self.mode, **self.fields), **self.fields)
        refuse_rounded("range", self.range)
        used = self._observe(input.detach(), self.momentum) if self.training and input.numel() else self.range
        scales = compute_scale(used, mode=self.mode, **{**self.fields, "kind": "per_channel", "axis": 0})
        return fake_quantize(input, *scales, **self.fields)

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
        return {"range": torch.zeros_like(self.range, device="cpu")} if self.momentum else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_calls": deque(maxlen=_REMEMBERED)})  # type: ignore[no-untyped-call]
        if self.momentum and is_narrow(self.range):  # as 0.1.0 made it under a 16-bit default type
            self.range = as_state(self.range, torch.float32)

    def extra_repr(self) -> str:
        settings = {**self.fields, "mode": self.mode, "momentum": self.momentum}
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

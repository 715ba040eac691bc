"""The base of the modules, and `FakeQuantize`."""

from collections.abc import Callable
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from quantplan.core.op import Like
from quantplan.core.schema import MAX_RANK
from quantplan.functional.fields import ScaleFields
from quantplan.ops.dynamic import ComputeScaleDescriptor
from quantplan.planning.granularity import of_scaled_floats
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.functions import compute_scale, fake_quantize


class KeepsBuffers(nn.Module):
    """A module whose buffers follow it to another device, but never to another type."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if id(tensor) in buffers and result.dtype != tensor.dtype else result

        applied: Self = super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        return applied


class FakeQuantize(KeepsBuffers):
    """Rounds its input as quantizing would, with a straight-through gradient. `fields` are `compute_scale`'s.

    By default each input has its own scales, which suits weights and dynamically quantized activations. With a
    `momentum`, they come from the buffer `range`: a running average of the lowest and highest values, which is updated
    in training and fixed in evaluation. That is for `per_tensor`, or for `per_channel` with a number of `channels`.
    """

    range: Tensor

    def __init__(self, *, momentum: float | None = None, channels: int | None = None, **fields: Unpack[ScaleFields]):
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
        if momentum:
            self.register_buffer("range", torch.zeros(channels or 1, 2))

    def forward(self, input: Tensor) -> Any:
        if self.momentum is None:
            return fake_quantize(input, *compute_scale(input, mode=self.mode, **self.fields), **self.fields)
        if self.training and input.numel():
            self._observe(input.detach(), self.momentum)
        scales = compute_scale(self.range, mode=self.mode, **{**self.fields, "kind": "per_channel", "axis": 0})
        return fake_quantize(input, *scales, **self.fields)

    def _observe(self, input: Tensor, momentum: float) -> None:
        rows = input.movedim(self.fields["axis"], 0) if "axis" in self.fields else input[None]
        if rows.shape[0] != self.range.shape[0]:
            raise InvalidProblemError(f"input: expected {self.range.shape[0]} channels, got {rows.shape[0]}")
        seen = torch.stack(rows.reshape(rows.shape[0], -1).aminmax(dim=1), 1).to(self.range.dtype)
        average = torch.where(self.range.any(), self.range.lerp(seen, momentum), seen)
        self.range.copy_(torch.where(seen.isfinite(), average, self.range))  # one overflow must not spoil it for good

    def extra_repr(self) -> str:
        settings = {**self.fields, "mode": self.mode, "momentum": self.momentum}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

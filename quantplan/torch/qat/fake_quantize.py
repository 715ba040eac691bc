"""`FakeQuantize`, whose scales are computed, kept or learnt."""

from functools import partial
from math import inf
from numbers import Real
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from quantplan.core.op import Like
from quantplan.core.schema import MAX_RANK
from quantplan.functional.affine import ScaleFields, Scales
from quantplan.ops.dynamic import ComputeScaleDescriptor
from quantplan.planning.granularity import of_scaled_floats, scale_shape
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.functions.affine import compute_scale, fake_quantize
from quantplan.torch.nn.base import making_state, refuse_rounded
from quantplan.torch.qat.learnt_scales import LearntScales
from quantplan.torch.qat.running_range import RunningRange


class FakeQuantize(RunningRange, LearntScales):
    """Rounds its input as quantizing would, with a straight-through gradient. `fields` are `compute_scale`'s.

    By default each input has its own scales, which suits weights and dynamically quantized activations. With a
    `momentum`, they come from the buffer `range`: a running average of the lowest and highest finite values, which is
    updated in training and fixed in evaluation. That is for `per_tensor`, or for `per_channel` with a number of
    `channels`.

    If `learnable`, they are the parameters `scale` and, if asymmetric, `zero_point`, which start from the first input.
    That needs `channels` for `per_channel`, and the input's `shape` for any finer kind. Their gradients are multiplied
    by `gradient_factor`, which may be `"lsq"` for `1 / sqrt(q_max * the elements under a scale)`.
    """

    _transient = "_calls", "_known_to_have_started", "_waits"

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
        self.fields = {name: str(value) if isinstance(value, str) else value for name, value in given.items()}
        self.mode = self.fields.pop("mode")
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
        self._known_to_have_started, self._waits = False, 0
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
        if self.learnable and (input is not None or self._has_observed()):
            scale, zero_point = (None if one is None else one.detach() for one in self._learnt(input))
            low, high = self.fields.get("q_min"), self.fields.get("q_max")
            return Scales(scale, None if zero_point is None else zero_point.round().clamp(low, high).int())
        if input is None:
            raise InvalidProblemError("input: expected one, as this module has no scales of its own yet")
        return compute_scale(input, mode=self.mode, **self.fields)

    def _has_observed(self) -> bool:
        """Whether the scales that it keeps, if any, have met more than zeros."""
        if self.learnable:
            return not self._waiting().all()
        return not self.momentum or bool(self.range.any())

    def _of_range(self, range: Tensor) -> Scales:
        return compute_scale(range, mode=self.mode, **{**self.fields, "kind": "per_channel", "axis": 0})

    def _check_axes(self, input: Tensor) -> None:
        kind, axis = self.fields["kind"], self.fields.get("axis")
        least = {"per_tensor": 0, "per_token": 1, "per_block": 2}[kind] if axis is None else max(axis + 1, -axis)
        if input.ndim < least:
            need = kind if axis is None else f"axis {axis}"
            raise InvalidProblemError(f"input: expected {least} or more axes for {need}, got shape {(*input.shape,)}")
        if self.momentum and axis is not None and input.shape[axis] != self.range.shape[0]:
            raise InvalidProblemError(f"input: expected {self.range.shape[0]} channels, got {input.shape[axis]}")

    def _metadata_buffers(self) -> dict[str, Tensor]:
        return {name: torch.zeros_like(one, device="cpu") for name, one in self.named_buffers()}

    def extra_repr(self) -> str:
        settings = {**self.fields, "mode": self.mode, "momentum": self.momentum} | (
            {"learnable": True} if self.learnable else {}
        )
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

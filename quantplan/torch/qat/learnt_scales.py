"""The scales that a `FakeQuantize` can learn."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from quantplan.interop import torch_private
from quantplan.interop.elements import FP8, TRAITS
from quantplan.ops.dynamic import Mode
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.dispatch.autograd import with_gradient_times
from quantplan.torch.functions.affine import compute_scale
from quantplan.torch.nn.base import KeepsBuffers

_SMALLEST_SCALE = 2.0**-60
_LARGEST_FP8 = {str(one): code_range[1] for one in FP8 if (code_range := TRAITS[one].code_range)}


class LearntScales(KeepsBuffers):
    """It has these tensors if it is `learnable`."""

    fields: Any
    mode: Mode
    gradient_factor: float | Literal["lsq"]
    scale: nn.Parameter
    zero_point: nn.Parameter | None
    started: Tensor
    learnable = _known_to_have_started = False
    _waits = 0  # the eager calls since it was made or loaded in which some scale may not have started

    def _learnt(self, input: Tensor | None) -> list[Any]:
        """A scale that a step has taken below 0 is reflected."""
        learnt: list[Any] = [self.scale, self.zero_point]
        with torch.no_grad():
            self.scale.abs_().clamp_(min=_SMALLEST_SCALE)
            if not self._known_to_have_started and input is not None and input.numel():
                self._start_from(input.detach().nan_to_num(0, 0, 0))
        factor = self._factor(0 if input is None else input.numel())
        return [None if one is None else with_gradient_times(one, factor) for one in learnt]

    def _waiting(self) -> Tensor:
        """Return which scales have met nothing but zeros. Those get no gradient, and keep the smallest value."""
        return (self.scale.abs() <= _SMALLEST_SCALE) | ~self.started

    def _start_from(self, input: Tensor) -> None:
        """Start the waiting scales from their blocks of the input."""
        firsts = compute_scale(input, mode=self.mode, **self.fields)
        if firsts.scale.shape != self.scale.shape:
            shapes = f"{(*self.scale.shape,)}, got one with {(*firsts.scale.shape,)}"
            raise InvalidProblemError(f"input: expected one with scales of shape {shapes}")
        is_eager = not torch.compiler.is_dynamo_compiling() and torch_private.has_values(input)
        if torch_private.is_sharded(self) and not self.started:
            raise UnsupportedError("scale: expected it to have started, as FSDP would lose that: run one batch first")
        is_zeros = compute_scale(input / 2, mode=self.mode, **self.fields).scale == firsts.scale
        self._start([firsts.scale.masked_fill(is_zeros, _SMALLEST_SCALE), firsts.zero_point], self._waiting())
        if is_eager and not (input.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._waits += 1
            if self._waits.bit_count() == 1:  # ever more seldom, as it waits for the GPU
                self._known_to_have_started = not self._waiting().any()

    def _start(self, values: Iterable[Any], where: Tensor) -> None:
        """It leaves the tensors' versions alone, since an earlier call may await its backward pass."""
        for own, value in zip(self.parameters(), values, strict=False):
            own.data.copy_(own.where(~where, value))
        self.scale.data.masked_fill_(~(self.started | where), _SMALLEST_SCALE)
        self.started.fill_(True)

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
        self._known_to_have_started, self._waits = False, 0
        super()._load_from_state_dict(*arguments)

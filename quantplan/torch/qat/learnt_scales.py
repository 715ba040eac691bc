"""The scales that a `FakeQuantize` can learn."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from quantplan.interop import torch_private
from quantplan.interop.elements import FP8, TRAITS
from quantplan.ops.dynamic import Mode
from quantplan.runtime.errors import InvalidProblemError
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

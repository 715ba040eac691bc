"""The running range that a `FakeQuantize` can keep."""

from collections import deque
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.module_tracker import ModuleTracker

from quantplan.interop import torch_private
from quantplan.torch.nn.base import KeepsBuffers, as_state, is_narrow

_REMEMBERED = 32  # calls that may be awaiting their backward pass at once
_TRACKER = ModuleTracker()  # never entered: it only tells whether a backward pass is running


class RunningRange(KeepsBuffers):
    """It has a `range` if it has a `momentum`."""

    fields: Any
    momentum: float | None
    range: Tensor
    _calls: deque[Tensor]  # each one's extremes, and the range that it used

    def __init__(self) -> None:
        super().__init__()
        self._calls = deque(maxlen=_REMEMBERED)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_calls": deque(maxlen=_REMEMBERED)})  # type: ignore[no-untyped-call]
        if self.momentum and is_narrow(self.range):  # as 0.1.0 made it under a 16-bit default type
            self.range = as_state(self.range, torch.float32)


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

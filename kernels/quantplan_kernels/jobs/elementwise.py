"""The job of computing each output element from the input elements at its index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_
from typing import Any, Protocol

from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, i64
from quantplan_kernels.dsl.memory import from_word
from quantplan_kernels.dsl.primitives import lane_numbers, where
from quantplan_kernels.jobs.noise import noise
from quantplan_kernels.jobs.tensors import Tensor


class Context(Protocol):
    """What a formula needs besides the elements, such as their scales."""

    def misalignment(self, p: Arguments, lanes: int) -> Lanes | int: ...

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], Any]:
        """Start the loads for `lanes` elements. The function returned does the rest, which must wait for them."""


@dataclass(frozen=True)
class Parameters:
    """The context of a job with no scales: the launch arguments `parameter0` and onwards, if it has any."""

    count: int
    dtype: DType

    def misalignment(self, p: Arguments, lanes: int) -> int:
        return 0

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], list[Lanes]]:
        return lambda: [from_word(getattr(p, f"parameter{i}"), self.dtype) for i in range(self.count)]


@dataclass(frozen=True)
class Elementwise:
    """`formula(context, *inputs)` for each of the `count` elements. Several outputs come as a tuple."""

    formula: Callable[..., Lanes | tuple[Lanes, ...]]
    context: Context
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    arithmetic: DType
    stochastic: bool = False  # the formula takes noise after the inputs

    @property
    def unit(self) -> int:
        """The fewest elements that can be worked on alone."""
        return max(tensor.format.per_byte for tensor in (*self.inputs, *self.outputs))

    def streaming(self) -> "Elementwise":
        """The same job, with stores that bypass the CPU's caches."""
        return replace(self, outputs=[replace(tensor, streaming=True) for tensor in self.outputs])

    def vector_end(self, p: Arguments, lanes: int) -> Lanes:
        """The elements before this index can be taken `lanes` at a time."""
        of_tensors = reduce(or_, (tensor.misalignment(p, lanes) for tensor in (*self.inputs, *self.outputs)))
        misalignment = of_tensors | self.context.misalignment(p, lanes)
        return where(misalignment == 0, p.count & -lanes, 0)

    def apply(self, p: Arguments, indices: Sequence[Lanes], lanes: int, *, one_context: bool = False) -> None:
        """Do a vector at each index. All the loads come first, so that they overlap."""

        def load(tensor: Tensor) -> tuple[Lanes, ...]:
            return tuple(tensor.load(p, index, lanes) for index in indices)

        loaded = [tensor.for_many(p, load) for tensor in self.inputs]
        if one_context:
            contexts: Sequence[Callable[[], Any]] = [cache(self.context.fetch(p, indices[0], lanes))] * len(indices)
        else:
            contexts = [self.context.fetch(p, index, lanes) for index in indices]
        for index, context, *raw in zip(indices, contexts, *loaded, strict=True):
            self._finish(p, index, context(), raw)

    def apply_to_unit(self, p: Arguments, index: Lanes) -> None:
        """Do one `unit`, at any alignment."""
        self.apply(p, [index + lane_numbers(self.unit, i64)], 1)

    def _finish(self, p: Arguments, index: Lanes, context: Any, raw: Sequence[Lanes]) -> None:
        values = [tensor.format.decode(bits).to(self.arithmetic) for tensor, bits in zip(self.inputs, raw, strict=True)]
        results = self.formula(context, *values, *[noise(p, index, len(values[0]))] if self.stochastic else ())
        for tensor, result in zip(self.outputs, results if isinstance(results, tuple) else [results], strict=True):
            tensor.store(p, index, tensor.format.encode(result))

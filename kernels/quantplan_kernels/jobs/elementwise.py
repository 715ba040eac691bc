"""The job of computing each output element from the input elements at its index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Protocol

from quantplan_kernels.lanes import DType, Lanes
from quantplan_kernels.primitives import where
from quantplan_kernels.tensors import Tensor
from quantplan_kernels.tracing import Arguments


class Context(Protocol):
    """What a formula needs besides the elements, such as their scales."""

    def misalignment(self, p: Arguments, lanes: int) -> Lanes | int: ...

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], Any]:
        """Start the loads for `lanes` elements. The function returned does the rest, which must wait for them."""


@dataclass(frozen=True)
class Elementwise:
    """`formula(context, *inputs)` for each of the `count` elements. Several outputs come as a tuple."""

    formula: Callable[..., Lanes | tuple[Lanes, ...]]
    context: Context
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    arithmetic: DType

    @property
    def unit(self) -> int:
        """The fewest elements that can be worked on alone."""
        return max(tensor.format.per_byte for tensor in (*self.inputs, *self.outputs))

    def vector_end(self, p: Arguments, lanes: int) -> Lanes:
        """The elements before this index can be taken `lanes` at a time."""
        of_tensors = reduce(or_, (tensor.misalignment(p, lanes) for tensor in (*self.inputs, *self.outputs)))
        misalignment = of_tensors | self.context.misalignment(p, lanes)
        return where(misalignment == 0, p.count & -lanes, 0)

    def fetch(self, p: Arguments, indices: Sequence[Lanes], lanes: int) -> list[Callable[[], None]]:
        """Start every load for a vector at each index, so that they overlap. Each function finishes one vector."""
        loaded = [[tensor.load(p, index, lanes) for tensor in self.inputs] for index in indices]

        def start(index: Lanes, raw: Sequence[Lanes]) -> Callable[[], None]:
            context = self.context.fetch(p, index, lanes)
            return lambda: self._finish(p, index, context(), raw)

        return [start(index, raw) for index, raw in zip(indices, loaded, strict=True)]

    def apply(self, p: Arguments, index: Lanes, lanes: int) -> None:
        self.fetch(p, [index], lanes)[0]()

    def _finish(self, p: Arguments, index: Lanes, context: Any, raw: Sequence[Lanes]) -> None:
        values = [tensor.format.decode(bits).to(self.arithmetic) for tensor, bits in zip(self.inputs, raw, strict=True)]
        results = self.formula(context, *values)
        for tensor, result in zip(self.outputs, results if isinstance(results, tuple) else [results], strict=True):
            tensor.store(p, index, tensor.format.encode(result))

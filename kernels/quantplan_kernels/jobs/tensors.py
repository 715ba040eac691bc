"""A kernel's operands: a launch argument that holds an address, and the format of what lies there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, Lanes, broadcast, constant, i64, join, u32, u64
from quantplan_kernels.dsl.primitives import branch, lane_numbers, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.formats.numbers import NumberFormat
from quantplan_kernels.math.division import divide

T = TypeVar("T")


@dataclass(frozen=True)
class Tensor:
    """A dense operand, indexed by element."""

    name: str
    format: NumberFormat
    streaming: bool = False  # stores bypass the CPU's caches

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        bits = self.format.bits
        offset = index >> 1 if bits == 4 else index * (bits // 8)
        return self.base(p) + offset

    def base(self, p: Arguments) -> Lanes:
        address: Lanes = getattr(p, self.name)
        return address

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        """Zero if `lanes` elements can be moved at once, from any index that is a multiple of `lanes`."""
        return memory.misalignment(self.base(p), lanes * self.format.bits // 8)

    def drift(self, p: Arguments, lanes: int, offset: Lanes) -> Lanes:
        """Zero if moving such an index by `offset` keeps it so."""
        return memory.misalignment(offset * self.format.bits >> 3, lanes * self.format.bits // 8)

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        """The stored bits of an aligned vector of `lanes` elements, or of one element from each of several indices."""
        storage, per_byte = self.format.storage, self.format.per_byte
        if len(index) > 1:
            return join([memory.load(self.address(p, one), storage) for one in index[::per_byte]])
        return memory.load(self.address(p, index), storage, lanes // per_byte)

    def for_many(self, p: Arguments, use: Callable[["Tensor"], T]) -> T:
        """`use` the tensor for several accesses, which may then share a test."""
        return use(self)

    def store(self, p: Arguments, index: Lanes, raw: Lanes) -> None:
        """The inverse of `load`."""
        if len(index) == 1:
            memory.store(self.address(p, index), raw, streaming=self.streaming)
            return
        for one, bits in zip(index[:: self.format.per_byte], raw, strict=True):
            memory.store(self.address(p, one), bits)

    def store_anywhere(self, p: Arguments, index: Lanes, raw: Lanes) -> None:
        """Write neighbours from an index at any alignment."""
        self.store(p, index if target().backend == "cpu" else index + lane_numbers(len(raw), i64), raw)


@dataclass(frozen=True)
class PaddedTensor(Tensor):
    """An operand whose rows of `width` elements each have `<name>_padding` more before the next."""

    after_padding: bool = (
        False  # the padding comes first: this is the other half of a tensor that is split down its rows
    )

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        row = divide(index.to(u64), p.width)[0].to(i64)
        return super().address(p, index + (row + self.after_padding) * self._padding(p))

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        spans_padding = where(self._padding(p) == 0, 0, p.width.value & (lanes - 1))
        return super().misalignment(p, lanes) | super().drift(p, lanes, self._padding(p)) | spans_padding

    def drift(self, p: Arguments, lanes: int, offset: Lanes) -> Lanes:
        return where(self._padding(p) == 0, super().drift(p, lanes, offset), offset & (lanes - 1))

    def _padding(self, p: Arguments) -> Lanes:
        gap: Lanes = getattr(p, f"{self.name}_padding")
        return gap


class SmallPaddedTensor(PaddedTensor):
    """The same for one that ends within 2^31 elements."""

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        row = divide(index.to(u32), p.width)[0] + self.after_padding
        return Tensor.address(self, p, (index.to(u32) + row * self._padding(p).to(u32)).to(i64))


class SeldomPaddedTensor(PaddedTensor):
    """The same for one that is mostly dense, and then spares each address a division."""

    def for_many(self, p: Arguments, use: Callable[[Tensor], T]) -> T:
        dense, padded = (partial(use, kind(self.name, self.format)) for kind in (Tensor, PaddedTensor))
        return branch(self._padding(p) == 0, dense, padded)

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        return self.for_many(p, lambda tensor: tensor.address(p, index))


class OptionalTensor(Tensor):
    """An operand that may have no address. Then `<name>_value` holds the number given in its place, or its default."""

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        load = super().load
        value = broadcast(memory.from_word(getattr(p, f"{self.name}_value"), self.format.storage), len(index) * lanes)
        return branch(self.base(p) != 0, lambda: load(p, index, lanes), lambda: value)


def single_value(p: Arguments, name: str, format: NumberFormat) -> Lanes:
    """An operand of one element, which may have come as a number or not at all."""
    return OptionalTensor(name, format).load(p, constant(0, i64))

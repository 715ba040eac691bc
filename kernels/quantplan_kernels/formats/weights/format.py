"""What every weight format is: its planes, and its decoder in the forms that schedules take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.weights.runs import Bytes

ZERO = constant(0, i64)
SHORTEST_BLOCK = 32  # no format changes its scale's place in memory more often


Requantize: TypeAlias = Callable[[Lanes], Lanes]  # from f32 weights to words of 8-bit codes
StoredScales: TypeAlias = tuple[Lanes, ...]  # u32 lanes, just as they were loaded


class ScalePlane(NamedTuple):
    """An array beside the codes, with an item for each block of weights."""

    address: Lanes  # 0 if a number stands for every item
    item_bytes: Lanes | int
    number: Lanes | None = None


class Plane(NamedTuple):
    """One array of a packed weight, with `items` elements for each `weights` weights."""

    name: str  # of the kernel's argument, and of a GEMM's operand
    element: str
    weights: int
    items: int = 1
    flat: bool = False  # it runs on from one row into the next


class Span(NamedTuple):
    """Neighbouring weights of a row, staged in shared memory for one thread to decode."""

    codes: Bytes
    first: Offset  # weights into `codes`
    length: int
    scales: Sequence[Any]  # the staged f32 scales or else a `RowScaled` format's, which share the span equally
    table: Lanes  # where this thread's bank has the first entry of the format's table
    interleaved: bool = False  # in each eight weights, a pair is one of the first four and the fourth after it

    def words(self, bits: int) -> Lanes:
        """Load its codes, where those lie end to end."""
        return self.codes.read(self.first // (8 // bits), self.length * bits // 8)


class WeightFormat(ABC):
    """Kernels are specialised on the `name` alone. Whatever else tells two formats apart is in `arguments`."""

    name: str
    family: str  # the stem of its ops' names
    block_size: int
    code_books: bool = False  # its codes index tables that the `gguf` package publishes
    table_entries: int = 0  # of a table in shared memory that `pairs` looks up, unless it rounds once
    operands: tuple[str, ...] = ()  # arrays beside the planes, which it reads itself; each may come as `<name>_value`
    reorders: bool = False  # its GEMM takes a `column_order`
    interleaves: bool = False  # it can decode an `interleaved` span, and does so in fewer instructions

    @property
    @abstractmethod
    def planes(self) -> tuple[Plane, ...]:
        """The codes come first, as bytes."""

    def arguments(self, first: int = 0) -> dict[str, int]:
        """What a kernel needs, beside the planes, to find the weights from number `first` on."""
        return {"first": first, "block_shift": self.block_size.bit_length() - 1}

    def divisors(self) -> dict[str, int]:
        """More such arguments, which the kernel divides by."""
        return {}

    def raggedness(self, k: int) -> str | None:
        """Why rows of `k` weights cannot be decoded in whole runs, each under one scale."""
        return f"a row of {k} is no multiple of {SHORTEST_BLOCK}" if k % SHORTEST_BLOCK else None

    def packed_bytes(self, weights: int) -> int:
        codes = self.planes[0]
        return weights // codes.weights * codes.items

    @abstractmethod
    def alignment(self, weights: int) -> int:
        """What the codes of every stretch of that many weights keep of their plane's alignment."""

    @abstractmethod
    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        """Zero if `fetch` may take `lanes` weights at once."""

    @abstractmethod
    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = ZERO) -> Iterator[Lanes]:
        """The f32 weights at `index + further`, run by run. The loads are made now, the arithmetic as each is taken.

        `further` is whole blocks, so that calls with one `index` share some work.
        """

    @abstractmethod
    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        """A span's weights for the tensor cores, eight at a time. Its codes are loaded now, and decoded as taken."""

    def unscaled(self, half2: Half2, span: Span) -> Iterable[Unscaled]:
        """The same before any scale is applied, run by run. A format that cannot decode them so gives none."""
        return ()

    @abstractmethod
    def requantized(self, requantize: Requantize, span: Span) -> Iterator[Lanes]:
        """The same as 8-bit codes, sixteen at a time."""

    def span_runs(self, span: int, k: int) -> int:
        """Return how many scales from outside the codes a span has, in rows of `k` weights."""
        return self.staged_scales(span, k)

    def scale_planes(self, p: Arguments) -> list[ScalePlane]:
        return []

    def scale_bytes(self, columns: int) -> list[int]:
        """Return the most bytes of each scale plane that a row needs for so many columns, from a multiple of that."""
        return []

    def row_starts(self, p: Arguments, rows: Lanes) -> Lanes:
        """Return the part of `scale_index` that depends on the row."""
        return rows

    def scale_index(self, p: Arguments, starts: Lanes, columns: Lanes) -> Lanes:
        """Return the item of the scale planes for these columns, in the rows that have those `row_starts`."""
        raise NotImplementedError

    def scales_from(self, p: Arguments, items: StoredScales) -> Sequence[Any]:
        """Turn items of each scale plane into one of a `Span`'s scales for each lane."""
        raise NotImplementedError

    def load_span_scales(self, p: Arguments, starts: Lanes, column: Lanes, span: int) -> StoredScales:
        """Load from device memory those of a span's scales that are not staged, for each of some rows."""
        return ()

    def span_scales(self, stored: StoredScales, rows: int, span: int) -> Sequence[Sequence[Any]]:
        """Decode what `load_span_scales` gave. The two are apart so that a GEMM can load a step ahead."""
        return [()] * rows

    def staged_scales(self, span: int, k: int) -> int:
        """Return how many of those are f32 in a plane of their own, which TMA can stage."""
        return 0

    def scale_address(self, p: Arguments, index: Lanes) -> Lanes:
        """Of the staged scale for weight number `index`."""
        raise NotImplementedError

    def rounds_once(self, element: str) -> bool:
        """Whether `pairs` does so in this type even when it is not asked to."""
        return False

    def table_entry(self, half2: Half2, index: Lanes) -> Lanes:
        raise NotImplementedError

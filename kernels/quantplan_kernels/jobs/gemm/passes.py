"""The passes that go before or after a GEMM which cannot do their work itself. All take the flat schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i64, join, u8, u32, u64
from quantplan_kernels.dsl.primitives import at_most, branch, fma, lane_numbers, loop, where
from quantplan_kernels.formats.numbers import NumberFormat
from quantplan_kernels.jobs.gemm import Gemm, multiply
from quantplan_kernels.jobs.gemm.column_order import gather_columns, source_columns
from quantplan_kernels.jobs.tensors import PaddedTensor, Tensor
from quantplan_kernels.math.division import divide

TRANSPOSED_TILE = 8, 16  # the rows and columns that one index stands for in `requantize_transposed`
_SLOTS_IN_FLIGHT = 4


@dataclass(frozen=True)
class MatrixPass:
    """It fills the matrix `output`, whose rows have `width` elements, with `compute(p, row, column, lanes)`."""

    compute: Callable[[Arguments, Lanes, Lanes, int], Lanes]
    format: NumberFormat
    misalignment: Callable[[Arguments, int], Lanes | int] = lambda p, lanes: 0

    unit, context, inputs = 1, None, ()

    @property
    def outputs(self) -> Sequence[Tensor]:
        return [PaddedTensor("output", self.format)]

    def streaming(self) -> "MatrixPass":
        """What it writes is read at once, so it stays in the CPU's caches."""
        return self

    def vector_end(self, p: Arguments, lanes: int) -> Lanes:
        misalignment = self.outputs[0].misalignment(p, lanes) | p.width.value & lanes - 1 | self.misalignment(p, lanes)
        return where(misalignment == 0, p.count, 0)

    def apply(self, p: Arguments, indices: Sequence[Lanes], lanes: int, one_context: bool = False) -> None:
        places = (divide(index.to(u64), p.width) for index in indices)
        results = [self.compute(p, row.to(i64), column.to(i64), lanes) for row, column in places]
        for index, result in zip(indices, results, strict=True):
            self.outputs[0].store(p, index, result)

    def apply_to_unit(self, p: Arguments, index: Lanes) -> None:
        self.apply(p, [index], 1)


def _matrix_pass(make: Callable[[Gemm], MatrixPass]) -> Callable[..., MatrixPass]:
    """A pass takes the options of the GEMM that it serves."""
    return lambda **options: make(multiply(**options))


@_matrix_pass
def spread_bias(job: Gemm) -> MatrixPass:
    """Write the bias to every row of the output, for a library to add the product to."""
    bias = Tensor("bias", job.epilogue.format)
    return MatrixPass(lambda p, token, column, lanes: bias.load(p, column, lanes), bias.format, bias.misalignment)


@_matrix_pass
def reorder(job: Gemm) -> MatrixPass:
    """Copy the activation in the order of the weight's columns."""

    def compute(p: Arguments, token: Lanes, column: Lanes, lanes: int) -> Lanes:
        sources = source_columns(p, column + lane_numbers(lanes, i64))
        return gather_columns(job.activation_address(p, token), sources, job.activation_format.storage)

    return MatrixPass(compute, job.activation_format)


@_matrix_pass
def gate(job: Gemm) -> MatrixPass:
    """Apply the gate to `input`, which an ungated GEMM wrote."""
    epilogue, data = job.epilogue, Tensor("input", job.epilogue.format)

    def compute(p: Arguments, token: Lanes, column: Lanes, lanes: int) -> Lanes:
        rows = epilogue.stored_row(p, 2 * column + constant(range(2 * lanes), i64))
        return data.format.encode(epilogue.activate(p, data.format.decode(data.load(p, token * p.n + rows))))

    return MatrixPass(compute, data.format)


@_matrix_pass
def sum_experts(job: Gemm) -> MatrixPass:
    """Add up each token's rows of `input` under its routing weights, in the order of its slots."""
    data = Tensor("input", job.epilogue.format)

    def compute(p: Arguments, token: Lanes, column: Lanes, lanes: int) -> Lanes:
        def load(slot: Lanes) -> tuple[Lanes, Lanes]:
            exists = memory.load(p.expert_ids + 4 * slot, u32).to(i64) < p.experts
            weight = where(exists, memory.load(p.routing_weights + 4 * slot, f32), 0)
            return data.load(p, slot * p.width.value + column, lanes), weight

        def add_slots(first: Lanes, total: Lanes) -> Lanes:
            loaded = [load(at_most(first + later, end - 1)) for later in range(_SLOTS_IN_FLIGHT)]
            for later, (bits, weight) in enumerate(loaded):
                total = where(first + later < end, fma(data.format.decode(bits), weight, total), total)
            return total

        end, zeros = (token + 1) * p.top_k, constant([0] * lanes, f32)
        return data.format.encode(loop(end - p.top_k, end, _SLOTS_IN_FLIGHT, add_slots, zeros)[1])

    return MatrixPass(compute, data.format)


def _requantizing(job: Gemm) -> MatrixPass:
    """Round the weight's rows from `first_row` on to the activation's type."""

    def compute(p: Arguments, row: Lanes, column: Lanes, lanes: int) -> Lanes:
        runs = job.weights.fetch(p, (p.first_row + row) * p.k + column, lanes)
        return join([*map(job.requantizer(p, p.first_row + row), runs)])

    return MatrixPass(compute, job.activation_format, job.weights.misalignment)


requantize = _matrix_pass(_requantizing)


@dataclass(frozen=True)
class _Transposing(MatrixPass):
    """An index is a `TRANSPOSED_TILE`. Four neighbours go down the weight, so that they write whole sectors.

    The launch argument `width` counts the tiles across.
    """

    job: Gemm = field(kw_only=True)

    def apply(self, p: Arguments, indices: Sequence[Lanes], lanes: int, one_context: bool = False) -> None:
        rows, columns = TRANSPOSED_TILE
        down, across = (n.to(i64) for n in divide(indices[0].to(u64) >> 2, p.width))
        row, column = (4 * down + (indices[0] & 3)) * rows, p.first_column + across * columns
        corner = p.output + across * columns * p.n + row

        def vector_tile() -> None:
            # All the loads go first, since the branch in each row's division would keep them apart.
            fetched = [self.job.weights.fetch(p, (row + i) * p.k + column, columns) for i in range(rows)]
            requantizers = [self.job.requantizer(p, row + i) for i in range(rows)]
            tile = [join([*map(*one)]).view(u8) for one in zip(requantizers, fetched, strict=True)]
            for j in range(columns):
                memory.store(corner + j * p.n, join([one[j] for one in tile]))

        def one_element(i: Lanes, j: Lanes, _: None) -> None:
            memory.store(corner + j * p.n + i, self.compute(p, row + i, column + j, 1))

        def one_row(i: Lanes, _: None) -> None:
            loop(constant(0, i64), at_most(p.k - column, columns), 1, partial(one_element, i), None)

        def ragged_tile() -> None:
            loop(constant(0, i64), at_most(p.n - row, rows), 1, one_row, None)

        ragged = self.misalignment(p, columns) | p.k & columns - 1 | p.n & rows - 1 != 0
        branch(ragged | (row >= p.n), ragged_tile, vector_tile)

    def vector_end(self, p: Arguments, lanes: int) -> Any:
        return p.count


@_matrix_pass
def requantize_transposed(job: Gemm) -> MatrixPass:
    """Do the same for the columns from `first_column` on, and write their transpose."""
    return _Transposing(**vars(_requantizing(job)), job=job)

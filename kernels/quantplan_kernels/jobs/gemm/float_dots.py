"""Dot products of float activations with packed weights, in f32 and with no tensor cores."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from operator import add
from typing import TypeAlias

from quantplan_kernels.dsl.bytewise import multiply_add
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, each, f32, i64
from quantplan_kernels.dsl.primitives import at_most, loop, where
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.column_order import load_activations
from quantplan_kernels.jobs.tensors import Tensor

Accumulators: TypeAlias = tuple[Lanes, ...]  # one for each row and token, row by row

_CHAIN = 256  # single products that are summed apart, so that no chain of roundings grows as long as K


def activations(job: Gemm, p: Arguments, row: Lanes, column: Lanes, lanes: int) -> Lanes:
    """Return in f32 what meets some neighbouring columns of the weight, from the token at the address `row`."""
    return job.activation_format.decode(load_activations(job, p, row, column, lanes))


def dots(
    job: Gemm,
    p: Arguments,
    rows: Sequence[Lanes],
    tokens: Sequence[Lanes],
    lanes: int,
    thread: Lanes | int = 0,
    threads: int = 1,
) -> Accumulators:
    """Return one thread's share of the products of some rows and tokens.

    It sums `lanes` neighbours apart, in the same order whether it can load them at once or must take them singly.
    """
    starts = [job.weight_row(p, row) * p.k for row in rows]
    addresses = [job.activation_address(p, token) for token in tokens]
    thread, zeros = constant(0, i64) + thread, (constant(0, f32),) * (len(rows) * len(tokens))

    def add_products(lanes: int, column: Lanes, acc: Accumulators) -> Accumulators:
        for number, runs in enumerate(zip(*(job.weights.fetch(p, column, lanes, one) for one in starts), strict=True)):
            values = [activations(job, p, one, column + number * len(runs[0]), len(runs[0])) for one in addresses]
            acc = tuple(_dot(w, x, total) for (w, x), total in zip(product(runs, values), acc, strict=True))
        return acc

    def add_vector(column: Lanes, acc: Accumulators) -> Accumulators:
        return tuple(each(add, acc, add_products(lanes, column, zeros)))

    def add_singly(column: Lanes, acc: Accumulators) -> Accumulators:
        return tuple(each(add, acc, loop(column, at_most(column + lanes, p.k), 1, partial(add_products, 1), zeros)[1]))

    column, acc = loop(thread * lanes, _vector_end(job, p, lanes), threads * lanes, add_vector, zeros)
    return loop(column, p.k, threads * lanes, add_singly, acc)[1]


def column_dot(job: Gemm, p: Arguments, column: Lanes, token: Lanes) -> Lanes:
    """Return the transposed GEMM's sum down one column of the weight."""
    data, zero = Tensor("activation", job.activation_format), constant(0, f32)
    own = p._replace(activation=job.activation_address(p, token))

    def add_product(row: Lanes, total: Lanes) -> Lanes:
        x = data.format.decode(data.load(own, row))
        return multiply_add(next(job.weights.fetch(p, row * p.k + column, 1)), x, total)

    def add_chain(start: Lanes, total: Lanes) -> Lanes:
        return total + loop(start, at_most(start + _CHAIN, p.gemm_k), 1, add_product, zero)[1]

    return loop(constant(0, i64), p.gemm_k, _CHAIN, add_chain, zero)[1]


def _vector_end(job: Gemm, p: Arguments, lanes: int) -> Lanes:
    """Return the column up to which `lanes` weights and activations can be loaded at once."""
    data = Tensor("activation", job.activation_format)
    misalignment = job.weights.misalignment(p, lanes) | data.misalignment(p, lanes)
    misalignment |= data.drift(p, lanes, p.activation_padding) | p.k & min(lanes, SHORTEST_BLOCK) - 1
    return where(misalignment == 0, p.k & -lanes, 0)


def _dot(a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    for left, right in zip(a, b, strict=True):
        total = multiply_add(left, right, total)
    return total

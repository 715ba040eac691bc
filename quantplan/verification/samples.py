"""Data that finds faults: ties, 16-bit values, special values and every bit pattern."""

from math import prod
from typing import Any, TypeAlias

import numpy as np

from quantplan.core.op import op_of
from quantplan.core.operands import Operand
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.planning.granularity import Granularity, scale_shape
from quantplan.reference.blocks import block_extents, spread
from quantplan.reference.dispatch import Array

Random: TypeAlias = np.random.Generator
Shape: TypeAlias = tuple[int, ...]

SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40, -1e-40, 1e20, 65504, 6e-8]


def dtype_of(element: str) -> np.dtype[Any]:
    return TRAITS[ElementKind(element)].dtype


def cast(values: Any, element: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype_of(element))


def every_value(element: str) -> Array:
    dtype = dtype_of(element)
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def any_bits(rng: Random, shape: Shape, element: str) -> Array:
    dtype = dtype_of(element)
    return rng.integers(0, 256, prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def floats(rng: Random, shape: Shape, element: str, specials: float = 0.02) -> Array:
    """Normal values, and multiples of 1/8 that make ties, with a share of special values."""
    values = np.where(rng.random(shape) < 0.5, rng.normal(0, 20, shape), rng.integers(-600, 600, shape) / 8)
    return cast(np.where(rng.random(shape) < specials, rng.choice(SPECIALS, shape), values), element)


def blocks_of_every_sort(rng: Random, desc: Granularity) -> Array:
    """Data whose blocks differ in size. Of many blocks, some are all zeros, of one sign, or hold a special value."""
    shape, extents = scale_shape(desc), block_extents(desc)

    def per_block(values: Any) -> Array:
        return spread(values, desc.shape, extents)

    x = floats(rng, desc.shape, "f64", specials=0) * per_block(2.0 ** rng.integers(-9, 3, shape))
    sort = per_block(rng.integers(0, 12, shape) * (prod(shape) > 2))
    special = np.where(rng.random(desc.shape) < 0.05, per_block(rng.choice(SPECIALS, shape)), x)
    sorts = [sort == 1, sort == 2, sort == 3, sort > 9]
    return cast(np.select(sorts, [0 * x, abs(x), -abs(x), special], x), desc.element)


def scales(rng: Random, shape: Shape, element: str) -> Array:
    values = np.where(rng.random(shape) < 0.5, rng.uniform(0.05, 3, shape), rng.choice([0.25, 0.5, 7], shape))
    return cast(values, element)


def exact_inputs(rng: Random, desc: Any) -> dict[str, Array]:
    """Arrays for every input of an op whose results are exact."""
    operands = op_of(desc).operands(desc)

    def draw(operand: Operand) -> Array:
        if operand._rules.holds == "zero_point":
            fraction = 0 if operand.element is ElementKind.I32 else rng.integers(-3, 4, operand.shape) / 4
            return cast(rng.integers(desc.q_min, desc.q_max + 1, operand.shape) + fraction, operand.element)
        if operand._rules.holds == "scale" and dtype_of(operand.element).itemsize > 1:
            return scales(rng, operand.shape, operand.element)
        return (floats if operand.element == desc.element else any_bits)(rng, operand.shape, operand.element)

    inputs = {name: one for name, one in operands.items() if one.role == "input"}
    if "residual" in inputs:  # a special value spoils its whole row, so most rows must have none
        rows = Granularity(kind="per_token", element=desc.element, shape=desc.shape)
        terms = {"input": blocks_of_every_sort(rng, rows), "residual": floats(rng, desc.shape, desc.element, 0)}
        return {name: draw(one) for name, one in inputs.items() if not one.optional} | terms
    if isinstance(desc, Granularity) and operands["scale"].role == "output":
        others = {name: draw(one) for name, one in inputs.items() if name != "input" and not one.optional}
        return {"input": blocks_of_every_sort(rng, desc), **others}
    return {name: draw(one) for name, one in inputs.items()}

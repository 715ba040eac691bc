"""Test data that finds faults: ties, 16-bit values, special values and every bit pattern."""

import numpy as np

import quantplan as qp
from quantplan.reference.blocks import block_extents, spread
from tests.harness import dtype_of

SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40, -1e-40, 1e20, 65504, 6e-8]


def cast(values, element):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype_of(element))


def every_value(element):
    dtype = dtype_of(element)
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def any_bits(rng, shape, element):
    dtype = dtype_of(element)
    return rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def floats(rng, shape, element, specials=0.02):
    """Normal values, and multiples of 1/8 that make ties, with a share of special values."""
    values = np.where(rng.random(shape) < 0.5, rng.normal(0, 20, shape), rng.integers(-600, 600, shape) / 8)
    return cast(np.where(rng.random(shape) < specials, rng.choice(SPECIALS, shape), values), element)


def blocks_of_every_sort(rng, desc):
    """Data whose blocks differ in size. Of many blocks, some are all zeros, of one sign, or hold a special value."""
    shape, extents = qp.select(desc, device="sm_80").operands["scale"].shape, block_extents(desc)

    def per_block(values):
        return spread(values, desc.shape, extents)

    x = floats(rng, desc.shape, "f64", specials=0) * per_block(2.0 ** rng.integers(-9, 3, shape))
    sort = per_block(rng.integers(0, 12, shape) * (np.prod(shape) > 2))
    special = np.where(rng.random(desc.shape) < 0.05, per_block(rng.choice(SPECIALS, shape)), x)
    return cast(
        np.select([sort == 1, sort == 2, sort == 3, sort > 9], [0 * x, abs(x), -abs(x), special], x), desc.element
    )


def scales(rng, shape, element):
    return cast(
        np.where(rng.random(shape) < 0.5, rng.uniform(0.05, 3, shape), rng.choice([0.25, 0.5, 7], shape)), element
    )


def affine_inputs(rng, desc):
    """Arrays for every input of an affine op."""
    inputs = {}
    for name, operand in qp.select(desc, device="sm_80").operands.items():
        if name == "scale":
            inputs[name] = scales(rng, operand.shape, operand.element)
        elif name == "zero_point":
            inputs[name] = cast(rng.integers(desc.q_min, desc.q_max + 1, operand.shape), "i32")
        elif operand.role == "input":
            draw = floats if operand.element == desc.element else any_bits
            inputs[name] = draw(rng, operand.shape, operand.element)
    return inputs


def granularity(rng, *, even=False):
    """The `kind`, `shape` and block fields of a random descriptor, with extents that leave every sort of tail."""
    kind = str(rng.choice(list(qp.QuantizeKind)))
    rank = rng.integers(2 if kind == "per_block" else 1, 5)
    shape = [int(rng.choice([1, 2, 3, 5, 8, 9, 16, 33])) for _ in range(rank - 1)]
    shape.append(int(rng.choice([1, 2, 6, 7, 16, 18, 64, 96, 127, 130, 256])))
    shape[-1] += even and shape[-1] % 2

    def block():
        return int(rng.choice([1, 2, 3, 7, 8, 16, 20, 32, 128]))

    fields = {"kind": kind, "shape": tuple(shape)}
    if kind in ("per_channel", "per_group"):
        fields["axis"] = int(rng.choice([-1, rng.integers(-rank, rank)]))
    if kind == "per_group":
        fields["group_size"] = block()
    if kind == "per_block":
        fields["block_shape"] = block(), block()
    return fields


def misalign(rng, names):
    """Offsets for `harness.run`: half of the time, none."""
    return {name: int(rng.choice([0, 0, 1, 3, 8])) for name in names} if rng.random() < 0.5 else {}

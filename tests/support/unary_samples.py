"""Arguments on which a function is hardest to get right, and the check of a run against its guarantee."""

from functools import cache

import numpy as np
import pytest

import quantplan as qp
from quantplan.reference.accuracy import error_shares
from quantplan.verification import samples
from quantplan.verification.samples import dtype_of
from quantplan_kernels.formulas.unary import KINDS
from tests.support.harness import run

OPS = [
    pytest.param(kind, backward, id=kind + "_backward" * backward)
    for kind, row in KINDS.items()
    for backward in ((False, True) if row.gradient else (False,))
]
PARAMS = {"threshold": (0.25, -7.5), "powi": (-7,)}  # for the kinds with no default
KINKS = [0.25, 0.5, 1, 1.5, 2, 3, 6]
# Where a formula changes its method, or a function has a root, overflows or underflows.
SEAMS = [2**-120, 2**-60, 2**-7, 0.5**0.5, 2**0.5, 4.5, 13.25, 16.5, 22, 28.5, 64, 127, 128, 149, 1024, 2**60]
ROOTS = [0.7517915246935645, 0.7524614220710163, 1.1924312145154952, 1.2784645427610738, 2.4570247382208006]
LIMITS = [87.33654475, 88.72283905, 89.41598629, 708.3964185322641, 709.782712893384, 710.475860073944, 4.0850034e36]
# The f32 and the f64 that lie closest to a multiple of π/2.
NEAR_QUARTER_TURNS = [16367173 * 2.0**72, 6381956970095103 * 2.0**797, 252.89820861816406, 45.553093477052]


def neighbours(points, element, reach):
    """The `reach` floats on either side of each point, and their negatives."""
    dtype = dtype_of(element)
    bits = np.abs(samples.cast(points, element)).view(f"i{dtype.itemsize}")
    near = np.maximum(bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype), 0).view(dtype).ravel()
    return np.concatenate([near, -near])


@cache
def arguments(element, count=8000, seed=0):
    """Every value of a 16-bit type. For the others, a few times `count` from all over, and around every hard place."""
    if dtype_of(element).itemsize == 2:
        return samples.every_value(element)
    rng, info = np.random.default_rng(seed), np.finfo(dtype_of(element))
    signs = rng.choice([-1, 1], count)
    landmarks = rng.choice([*KINKS, *ROOTS, *range(4, 30)], count)
    spread = [
        *(rng.uniform(-width, width, count) for width in (1, 5, 30, 1.1 * np.log(info.max))),
        signs * 2.0 ** rng.uniform(-30, 70, count),
        signs * (landmarks + rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-info.nmant, 0, count)),
        np.rint(2.0 ** rng.uniform(0, info.nmant, count // 4)) * np.pi / 2,
        samples.SPECIALS,
    ]
    hard = [0, info.smallest_normal, info.max, *KINKS, *SEAMS, *ROOTS, *LIMITS, *NEAR_QUARTER_TURNS, *range(4, 30)]
    parts = [samples.any_bits(rng, (count,), element), neighbours(hard, element, 8)]
    return np.concatenate([*parts, *(samples.cast(part, element) for part in spread)])


def factors(rng, shape, element):
    """Gradients from upstream: mostly moderate, and some of any size at all."""
    wild = np.where(
        rng.random(shape) < 0.1, samples.floats(rng, shape, element, 1), samples.any_bits(rng, shape, element)
    )
    return np.where(rng.random(shape) < 0.1, wild, samples.cast(rng.normal(0, 2, shape), element))


def unary_problem(kind, element, backward, values, params=None, seed=0):
    """A descriptor, and its inputs with `values` as `x` or as the saved tensor."""
    descriptor = qp.UnaryBackwardDescriptor if backward else qp.UnaryDescriptor
    desc = descriptor(kind=kind, element=element, shape=values.shape, params=params or PARAMS.get(kind))
    *others, last = (name for name, one in qp.select(desc, device="sm_80").operands.items() if one.role == "input")
    return desc, {name: factors(np.random.default_rng(seed), values.shape, element) for name in others} | {last: values}


def assert_within_guarantee(desc, device, preference=None, offsets=None, **inputs):
    """Returns the outputs."""
    outputs = run(desc, device, preference, offsets, **inputs)
    guarantee = qp.select(desc, preference, device=device).precision_guarantee
    for name, shares in error_shares(desc, guarantee, inputs, outputs).items():
        if (shares > 1).any():
            worst = shares.argmax()
            at = {key: value.flat[worst] for key, value in inputs.items() if value.shape == shares.shape}
            got = outputs[name].flat[worst]
            raise AssertionError(f"{desc!r}: {(shares > 1).sum()} are out; {got} at {at} by {shares.max()} times")
    return outputs

"""Any op, on descriptors, row strides and alignments that are drawn from its definition, is held to its reference.

`QUANTPLAN_TEST_SEEDS=50 pytest tests/ops/test_properties.py` searches further.
"""

import os
import random
from contextlib import suppress
from dataclasses import replace
from enum import EnumType
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan.core.op import OPS
from quantplan.core.plan import skus_for
from quantplan.core.schema import SIZE, field_parts
from quantplan.interop.devices import device_name, open_device
from quantplan.interop.elements import FLOATS
from quantplan.verification.findings import trial
from quantplan.verification.running import SENTINEL, outputs_of
from tests.support.shapes import granularity

SEEDS = range(int(os.environ.get("QUANTPLAN_TEST_SEEDS", 1)))
DRAWS = 8  # for one seed. They differ only in what kernels take at launch, so they need few of them
MOST_BYTES = 2**20
EXTENTS = [1, 2, 3, 5, 7, 8, 16, 17, 31, 32, 33, 64, 96, 127, 130, 256, 288, 512, 1031, 2048]


def with_changes(rng, desc, draws):
    """`desc` after a few random changes, of which those that make no sense or are too large are left out."""
    op = OPS[type(desc)]
    for _ in range(6 * bool(draws)):
        with suppress(ValidationError):
            changed = desc.model_copy(update=rng.choice(draws)(desc))
            if sum(one.nbytes for one in op.operands(changed).values()) <= MOST_BYTES:
                desc = changed
    return desc


def choices(rng, op):
    """Ways to change a field that names one of a few things."""
    for name, parts in field_parts(op.descriptor).items():
        values = [part for part in parts if isinstance(part, str) and part != SIZE] + [False, True] * (bool in parts)
        if values := values + [member for part in parts if isinstance(part, EnumType) for member in part]:
            yield lambda desc, name=name, values=values: {name: rng.choice(values)}


def numbers(rng, op):
    """Ways to change its extents, axes, ranges and constants."""

    def near(value):
        if isinstance(value, tuple):
            return tuple(near(one) if rng.random() < 0.6 else one for one in value)
        if isinstance(value, float):
            return value * rng.choice([0.25, 0.9, 3])
        small = rng.randint(-3, 3)
        return rng.choice([rng.choice(EXTENTS), rng.choice(EXTENTS), (value or 0) + small or 1, small or -1])

    for name, parts in field_parts(op.descriptor).items():
        if int in parts or float in parts:
            yield lambda desc, name=name: {name: near(getattr(desc, name))}
    if "shape" in op.descriptor.model_fields:
        yield lambda desc: {"shape": (rng.choice([1, 2, 3]), *desc.shape[rng.randrange(3) :])}
    if {"shape", "block_shape"} <= op.descriptor.model_fields.keys():
        unset = dict.fromkeys(("axis", "group_size", "block_shape"))
        yield from [lambda desc: unset | granularity(np.random.default_rng(rng.getrandbits(32)))] * 2


def first_descriptor(rng, op, device):
    """One of the op's small probes that some kernel serves, with other choices made."""
    while True:
        element = rng.choice(FLOATS)
        if not (probes := [*op.probes(element, device)]):
            continue
        settings, problems = rng.choice(probes)
        with suppress(ValidationError):
            probe = op.descriptor(**{"element": element, **rng.choice(settings), **rng.choice(problems)})
            desc = with_changes(rng, with_changes(rng, probe, [*numbers(rng, op)]), [*choices(rng, op)])
            if sum(one.nbytes for one in op.operands(desc).values()) <= MOST_BYTES and served(desc, device):
                return desc


def served(desc, device):
    return skus_for(desc, qp.PlanPreference(), device)


def run_with_gaps(plan, inputs, offsets, gaps):
    """The plan gets the first columns of wider arrays, whose others must stay as they were."""

    def wider(name, array):
        gap = np.full((*array.shape[:-1], gaps[name] * array.itemsize), 0xFF, np.uint8).view(array.dtype)
        return np.concatenate([array, gap], -1)

    def narrowed(name, ref):
        shape = plan.operands[name].shape
        return replace(ref, shape=shape, strides=[int(np.prod(ref.shape[axis + 1 :])) for axis in range(len(shape))])

    def run(args, workspace):
        views = {name: narrowed(name, ref) for name in gaps if (ref := getattr(args, name)) is not None}
        plan.run(replace(args, **views), workspace=workspace)

    wide = {name: replace(o := plan.operands[name], shape=(*o.shape[:-1], o.shape[-1] + gaps[name])) for name in gaps}
    padded = {name: wider(name, one) if name in gaps else one for name, one in inputs.items()}
    outputs = outputs_of(SimpleNamespace(**vars(plan) | {"operands": plan.operands | wide}, run=run), padded, offsets)
    for name in gaps.keys() & outputs.keys():
        outputs[name], gap = map(np.ascontiguousarray, np.split(outputs[name], [-gaps[name]], -1))
        assert (gap.view(np.uint8) == SENTINEL).all(), f"a write between the rows of {name}"
    return outputs


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", OPS.values(), ids=lambda op: op.name)
def test_any_problem_layout_and_variant_keeps_the_guarantee(device, op, seed):
    rng, target = random.Random(f"{op.name} {seed}"), open_device(device_name(device))
    first, variants = first_descriptor(rng, op, target), []
    for _ in range(DRAWS):
        desc = with_changes(rng, first, [*numbers(rng, op)])
        able = [sku.variant for sku in served(desc, target)]
        if len(variants) < 2 and able:  # each costs a compile
            variants.append(rng.choice(able))
        if not (able := [variant for variant in variants if variant in able]):
            desc, able = first, [served(first, target)[0].variant]
        plan = qp.select(desc, qp.PlanPreference(variant=rng.choice(able)), device=device)
        offsets = {name: rng.choice([0, 0, 1, 3, 8]) for name in (*plan.operands, "workspace") if rng.random() < 0.5}
        strided = [name for name, one in plan.operands.items() if one._rules.padded_rows and len(one.shape) > 1]
        gaps = {name: rng.choice([1, 3, 8, 64]) for name in strided if rng.random() < 0.6}
        data = np.random.default_rng(rng.getrandbits(32))
        finding = trial(plan, data, lambda inputs: run_with_gaps(plan, inputs, offsets, gaps))  # noqa: B023
        assert finding.share <= 1, f"{finding.measured}: {plan.sku.id}, {desc!r}, {offsets=}, {gaps=}"

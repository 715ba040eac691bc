"""The vectors in `specs/`, on every back end and on the reference."""

import json

import numpy as np
import pytest

import quantplan as qp
from quantplan.reference import evaluate
from quantplan.verification.samples import cast
from tests.support.harness import ROOT, assert_same_bits, run, variants

VECTORS = [
    pytest.param(vector, id=f"{path.stem}: {vector['case']}")
    for path in sorted((ROOT / "specs").glob("*.json"))
    for vector in json.loads(path.read_text())
]


def read(vector):
    """The descriptor, inputs and outputs. A list is an array in row-major order; a bare number stays a number."""
    desc = getattr(qp, f"{vector['op']}Descriptor")(**vector["descriptor"])
    operands = qp.select(desc, device="sm_80").operands

    def array(name, values):
        if not isinstance(values, list):
            return values
        return cast(np.array(values, np.float64), operands[name].element).reshape(operands[name].shape)

    return desc, *(
        {name: array(name, values) for name, values in vector[side].items()} for side in ("inputs", "outputs")
    )


def assert_outputs(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bits(actual[name], expected[name], name)


@pytest.mark.parametrize("vector", VECTORS)
def test_kernels(device, vector):
    desc, inputs, outputs = read(vector)
    for preference in variants(desc, device)[:2]:
        assert_outputs(run(desc, device, preference, **inputs), outputs)


@pytest.mark.parametrize("vector", VECTORS)
def test_reference(vector):
    desc, inputs, outputs = read(vector)
    assert_outputs(evaluate(desc, **inputs), outputs)

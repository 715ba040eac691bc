"""ONNX's own node cases, for the types that we share."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import quantplan as qp
from quantplan.reference import evaluate
from tests.support.harness import assert_same_bits, run

SHARED = ["", "_axis", "_e4m3fn", "_e5m2", "_uint4", "_int4"]
STATIC_CASES = [
    *(f"quantizelinear{suffix}" for suffix in [*SHARED, "_blocked_asymmetric"]),
    *(f"dequantizelinear{suffix}" for suffix in [*SHARED, "_blocked", "_e4m3fn_float16", "_e4m3fn_zero_point"]),
]


@pytest.fixture(scope="module")
def cases():
    """By name: the node's attributes, its inputs and its outputs."""

    def arrays(values):
        return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]

    with warnings.catch_warnings(action="ignore"):
        wanted = [case for case in collect_testcases(None) if "quantizelinear" in case.name]
    return {
        case.name.removeprefix("test_"): (
            {attribute.name: attribute.i for attribute in case.model.graph.node[0].attribute},
            *map(arrays, case.data_sets[0]),
        )
        for case in wanted
    }


def as_stored(codes):
    if codes.dtype not in (ml_dtypes.int4, ml_dtypes.uint4):
        return codes
    nibbles = codes.astype(np.int8).view(np.uint8) & 15
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def assert_both_give(desc, device, inputs, expected):
    for outputs in (run(desc, device, **inputs), evaluate(desc, **inputs)):
        for name, values in expected.items():
            assert_same_bits(outputs[name], values, name)


@pytest.mark.parametrize("name", STATIC_CASES)
def test_static_cases(device, cases, name):
    attributes, (x, scale, *zero_point), (y,) = cases[name]
    if "int4" in name and x.shape == (5,):
        x, y = np.concatenate([x, x[:1]]), np.concatenate([y, y[:1]])
    fields = {"kind": "per_tensor"}
    if scale.size > 1:
        size = attributes.get("block_size")
        fields = {"kind": "per_group" if size else "per_channel", "axis": attributes.get("axis", 1), "group_size": size}
    descriptor, floats, codes = (qp.DequantizeDescriptor, y, x) if name[0] == "d" else (qp.QuantizeDescriptor, x, y)
    desc = descriptor(element=floats.dtype, shape=x.shape, quantized=codes.dtype, scale_element=scale.dtype, **fields)
    inputs = {"input": as_stored(x), "scale": scale}
    if zero_point and desc.q_min is not None:
        inputs["zero_point"] = zero_point[0].astype(np.int32)
    assert_both_give(desc, device, inputs, {"output": as_stored(y)})


@pytest.mark.parametrize("suffix", ["", "_max_adjusted", "_min_adjusted"])
def test_dynamic_cases(device, cases, suffix):
    _, (x,), (y, scale, zero_point) = cases[f"dynamicquantizelinear{suffix}"]
    desc = qp.DynamicQuantizeDescriptor(
        kind="per_tensor", element="f32", shape=x.shape, quantized="u8", mode="asymmetric"
    )
    assert_both_give(
        desc, device, {"input": x}, {"output": y, "scale": scale, "zero_point": zero_point.astype(np.int32)}
    )

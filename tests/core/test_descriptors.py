import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from pydantic import ValidationError

import quantplan as qp

BASE = {"kind": "per_token", "element": "bf16", "shape": (4, 8)}


@pytest.mark.parametrize(
    ("element", "spellings"),
    [
        ("f16", ["float16", "FP16", "half", np.float16, np.dtype("f2"), torch.float16]),
        ("bf16", ["BFloat16", "torch.bfloat16", ml_dtypes.bfloat16, torch.bfloat16]),
        ("s8", ["INT8", "i8", np.int8, torch.int8]),
        ("u4", ["uint4", ml_dtypes.uint4, torch.uint4]),
        ("fp8e4m3", ["float8_e4m3fn", "FP8_E4M3", ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn]),
    ],
)
def test_element_spellings(element, spellings):
    assert {qp.ElementKind(spelling) for spelling in spellings} == {element}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"element": "s8"}, "expected one of f16, bf16, f32, f64"),
        ({"element": "float"}, "not an element type"),
        ({"element": np.dtype(">f4")}, "not an element type"),
        ({"quantized": ml_dtypes.float8_e4m3}, "another format"),
        ({"quantized": torch.float8_e4m3fnuz}, "another format"),
        ({"quantized": "f16"}, "quantized must be one of"),
        ({"quantized": "i32"}, "only in fake quantize"),
        ({"shape": (4, -1)}, "greater than or equal to 0"),
        ({"shape": (4, True)}, "expected an integer"),
        ({"shape": (4, 2.5)}, "valid integer"),
        ({"shape": (1,) * 9}, "at most 8"),
        ({"shape": (2**20, 2**20 + 1)}, r"2\^40"),
        ({"shape": (0, 2**40, 2**40)}, r"2\^40"),
        ({"shape": ()}, "too few axes"),
        ({"shape": (4, 7), "quantized": "s4"}, "must be even"),
        ({"kind": "per_tensor", "shape": (), "quantized": "u4"}, "must be even"),
        ({"axis": 0}, "per_token does not use axis"),
        ({"group_size": 4}, "per_token does not use group_size"),
        ({"kind": "per_channel"}, "per_channel needs axis"),
        ({"kind": "per_channel", "axis": -3}, "out of range"),
        ({"kind": "per_group"}, "per_group needs group_size"),
        ({"kind": "per_group", "group_size": 0}, "greater than 0"),
        ({"kind": "per_block", "block_shape": (2, 2), "shape": (8,)}, "too few axes"),
        ({"q_min": 5, "q_max": 4}, "not a range"),
        ({"q_min": -129}, "q_min -129 to q_max 127 is not a range within -128 to 127"),
        ({"quantized": "fp8e4m3", "q_max": 240}, "does not use q_min or q_max"),
        ({"scale_element": "f16"}, "must be f32 or bf16"),
        ({"division": "fast"}, "'exact' or 'reciprocal'"),
        ({"colour": "red"}, "Extra inputs"),
    ],
)
def test_nonsense_is_refused_as_it_is_built_or_copied(change, message):
    with pytest.raises(ValidationError, match=message):
        qp.QuantizeDescriptor(**BASE | change)
    with pytest.raises(ValidationError, match=message):
        qp.QuantizeDescriptor(**BASE).model_copy(update=change)


def test_defaults_follow_the_other_fields():
    desc = qp.QuantizeDescriptor(kind="PER_GROUP", element="f64", shape=np.array([4, 8]), group_size=np.int64(4))
    assert (desc.shape, desc.axis, desc.q_min, desc.q_max, desc.scale_element) == ((4, 8), -1, -128, 127, "f64")
    other = desc.model_copy(update={"quantized": "u4", "element": "f16"})
    assert (other.q_min, other.q_max, other.scale_element) == (0, 15, "f32")


def test_an_odd_width_is_fine_where_no_codes_are_stored():
    assert qp.FakeQuantizeDescriptor(**BASE | {"shape": (4, 7), "quantized": "s4"}).q_max == 7


def test_models_are_frozen_hashable_and_survive_json_and_pickle():
    plan = qp.select(qp.QuantizeDescriptor(**BASE), device="sm_90")
    fp8 = qp.DequantizeDescriptor(kind="per_block", element="f16", shape=(9, 9), block_shape=(2, 3), quantized="e5m2")
    for model in (plan.descriptor, fp8, plan.sku, plan.precision_guarantee, qp.PlanPreference(variant="runs")):
        for copy in (type(model).model_validate_json(model.model_dump_json()), pickle.loads(pickle.dumps(model))):
            assert copy == model
            assert hash(copy) == hash(model)
        with pytest.raises(ValidationError, match="frozen"):
            setattr(model, next(iter(type(model).model_fields)), None)


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        ("ComputeScale", {"quantized": "u8"}, "a symmetric scale needs a signed type"),
        ("DynamicQuantize", {"q_max": 0}, "q_max of at least 1"),
        ("DynamicQuantize", {"quantized": "e4m3", "mode": "asymmetric"}, "cannot be asymmetric"),
        ("DynamicQuantize", {"quantized": "e5m2", "q_min": -1}, "does not use q_min or q_max"),
        ("DynamicQuantize", {"quantized": "i32"}, "only in fake quantize"),
        ("GatedQuantize", {"quantized": "u4"}, "needs a signed type"),
        ("GatedQuantize", {"activation": "tanh"}, "activation"),
        ("MxQuantize", {"format": "nvfp4", "scale_rounding": "floor"}, "nvfp4 does not use scale_rounding"),
        ("MxQuantize", {"format": "mxfp4", "shape": (4, 33)}, "must be even"),
        ("MxDequantize", {"format": "mxfp8", "shape": ()}, "too few axes"),
    ],
)
def test_computed_scales_that_make_no_sense(op, fields, message):
    usual = {"element": "f16", "shape": (4, 32)} | ({} if "format" in fields else {"kind": "per_token"})
    with pytest.raises(ValidationError, match=message):
        getattr(qp, f"{op}Descriptor")(**usual | fields)

"""The list of SKUs, and descriptors as files."""

import json
from math import inf

import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan.core.op import op_of
from quantplan.core.plan import skus_for
from quantplan.core.selection import SelectContext, verdicts
from quantplan.interop.devices import open_device
from quantplan.runtime.launch import launches_in
from tests.support.problems import TYPES, random_descriptors

SAVED = """{"type": "DynamicQuantizeDescriptor", "version": 1, "kind": "per_group", "element": "bf16",
"shape": [8, 256], "axis": -1, "group_size": 128, "block_shape": null, "quantized": "s4", "q_min": -8, "q_max": 7,
"scale_element": "f32", "division": "exact", "mode": "symmetric"}"""
DESC = qp.DynamicQuantizeDescriptor(kind="per_group", element="bf16", shape=(8, 256), group_size=128, quantized="s4")


@pytest.mark.parametrize(
    ("device", "elements"), [("sm_90", "bf16 f32"), ("sm_86", "f16 f64"), ("cpu", "f16 bf16 f32 f64")]
)
def test_whatever_select_could_give_is_listed(device, elements):
    listed = {sku.id: sku for element in elements.split() for sku in qp.list_skus(device, element=element)}
    drawn = random_descriptors(np.random.default_rng(0), 3000)
    for number, desc in enumerate(one for one in drawn if one.element in elements.split()):
        for sku in skus_for(desc, qp.PlanPreference(allow_sm90a=number % 3 > 0), open_device(device)):
            assert listed.get(sku.id) == sku, desc


def test_a_launch_starts_early_only_if_its_kernel_can_wait():
    """Before sm_90 the instruction that waits is left out."""
    early = set()
    for number, desc in enumerate(random_descriptors(np.random.default_rng(2), 600)):
        context = SelectContext(open_device("sm_90"), qp.PlanPreference(allow_sm90a=number % 3 > 0))
        for _, program in verdicts(op_of(desc).candidates(desc), op_of(desc).make_problem(desc, context), context):
            if not isinstance(program, str) and any(one.pdl for one in launches_in(program.launches)):
                early.add(program.sku.arch)
    assert early == {"sm_90", "sm_90a"}


def test_filters():
    assert [sku.id for sku in qp.list_skus("cpu", op="GELU-tanh", element=np.float16)] == ["gelu_tanh.f16.flat.cpu"]
    gemms = {sku.op for sku in qp.list_skus("cpu", category="gemm", element="f32")}
    assert gemms == {f"{format}_gemm" for format in ("affine", "gguf", "mx", "nf4", "scaled")}
    assert qp.list_skus(op="nf4_gemm", element="f64") == []
    for bad in ({"op": "gelo", "element": "f16"}, {"element": "s8"}, {"element": "f8"}, {"category": "conv"}):
        with pytest.raises(qp.InvalidProblemError, match=next(iter(bad.values()))):
            qp.list_skus(**bad)


def test_every_descriptor_reads_back():
    endless = qp.UnaryDescriptor(kind="hardtanh", element="f32", shape=(), params=(-inf, 0.1))
    for desc in (endless, *random_descriptors(np.random.default_rng(1), 5 * len(TYPES))):
        assert (
            qp.read_descriptor(desc.model_dump_json()) == type(desc).model_validate_json(desc.model_dump_json()) == desc
        )


def test_the_first_stored_format_still_opens():
    assert qp.read_descriptor(SAVED) == DESC
    assert json.loads(DESC.model_dump_json()) == json.loads(SAVED)
    with pytest.raises(ValidationError, match="type: expected ComputeScaleDescriptor"):
        qp.ComputeScaleDescriptor.model_validate_json(SAVED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_typed_by_hand(encoding):
    text = (
        '\r\n{"Type": "dynamic_quantize",\r\n "KIND": "Per_Group ", "Element": "BFloat16", "shape": ["8", 256.0],\r\n'
    )
    text += ' "groupSize": 128, "quantized": "INT4", "Division": "Exact"}\r\n'
    assert qp.read_descriptor(text.encode(encoding)) == qp.read_descriptor("\ufeff" + text) == DESC


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAVED.replace('"group_size"', '"group_sise"'), "^group_sise: there is no such field$"),
        (SAVED.replace("bf16", "bf15"), "^element: 'bf15' is not an element type"),
        (SAVED.replace("[8, 256]", "[8, -1]"), r"^shape\.1: "),
        (SAVED.replace('"element": "bf16",', ""), "^element: Field required$"),
        (SAVED.replace('"version": 1', '"version": 2'), "^version: expected 1, got 2"),
        (SAVED.replace("Dynamic", "Static"), "^type: expected one of .* got 'StaticQuantizeDescriptor'$"),
        (SAVED.replace('"q_min"', '"AXIS"'), "'AXIS' is given twice"),
        (SAVED[:-1], "^expected JSON: .* line 3"),
        (b"\xff\x00\xfe", "^expected JSON"),
        ("[" * 60_000, "^expected JSON"),
        (f"[{SAVED}]", "expected one JSON object, got a list"),
        (" " * 70_000, "less than 65536 bytes"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_what_is_wrong_is_named_in_one_line(text, message):
    with pytest.raises(qp.InvalidProblemError, match=message) as caught:
        qp.read_descriptor(text)
    assert "\n" not in str(caught.value)

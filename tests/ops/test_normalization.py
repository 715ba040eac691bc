"""RMS normalization with quantization: the reference's bits, and the reference against f64 and torch."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import quantplan as qp
from quantplan.functional.normalization import rms_norm_quantize
from quantplan.reference import evaluate
from quantplan.torch.functions import normalization
from quantplan.verification import samples
from quantplan.verification.findings import ranks
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import assert_follows_reference, assert_same_bits, run, variants
from tests.support.ptx import checked_ptx
from tests.support.shapes import granularity, misalign

TOKEN, GROUP = {"kind": "per_token"}, {"kind": "per_group", "group_size": 128}
KERNELS = [
    {"element": "bf16", "quantized": "fp8e4m3", "dynamic": True},
    {"element": "f16", "quantized": "s4", "dynamic": True, "scale_element": "f16", "division": "reciprocal"},
    {"element": "f32", "quantized": "s8", "dynamic": False},
    {"element": "f64", "quantized": "fp8e5m2", "dynamic": False},
]
each_kernel = pytest.mark.parametrize("fields", KERNELS, ids=lambda fields: fields["element"])


def describe(**fields):
    return qp.RmsNormQuantizeDescriptor(**KERNELS[0] | fields)


@each_kernel
@pytest.mark.parametrize("kind", [TOKEN, GROUP], ids=["token", "group"])
def test_rows_of_every_length_in_every_variant(device, fields, kind):
    rng = np.random.default_rng(0)
    for width in (2, 8, 30, 192, 256, 264, 2048, 2050, 4096, 5120, 16384, 20_008):
        desc = describe(**fields, **kind, shape=(2, 3, width), with_residual=True)
        inputs = samples.exact_inputs(rng, desc)
        for preference in [one for one in variants(desc, device) if one.variant != "two_pass"]:
            for offsets in ({}, {str(rng.choice([*inputs, "output", "residual_output"])): 1}):
                assert_follows_reference(desc, device, preference, offsets, **inputs)


@pytest.mark.parametrize("fields", KERNELS[1:3], ids=["dynamic", "static"])
def test_random_granularities_with_and_without_a_residual(device, fields):
    rng = np.random.default_rng(1)
    for turn in range(80):
        desc = describe(**fields, **granularity(rng, even=True), with_residual=[None, False][turn % 3 == 0], eps=0.5)
        inputs = samples.exact_inputs(rng, desc.model_copy(update={"with_residual": True}))
        if turn % 3 < 2:
            del inputs["residual"]
        inputs |= {"scale_ub": 2.5} if desc.dynamic and turn % 2 else {}
        for preference in variants(desc, device):
            assert_follows_reference(desc, device, preference, misalign(rng, [*inputs, "output"]), **inputs)


@pytest.mark.parametrize("shape", [(0, 16), (3, 0), (0,)])
@pytest.mark.parametrize("kind", [TOKEN, GROUP, {"kind": "per_tensor"}])
def test_empty_tensors(device, kind, shape):
    desc = describe(**KERNELS[1], **kind, shape=shape)
    assert_follows_reference(desc, device, **samples.exact_inputs(np.random.default_rng(2), desc))


@pytest.mark.parametrize("width", [96, 4099, 70_000])
def test_the_rule_is_within_a_few_roundings_of_the_true_norm(device, width):
    rng = np.random.default_rng(3)
    x, weight = (samples.cast(rng.normal(1, 3, shape), "f32") for shape in ((20, width), width))
    desc = describe(**TOKEN, element="f32", shape=x.shape)
    true = torch.nn.functional.rms_norm(torch.tensor(x).double(), (width,), torch.tensor(weight).double(), 1e-6).numpy()
    got = run(desc, device, input=x, weight=weight)
    np.testing.assert_allclose(got["scale"], np.abs(true).max(1) / 448, rtol=(10 + width / 4096) * 2.0**-24)
    plain = qp.QuantizeDescriptor(**TOKEN, element="f64", shape=x.shape, quantized="fp8e4m3")
    codes = evaluate(plain, input=true, scale=got["scale"])["output"]
    error = np.abs(ranks(got["output"], desc.quantized) - ranks(codes, desc.quantized))
    assert error.max() <= 1
    assert error.mean() < 1e-4


def draw(device, *shape):
    return to_torch(samples.floats(np.random.default_rng(shape), shape, "bf16", specials=0), device)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(to_numpy(a), to_numpy(b))


@pytest.mark.parametrize("width", [4096, 1001])
def test_a_row_has_the_same_bits_alone(device, width):
    x, residual, weight = draw(device, 300, width), draw(device, 1, 300, width)[0], draw(device, width)
    together = rms_norm_quantize(x, weight, residual, **TOKEN, quantized="fp8e4m3")
    alone = rms_norm_quantize(x[77:78], weight, residual[77:78], **TOKEN, quantized="fp8e4m3")
    assert_same(alone, [one[77:78] for one in together])


@pytest.mark.parametrize("kind", [TOKEN, GROUP, {"kind": "per_tensor"}])
@pytest.mark.parametrize(("width", "pitch"), [(256, 512), (256, 259), (250, 256)])
def test_in_place_with_a_row_stride_and_either_type_of_weight(device, kind, width, pitch):
    x, residual, weight = draw(device, 5, pitch)[:, :width], draw(device, 1, 5, width)[0], draw(device, width)
    desc = describe(**kind, shape=x.shape)
    expected = evaluate(desc, input=to_numpy(x), residual=to_numpy(residual), weight=to_numpy(weight))
    plan = qp.select(desc, device=device)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    for gains in (weight, weight.float(), weight):
        given = {name: to_torch(np.zeros_like(one), device) for name, one in expected.items()}
        given["residual"] = given["residual_output"].copy_(residual)
        plan.run(qp.RmsNormQuantizeArgs(input=x, weight=gains, **given), workspace=workspace)
        for name, values in expected.items():
            assert_same_bits(to_numpy(given[name]), values, name)


def test_the_function_returns_what_it_was_given_to_work_on(device):
    x, residual, weight = draw(device, 5, 64), draw(device, 1, 5, 64)[0], draw(device, 64)
    fields = {**TOKEN, "quantized": "fp8e4m3"}
    summed = rms_norm_quantize(x + residual, weight, **fields)
    assert summed.residual is None
    result = rms_norm_quantize(x, weight, kept := residual.clone(), out=(None, None, kept), **fields)
    assert result.residual is kept
    assert_same(result, (summed.codes, summed.scale, x + residual))
    assert_same(normalization.rms_norm_quantize(x, weight, residual, **fields), result)
    x, weight = x.float(), weight.float()
    static = normalization.rms_norm_quantize(x, weight, x, 0.5)
    assert static.scale == 0.5
    assert_same(static[::2], (rms_norm_quantize(2 * x, weight, scale=0.5).codes, 2 * x))


def test_what_cannot_be_is_refused():
    for fields, message in (({"eps": -1}, "eps"), ({"quantized": "u8"}, "signed"), ({"shape": ()}, "no rows")):
        with pytest.raises(ValidationError, match=message):
            describe(**{"kind": "per_tensor", "shape": (2, 8)} | fields)
    wide, weight = draw("cpu", 4, 16), draw("cpu", 8)
    plan, x = qp.select(describe(**TOKEN, shape=(4, 8)), device="cpu"), wide[:, :8]
    sound = {"input": x, "weight": weight, "scale": torch.empty(4), "output": x.to(torch.float8_e4m3fn)}
    for wrong, message in (
        ({"weight": weight.half()}, r"weight: expected f32 \(float32\) or bf16, got float16"),
        ({"weight": weight[1:]}, r"weight: expected shape \(8,\)"),
        ({"residual_output": wide.view(8, 8)[:4]}, "residual_output: expected to lie apart from input"),
    ):
        with pytest.raises(qp.InvalidProblemError, match=message):
            plan.can_implement(qp.RmsNormQuantizeArgs(**sound | wrong))


@pytest.mark.parametrize(
    ("fields", "variant", "sm"),
    [
        ({**TOKEN, "shape": (9, 4096)}, "rows_4k", 90),
        ({**GROUP, **KERNELS[1], "shape": (9, 2048)}, "rows_2k", 80),
        ({**GROUP, **KERNELS[2], "shape": (9, 40_000)}, "sweep", 80),
        ({"kind": "per_tensor", "shape": (9, 512)}, "two_pass", 90),
    ],
)
def test_gpu_kernels_compile(fields, variant, sm):
    desc = describe(**fields)
    assert qp.select(desc, device=f"sm_{sm}").sku.variant == variant
    assert not any("approx.f32" in text or "mul.f32" in text for text in checked_ptx(desc, None, sm))

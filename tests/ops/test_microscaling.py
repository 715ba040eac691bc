"""MXFP8, MXFP4 and NVFP4 against the NumPy reference, and the reference against torchao."""

import numpy as np
import pytest

import quantplan as qp
from quantplan.reference import evaluate
from quantplan.verification import samples
from quantplan.verification.samples import dtype_of
from tests.support.harness import FLOATS, assert_follows_reference, assert_same_bits, pairwise, run, variants

FORMATS = ["mxfp8 floor", "mxfp8 rceil", "mxfp4 floor", "mxfp4 rceil", "nvfp4"]
KERNELS = pairwise(format=FORMATS, element=FLOATS, width=[96, 112, 70])


def describe(op, format, element, shape):
    name, *rounding = format.split()
    fields = {"format": name, "element": element, "shape": shape, "scale_rounding": rounding[0] if rounding else None}
    return getattr(qp, f"Mx{op}Descriptor")(**fields)


def in_groups(desc):
    size = 16 if desc.format == "nvfp4" else 32
    return qp.QuantizeDescriptor(kind="per_group", element=desc.element, shape=desc.shape, group_size=size)


@pytest.mark.parametrize("case", KERNELS)
def test_each_format_in_every_variant(device, case):
    rng, shape = np.random.default_rng(0), (3, 67, case["width"])
    forward, back = (describe(op, case["format"], case["element"], shape) for op in ("Quantize", "Dequantize"))
    operands = qp.select(back, device=device).operands
    stored = {name: samples.any_bits(rng, operands[name].shape, operands[name].element) for name in ("input", "scale")}
    extras = [{}, {"global_scale": 0.37}, {"global_scale": np.float32([3e-3])}] if forward.format == "nvfp4" else [{}]
    for desc, inputs in ((forward, {"input": samples.blocks_of_every_sort(rng, in_groups(forward))}), (back, stored)):
        for preference in variants(desc, device)[: 2 if case["element"] == "bf16" else 1]:
            for extra in extras:
                assert_follows_reference(desc, device, preference, **inputs, **extra)
            for name in ("input", "scale", "output"):
                assert_follows_reference(desc, device, preference, {name: 1}, **inputs)


@pytest.mark.parametrize("allow_sm90a", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_every_16_bit_value_as_a_peak_and_under_one(device, format, allow_sm90a):
    values = samples.every_value("bf16")
    near = values[(np.arange(2**16)[:, None] - np.random.default_rng(1).integers(0, 1600, (2**16, 32))) % 2**16]
    near[:, 5] = values
    desc, preference = describe("Quantize", format, "bf16", near.shape), qp.PlanPreference(allow_sm90a=allow_sm90a)
    for variant in variants(desc, device)[: 1 + allow_sm90a]:
        assert_follows_reference(desc, device, preference.model_copy(update={"variant": variant.variant}), input=near)


@pytest.mark.parametrize("format", FORMATS)
def test_any_f32_bits(device, format):
    rng = np.random.default_rng(2)
    with np.errstate(all="ignore"):
        x = samples.cast(samples.any_bits(rng, (9000, 1), "f32") * rng.integers(-48, 49, (9000, 32)) / 48, "f32")
        x[::2] = np.nextafter(x[::2], np.float32(np.inf))
    desc = describe("Quantize", format, "f32", x.shape)
    assert_follows_reference(desc, device, input=x)
    for value in [0, -2, 1e-40, 1e30, np.inf, np.nan] if desc.format == "nvfp4" else []:
        assert_follows_reference(desc, device, input=x, global_scale=np.float32([value]))


@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (2,), (1, 32), (5, 34)])
def test_small_and_empty_shapes(device, shape):
    desc = describe("Quantize", "mxfp4 floor", "bf16", shape)
    x = samples.floats(np.random.default_rng(3), shape, "bf16", specials=0)
    assert_follows_reference(desc, device, input=x)
    codes, scale = (run(desc, device, input=x)[name] for name in ("output", "scale"))
    assert_follows_reference(describe("Dequantize", "mxfp4 floor", "bf16", shape), device, input=codes, scale=scale)


@pytest.mark.parametrize("element", ["bf16", "f32"])
@pytest.mark.parametrize("format", [*FORMATS, "nvfp4 under a global scale"])
def test_torchao_agrees(device, format, element):
    import torch
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    rng = np.random.default_rng(4)
    x = samples.floats(rng, (256, 128), "bf16", specials=0) * 2.0 ** rng.integers(-12, 8, (256, 1))
    tensor, extra = torch.tensor(x, dtype=torch.float32).to(getattr(torch, dtype_of(element).name)), {}
    if format.startswith("nvfp4"):
        extra = {"global_scale": 0.0123} if "global" in format else {}
        format, theirs = "nvfp4", NVFP4Tensor.to_nvfp4(tensor, 16, *map(torch.tensor, extra.values()))
    else:
        codes = torch.float8_e4m3fn if "8" in format else torch.float4_e2m1fn_x2
        theirs = MXTensor.to_mx(tensor, codes, 32, ScaleCalculationMode(format.split()[1]))
    forward, back = describe("Quantize", format, element, x.shape), describe("Dequantize", format, "f32", x.shape)
    for compute in (lambda desc, **inputs: run(desc, device, **inputs), evaluate):
        ours = compute(forward, input=samples.cast(x, element), **extra)
        assert_same_bits(ours["output"].view(np.uint8), theirs.qdata.view(torch.uint8).numpy())
        assert_same_bits(ours["scale"].view(np.uint8), theirs.scale.view(torch.uint8).numpy())
        decoded = compute(back, input=ours["output"], scale=ours["scale"], **extra)["output"]
        assert_same_bits(decoded, theirs.dequantize(torch.float32).numpy())


def test_scales_may_be_e8m0():
    import ml_dtypes

    x, codes = np.full((1, 32), 96, np.float32), np.empty((1, 16), np.uint8)
    scale = np.empty((1, 1), ml_dtypes.float8_e8m0fnu)
    plan = qp.select(describe("Quantize", "mxfp4 floor", "f32", x.shape), device="cpu")
    plan.run(qp.MxQuantizeArgs(input=x, scale=scale, output=codes))
    assert scale.astype(np.float32).item() == 16
    with pytest.raises(qp.InvalidProblemError, match="global_scale: expected None"):
        plan.run(qp.MxQuantizeArgs(input=x, scale=scale, global_scale=2.0, output=codes))

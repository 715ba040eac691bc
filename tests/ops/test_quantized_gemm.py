"""The GEMMs on affine and MX weights, against f64 arithmetic on what the reference decodes, and against peers."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import quantplan as qp
from quantplan import functional
from quantplan.reference.gemm import decoded_weight, truth
from quantplan.verification.samples import cast
from quantplan_kernels.formats.weights.affine import CODES
from tests.ops.test_gemm import LIBRARY, assert_keeps_guarantee, one_hot, random_inputs
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import args_for, assert_same_bits, needs_gpu, run, variants
from tests.support.ptx import checked_ptx

U4 = {"quantized": "u4", "kind": "per_group", "group_size": 128, "scale_element": "bf16", "zero_point_element": "u8"}
WEIGHTS = {
    "u4": ("bf16", U4),
    "s4": ("f16", {"quantized": "s4", "kind": "per_group", "group_size": 32, "scale_element": "f16"}),
    "s8": ("bf16", {"quantized": "s8", "kind": "per_channel"}),
    "u8": ("f16", {"quantized": "u8", "kind": "per_group", "group_size": 48, "scale_element": "bf16"}),
    "fp8e4m3": ("bf16", {"quantized": "fp8e4m3", "kind": "per_block", "block_shape": (16, 128)}),
    "fp8e5m2": ("f32", {"quantized": "fp8e5m2", "kind": "per_tensor", "scale_element": "f16"}),
    "mxfp8": ("bf16", {"format": "mxfp8"}),
    "mxfp4": ("bf16", {"format": "mxfp4"}),
    "nvfp4": ("f16", {"format": "nvfp4"}),
}


def describe(name, m, n, k, **more):
    element, fields = WEIGHTS[name]
    kind = qp.MxGemmDescriptor if "format" in fields else qp.AffineGemmDescriptor
    return kind(**{"element": element, "m": m, "n": n, "k": k, **fields, **more})


def any_order(k):
    """With repeats, and with indices out of range."""
    order = np.random.default_rng(5).integers(-9, k + 9, k).astype(np.int32)
    order[:2] = -(2**31), 2**31 - 1
    return order


def test_every_type_of_code_is_tried():
    assert set(CODES) < set(WEIGHTS)


@pytest.mark.parametrize("name", WEIGHTS)
def test_every_weight_arrives(device, name):
    """The last group of a row is short, and so is the last block of rows."""
    desc = describe(name, 288, 37, 288)
    inputs = one_hot(desc, random_inputs(desc))
    for preference in variants(desc, device)[: None if device != "cpu" else 1]:
        assert_keeps_guarantee(desc, device, preference, inputs)


@pytest.mark.parametrize(("name", "m"), [("u4", 5), ("u4", 40), ("s8", 1), ("nvfp4", 5)])
def test_odd_shapes_and_addresses_in_every_candidate(device, name, m):
    for n, k in [(1, 32), (45, 608), (33, 70)]:
        desc = describe(name, m, n, k)
        inputs = random_inputs(desc)
        for preference in variants(desc, device):
            first = assert_keeps_guarantee(desc, device, preference, inputs)
            assert_same_bits(run(desc, device, preference, **inputs)["output"], first, "a second run")
            assert_keeps_guarantee(desc, device, preference, inputs, dict.fromkeys([*inputs, "output"], 1))


@needs_gpu
@pytest.mark.parametrize("name", ["u4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("m", "transposed"), [(8, False), (90, False), (250, False), (250, True)])
def test_scales_keep_step_where_tiles_are_shared(name, m, transposed):
    for n, k in [(77, 4096), (4097, 1056)]:
        desc = describe(name, m, n, k, transposed=transposed)
        inputs = one_hot(desc, random_inputs(desc))
        for preference in variants(desc, "cuda"):
            assert_keeps_guarantee(desc, "cuda", preference, inputs)
            assert_keeps_guarantee(desc, "cuda", preference, inputs, {"scale": 1})


@pytest.mark.parametrize("name", ["u4", "fp8e4m3", "mxfp4"])
def test_the_transposed_weight(device, name):
    desc = describe(name, 21, 150, 288, transposed=True)
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, random_inputs(desc))


@pytest.mark.parametrize("fields", [{"group_size": 7}, {"group_size": 1}, {"group_size": 1000}])
def test_groups_of_any_size(device, fields):
    desc = describe("u4", 5, 9, 96, **fields)
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, random_inputs(desc))


@pytest.mark.parametrize(("element", "k"), [("bf16", 608), ("bf16", 70), ("f32", 288)])
def test_a_column_order_in_every_candidate(device, element, k):
    desc = describe("u4", 5, 45, k, element=element)
    inputs = random_inputs(desc) | {"column_order": any_order(k)}
    inputs["activation"][:, np.setdiff1d(np.arange(k), inputs["column_order"])] = np.nan  # which no weight meets
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, inputs, {"activation": 1, "column_order": 1})


@pytest.mark.parametrize("order", [None, any_order(1024)], ids=["in order", "reordered"])
def test_a_library_takes_as_many_tokens_as_fit(device, order):
    desc = describe("u4", 300, 100, 1024)
    plan = qp.select(desc, qp.PlanPreference(variant=LIBRARY[device], max_workspace_bytes=500_000), device=device)
    arrays = random_inputs(desc) | ({} if order is None else {"column_order": order})
    tensors = {name: to_torch(array, device) for name, array in arrays.items()}
    tensors["activation"] = torch.nn.functional.pad(tensors["activation"], (0, 8))[:, :-8]
    output = tensors["activation"].new_zeros(300, 108)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    plan.run(args_for(desc, **tensors, output=output[:, :100]), workspace=workspace)
    assert plan.workspace_size <= 500_000 < 2 * desc.m * desc.k
    assert truth(desc, **arrays).error(to_numpy(output)[:, :100]) <= plan.precision_guarantee.max_relative_error
    assert not output[:, 100:].any()


@pytest.mark.parametrize("name", ["u4", "s8"])
def test_long_rows_of_whole_numbers_sum_exactly(device, name):
    desc = describe(name, 5, 20, 14336 + 32)
    inputs, rng = random_inputs(desc, bias=False), np.random.default_rng(4)
    inputs["activation"] = cast(rng.integers(-1, 2, (5, desc.k)), "bf16")
    inputs["scale"] = np.sign(inputs["scale"])
    for preference in variants(desc, device):
        output = run(desc, device, preference, **inputs)["output"]
        assert np.array_equal(output, cast(truth(desc, **inputs).value, "bf16"))


@pytest.mark.parametrize(("name", "zero_point"), [("u4", 16), ("u8", 256), ("s8", -128)])
def test_zero_points_at_the_end_of_their_range(device, name, zero_point):
    """GPTQ stores a zero point less 1, so it can be one past the largest code."""
    desc = describe(name, 96, 9, 96, zero_point_element="i32")
    inputs = one_hot(desc, random_inputs(desc))
    inputs["zero_point"][...] = zero_point
    for preference in variants(desc, device)[: None if device != "cpu" else 1]:
        assert_keeps_guarantee(desc, device, preference, inputs)


@pytest.mark.parametrize("name", ["fp8e4m3", "mxfp4"])
def test_a_nan_reaches_only_its_own_row(device, name):
    desc = describe(name, 5, 45, 288)
    inputs = random_inputs(desc)
    inputs["weight" if name == "fp8e4m3" else "scale"].view(np.uint8)[8, 3] = 0xFF
    for preference in variants(desc, device):
        assert (np.isnan(run(desc, device, preference, **inputs)["output"]) == (np.arange(45) == 8)).all()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (5, 0, 32), (5, 7, 0)])
def test_empty_problems(device, m, n, k):
    desc = describe("u4", m, n, k)
    assert_keeps_guarantee(desc, device, None, random_inputs(desc) | {"column_order": np.zeros(k, np.int32)})


def test_the_decoders_of_torchao_and_compressed_tensors_agree():
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from torchao.prototype.mx_formats.mx_tensor import to_dtype
    from torchao.quantization.quant_primitives import dequantize_affine

    def ours(desc, planes):
        """Through the GEMM."""
        return torch.from_numpy(run(desc, "cpu", activation=np.eye(desc.k, dtype="f4"), **planes)["output"].T)

    def random_planes(desc):
        planes = {name: one for name, one in random_inputs(desc, bias=False).items() if name != "activation"}
        return planes, [to_torch(one, "cpu") for one in planes.values()]

    desc = describe("s8", 128, 9, 128, element="f32", kind="per_group", group_size=64)
    planes, (codes, scale, zero_point) = random_planes(desc)
    assert torch.equal(ours(desc, planes), dequantize_affine(codes, (1, 64), scale, zero_point, torch.int8))
    scheme = QuantizationArgs(num_bits=8, strategy="group", group_size=64, symmetric=False)
    assert torch.equal(ours(desc, planes), dequantize(codes, scale, zero_point, scheme))

    desc = describe("mxfp4", 128, 9, 128, element="f32")
    planes, (codes, scale) = random_planes(desc)
    theirs = to_dtype(codes, scale.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, 32, torch.float32)
    assert torch.equal(ours(desc, planes), theirs)


def test_the_function_infers_types_and_channels():
    desc = describe("s8", 5, 9, 96, element="f32")
    inputs = random_inputs(desc)
    x, weight, scale, zero_point, bias = map(inputs.get, ("activation", "weight", "scale", "zero_point", "bias"))
    assert truth(desc, **inputs).error(functional.affine_gemm(x, weight, scale[:, None], zero_point, bias)) < 1e-4
    single = describe("s8", 5, 9, 96, element="f32", kind="per_tensor")
    expected = x @ decoded_weight(single, weight, 0.5, 3).T
    np.testing.assert_allclose(functional.affine_gemm(x, weight, 0.5, 3), expected, rtol=1e-4, atol=1e-2)


def test_bad_problems_say_why():
    for name, fields, message in [
        ("u4", {"k": 33}, "u4 packs two codes a byte"),
        ("mxfp4", {"k": 33}, "mxfp4 packs two codes a byte"),
        ("u4", {"axis": 0}, "per_group needs axis -1, not 0"),
        ("s8", {"axis": 1}, "per_channel needs axis 0, not 1"),
        ("s8", {"group_size": 32}, "per_channel does not use group_size"),
        ("s8", {"scale_element": "f64"}, "scale_element must be one of"),
        ("s8", {"quantized": "i32"}, "i32 only in fake quantize"),
        ("s8", {"zero_point_element": "f16"}, "zero_point_element"),
        ("fp8e4m3", {"zero_point_element": "u8"}, "fp8e4m3 has no zero points"),
        ("s8", {"n": 2**30 + 1}, r"past the limit of 2\^30"),
    ]:
        with pytest.raises(ValidationError, match=message):
            describe(name, **{"m": 1, "n": 8, "k": 64, **fields})


def test_bad_operands_are_named():
    x, codes, scale = np.ones((2, 64), "f4"), np.zeros((8, 32), "u1"), np.ones((8, 2), "f4")
    fp8, u4 = cast(np.zeros((8, 64)), "fp8e4m3"), {"quantized": "u4", "group_size": 32}
    for operands, fields, message in [
        ((codes, scale.T), u4, r"scale: expected shape \(8, 2\), got \(2, 8\)"),
        ((codes, scale), {"quantized": "u4"}, r"scale: expected shape \(8,\), got \(8, 2\)"),
        ((codes, scale), {"group_size": 32}, r"weight: expected shape \(8, 64\), got \(8, 32\)"),
        ((fp8, 1.0, 0), {}, "zero_point: expected None"),
        ((codes, scale), u4 | {"column_order": np.arange(8)}, r"column_order: expected shape \(64,\)"),
    ]:
        with pytest.raises(qp.InvalidProblemError, match=message):
            functional.affine_gemm(x, *operands, **fields)
    with pytest.raises(qp.InvalidProblemError, match="global_scale: expected None"):
        functional.mx_gemm(x, codes, scale.astype("u1"), 2.0, format="mxfp4")


@pytest.mark.parametrize(
    ("name", "m", "variant", "sm"), [("u4", 1, "mma", 90), ("fp8e4m3", 16, "mma", 80), ("nvfp4", 64, "wgmma", 90)]
)
def test_tensor_core_ptx(name, m, variant, sm):
    text = checked_ptx(describe(name, m, 4096, 4096), qp.PlanPreference(variant=variant), sm)[-1]
    assert ("wgmma.mma_async" if variant == "wgmma" else "mma.sync.aligned.m16n8k16") in text
    assert "e4m3x2" not in text or sm == 90


@pytest.mark.parametrize(("sm", "kib"), [(80, 163), (89, 99), (90, 227)])
def test_stages_fit_every_gpu(sm, kib):
    for name in WEIGHTS:
        for m, n in [(1, 100), (32, 30000), (256, 30000)]:
            desc = describe(name, m, n, 4096, element="f16")
            for preference in (one for one in variants(desc, f"sm_{sm}") if "mma" in one.variant):
                launch = qp.select(desc, preference, device=f"sm_{sm}")._program.launches[-1]
                assert 0 < launch.shared_bytes <= 1024 * kib

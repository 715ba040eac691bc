"""The one-call tier, on each framework's arrays, against the reference."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.fx.experimental.proxy_tensor import make_fx

import quantplan as qp
import quantplan.torch as qt
from quantplan import functional as F
from quantplan.functional import calls
from quantplan.reference import evaluate
from quantplan.reference.gemm import truth
from quantplan.reference.gguf import plausible_blocks
from quantplan.verification.samples import cast, floats
from tests.support.frameworks import FRAMEWORKS, to_numpy
from tests.support.harness import assert_same_bits, needs_gpu, python

RNG = np.random.default_rng(0)
X = floats(RNG, (3, 4, 64), "f16", specials=0)
SCALE, ZERO = RNG.uniform(0.5, 2, 4).astype("f4"), np.array([0, 3, -2, 1], "i4")
SHAPED = {"element": "f16", "shape": X.shape}
CHANNEL = {"kind": "per_channel", "axis": 1, **SHAPED}


@pytest.fixture(params=FRAMEWORKS)
def place(request):
    return FRAMEWORKS[request.param]()


def assert_result(actual, expected, like):
    assert type(actual) is type(like)
    assert actual.device == like.device
    assert_same_bits(to_numpy(actual), expected)


@pytest.mark.parametrize("quantized", ["s8", "u4"])
def test_given_scales(place, quantized):
    x, scales, fields = place(X), (place(SCALE), place(ZERO)), {"quantized": quantized, **CHANNEL}
    given = {"scale": SCALE, "zero_point": ZERO}
    codes = evaluate(qp.QuantizeDescriptor(**fields), input=X, **given)["output"]
    values = evaluate(qp.DequantizeDescriptor(**fields), input=codes, **given)["output"]
    packed = {"quantized": "u4"} if quantized == "u4" else {}
    assert_result(F.quantize(x, *scales, axis=1, **packed), codes, x)
    assert_result(F.dequantize(place(codes), *scales, axis=1, element=x.dtype, **packed), values, x)
    assert_result(F.fake_quantize(x, *scales, **fields), values, x)
    assert to_numpy(F.dequantize(place(codes), 0.5, **packed)).dtype == np.float32


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({}, "per_tensor"),
        ({"axis": -1}, "per_channel"),
        ({"group_size": 32, "mode": "asymmetric"}, "per_group"),
        ({"block_shape": [2, 32]}, "per_block"),
    ],
)
def test_computed_scales_and_the_kind_that_fields_imply(place, given, kind):
    x, expected = place(X), evaluate(qp.DynamicQuantizeDescriptor(kind=kind, **SHAPED, **given), input=X)
    codes, scale, zero_point = F.dynamic_quantize(x, **given)
    assert_result(codes, expected["output"], x)
    for found in (F.Scales(scale, zero_point), F.compute_scale(x, **given)):
        assert_result(found.scale, expected["scale"], x)
        if "mode" in given:
            assert_result(found.zero_point, expected["zero_point"], x)
        else:
            assert found.zero_point is None


def test_a_workspace_is_found(place):
    big = np.random.default_rng(1).normal(size=(600, 1024)).astype("f4")
    assert qp.select(
        qp.ComputeScaleDescriptor(kind="per_tensor", element="f32", shape=big.shape), device="cpu"
    ).workspace_size
    scale = F.compute_scale(place(big), valid_rows=place(np.array([7], "i4"))).scale
    assert to_numpy(scale) == np.abs(big[:7]).max() / np.float32(127)


def test_gates_and_functions(place):
    x, (a, b) = place(X), np.split(X.astype("f4"), 2, -1)
    product = np.maximum(b, 0) * a
    assert_result(F.unary(x, kind="hardtanh", params=[-2, 3]), X.clip(-2, 3), x)
    assert np.array_equal(to_numpy(F.gated_activation(x, kind="reglu")), product.astype("f2"))
    for scale in (None, 8.0):
        codes, found, _ = F.gated_quantize(x[..., 32:], x[..., :32], scale, activation="relu")
        expected = np.float32(scale or np.abs(product).max() / np.float32(127))
        assert float(found) == expected
        assert_result(codes, np.rint(product / expected).clip(-128, 127).astype("i1"), x)


def test_block_formats(place):
    x = place(X)
    stored = evaluate(qp.MxQuantizeDescriptor(format="mxfp4", **SHAPED), input=X)
    values = evaluate(
        qp.MxDequantizeDescriptor(format="mxfp4", **SHAPED), input=stored["output"], scale=stored["scale"]
    )
    assert_result(
        F.mx_dequantize(*F.mx_quantize(x, format="mxfp4"), format="MXFP4", element="f16"), values["output"], x
    )

    stored = evaluate(qp.Nf4QuantizeDescriptor(**SHAPED), input=X)
    values = evaluate(qp.Nf4DequantizeDescriptor(**SHAPED), input=stored["output"], absmax=stored["absmax"])["output"]
    assert_result(F.nf4_dequantize(*F.nf4_quantize(x), **SHAPED), values, x)
    assert F.nf4_dequantize(*F.nf4_quantize(x)).shape == (X.size,)

    blocks = plausible_blocks(RNG, qp.GgufBlockFormat.Q4_0, 6).reshape(3, 36)
    values = evaluate(qp.GgufDequantizeDescriptor(format="Q4_0", element="f32", shape=(3, 64)), input=blocks)["output"]
    assert_result(F.gguf_dequantize(place(blocks), format="Q4_0"), values, x)


@pytest.mark.parametrize("batch", [(), (5,), (2, 0), (2, 3, 40)])
def test_products_take_leading_axes(place, batch):
    x, bias = cast(RNG.normal(size=(*batch, 64)), "f16"), cast(RNG.normal(size=7), "f16")
    sizes = {"element": "f16", "m": int(np.prod(batch)), "n": 7, "k": 64}
    nf4 = dict(zip(("weight", "absmax"), F.nf4_quantize(RNG.normal(size=(7, 64)).astype("f4")), strict=True))
    gguf = {"weight": plausible_blocks(RNG, qp.GgufBlockFormat.Q4_0, 14)}
    for desc, weight, y in (
        (qp.Nf4GemmDescriptor(**sizes), nf4, F.nf4_gemm(*map(place, (x, *nf4.values(), bias)))),
        (
            qp.GgufGemmDescriptor(format="Q4_0", **sizes),
            gguf,
            F.gguf_gemm(*map(place, (x, *gguf.values(), bias)), format="Q4_0"),
        ),
    ):
        assert y.shape == (*batch, 7)
        assert truth(desc, activation=x.reshape(-1, 64), bias=bias, **weight).error(to_numpy(y).reshape(-1, 7)) < 3e-3


def test_strided_input_and_other_types_of_scales(place):
    expected = evaluate(qp.QuantizeDescriptor(**CHANNEL), input=X, scale=SCALE, zero_point=ZERO)["output"]
    x, scale = place(X.swapaxes(0, 2).copy()).swapaxes(0, 2), place(SCALE.astype("f8").repeat(2))[::2]
    for _ in range(2):
        assert_result(F.quantize(x, scale, place(ZERO.astype("i8")), axis=1), expected, x)


def test_an_array_off_its_own_alignment_and_one_with_no_axes():
    x = np.frombuffer(bytes(1) + X.tobytes(), "f2", offset=1)
    assert_same_bits(F.unary(x, kind="neg"), -X.reshape(-1))
    assert F.quantize(np.array(3.0), np.array(0.5, "f4")).shape == ()
    assert F.quantize(torch.tensor(3.0), np.float64(0.5)) == 6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.quantize(X, SCALE, ZERO.astype("f4"), axis=1), qp.InvalidProblemError, "zero_point: expected i32"),
        (lambda: F.quantize(X, 1.0, 2.0), qp.InvalidProblemError, "zero_point: expected an integer"),
        (lambda: F.quantize(X, ZERO, axis=1), qp.InvalidProblemError, "scale: expected f32"),
        (lambda: F.quantize(X, SCALE, axis=0), qp.InvalidProblemError, r"scale: expected shape \(3,\)"),
        (lambda: F.quantize(X.tolist(), 1.0), qp.InvalidProblemError, "input: expected a NumPy, torch or CuPy array"),
        (lambda: F.quantize(np.float32(1), 1.0), qp.InvalidProblemError, "input: expected a NumPy, torch or CuPy"),
        (lambda: F.quantize(X, 1.0, element="f32"), qp.InvalidProblemError, "input: expected f32"),
        (lambda: F.quantize(ZERO, 1.0), ValidationError, "element"),
        (lambda: F.quantize(X, 1.0, groupsize=8), ValidationError, "groupsize"),
        (lambda: F.quantize(X, 1.0, axis={}), ValidationError, "axis"),
        (lambda: F.gated_quantize(X, X.astype("f4")), qp.InvalidProblemError, "up: expected f16"),
        (lambda: F.gated_quantize(X, X, 1.0, dynamic=True), qp.InvalidProblemError, "scale: expected None"),
        (lambda: F.gguf_dequantize(np.zeros(19, "u1"), format="Q4_0"), qp.InvalidProblemError, "whole Q4_0 blocks"),
        (
            lambda: F.gguf_gemm(X, np.zeros(37, "u1"), format="Q4_0"),
            qp.InvalidProblemError,
            "weight: expected 36 bytes",
        ),
        (lambda: F.nf4_gemm(X[..., :1], np.zeros(2, "u1"), SCALE[:1]), qp.InvalidProblemError, "n: expected a number"),
        (lambda: F.nf4_gemm(X, None, None), qp.InvalidProblemError, "weight: expected an array"),
    ],
)
def test_bad_calls_say_why(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_tensor_that_autograd_follows_is_refused():
    x, scale = torch.ones(4), torch.nn.Parameter(torch.ones(()))
    with torch.no_grad():
        assert F.fake_quantize(x, scale).tolist() == [1] * 4
    with pytest.raises(qp.InvalidProblemError, match=r"scale: .* use quantplan\.torch"):
        F.fake_quantize(x, scale)


def test_a_call_like_an_earlier_one_gets_its_own_result_and_checks():
    x = torch.arange(8.0)
    results = [F.quantize(x, scale) for scale in (1.0, 0.5, 0.25)]
    assert [codes.tolist() for codes in results] == [(x * times).tolist() for times in (1, 2, 4)]
    assert F.quantize(x.repeat_interleave(2)[::2], 1.0).tolist() == F.quantize(x.half(), 1.0).tolist() == x.tolist()
    with pytest.raises(qp.InvalidProblemError, match="scale: expected a number that is finite"):
        F.quantize(x, -1.0)
    with pytest.raises(qp.InvalidProblemError, match="does not require grad"):
        F.quantize(x.requires_grad_(), 1.0)


def test_the_plan_cache_is_bounded():
    for size in range(calls.MOST_PLANS + 50):
        assert F.unary(np.ones(size, "f4"), kind="neg").sum() == -size
    assert calls._prepared.cache_info().currsize == calls.MOST_PLANS


def test_torch_is_not_imported():
    script = "import sys, numpy, quantplan as qp; qp.functional.unary(numpy.ones(3), kind='neg'); print(*sys.modules)"
    assert "torch" not in python(script).split()


@needs_gpu
def test_work_stays_in_order_on_a_side_stream():
    x = torch.zeros(1024, 2048, device="cuda")
    F.dynamic_quantize(x.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        codes, scale, _ = F.dynamic_quantize(x.fill_(254).T)
        assert not side.query()
        assert scale == 2
        assert (codes == 127).all()


@needs_gpu
def test_frameworks_with_streams_of_their_own_do_not_mix():
    cupy = pytest.importorskip("cupy")
    with pytest.raises(qp.InvalidProblemError, match="scale: expected an array of the first operand's framework"):
        F.quantize(torch.ones(4, device="cuda"), cupy.ones((), "f4"))


@pytest.mark.parametrize("holder", [tuple, list])
@pytest.mark.parametrize("slope", [torch.tensor(0.5), np.array(0.5)], ids=["tensor", "array"])
def test_a_field_that_changes_in_place_is_read_again(place, holder, slope):
    x, params = place(np.full(4, -8, "f4")), holder([slope])
    for value in (0.5, 0.5, 0.25):
        slope[()] = value
        assert F.unary(x, kind="leaky_relu", params=params).tolist() == [-8 * value] * 4


@pytest.mark.parametrize("axis", [torch.tensor(0), np.array(0)], ids=["tensor", "array"])
def test_so_is_one_that_is_not_in_a_tuple(axis):
    for value in (0, 0, 1):
        axis[()] = value
        assert F.compute_scale(torch.ones(3, 5), axis=axis).scale.shape == ((3, 5)[value],)


@pytest.mark.parametrize("width", [128, 512])
def test_gguf_rows_must_be_as_long_as_the_activations(width):
    blocks, x = plausible_blocks(RNG, qp.GgufBlockFormat.Q8_0, 4 * 8).reshape(4, 272), np.ones((1, width), "f4")
    with pytest.raises(qp.InvalidProblemError, match=f"weight: expected rows of {width} weights.* got rows of 256"):
        F.gguf_gemm(x, blocks, format="Q8_0")
    n = 1024 // width
    expected = F.gguf_gemm(x, blocks, format="Q8_0", n=n)
    for shape in ((-1,), (1, -1), (-1, 1), (-1, 34), (n, -1), (n, 2, -1)):
        assert_same_bits(F.gguf_gemm(x, blocks.reshape(shape), format="Q8_0"), expected)


@pytest.mark.parametrize("name", ["Q4_K_M", "q3_k_l", "IQ3_XS", "IQ2_M"])
def test_a_mixture_is_no_format(name):
    for call in (F.gguf_dequantize, lambda blocks, format: F.gguf_gemm(X, blocks, format=format)):
        with pytest.raises(qp.InvalidProblemError, match="names a file's mixture"):
            call(np.zeros(144, "u1"), format=name)


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_sent_to_the_ops_that_it_can_see(tracer):
    x = torch.ones(8)
    assert F.unary(x, kind="neg").sum() == -8
    with pytest.raises(qp.UnsupportedError, match=r"x: a tracer would not see this call.* use quantplan\.torch"):
        TRACERS[tracer](lambda x: F.unary(x, kind="neg"), x)
    assert TRACERS[tracer](lambda x: qt.unary(x, kind="neg"), x)(2 * x).sum() == -16

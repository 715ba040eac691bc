"""GGUF encoding: against `gguf`'s bytes where it has an encoder, and by what the blocks decode to elsewhere."""

import os
import re

import gguf
import numpy as np
import pytest

import quantplan as qp
from quantplan.functional.gguf import gguf_quantize
from quantplan.reference.gguf import NORMAL_ERRORS, PLAIN_FORMATS, decode, relative_error
from quantplan.verification import samples
from quantplan_kernels.formats.weights.gguf_code_books import grid
from tests.support.harness import FLOATS, assert_follows_reference, assert_same_bits, needs_gpu, python, run
from tests.support.ptx import checked_ptx
from tests.support.weights import GGUF_FORMATS

K_AND_IQ = [format for format in GGUF_FORMATS if re.match(r"IQ|Q[2-6]_K", format)]


def describe(format, shape, element="f32"):
    return qp.GgufQuantizeDescriptor(format=format, element=element, shape=shape)


def encode(format, x, device, importance=None, offsets=None):
    desc = describe(format, x.shape, x.dtype)
    return run(desc, device, None, offsets, input=x, importance=importance)["output"]


def round_trip(format, x, device, importance=None):
    with np.errstate(all="ignore"):
        return decode(format, encode(format, x, device, importance)).reshape(x.shape)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 1, shape).astype("f4")


def uneven(seed, width):
    return np.random.default_rng(seed).lognormal(0, 1.5, width).astype("f4")


@pytest.mark.parametrize("format", PLAIN_FORMATS)
def test_with_no_importance_the_bytes_are_those_of_gguf(device, format):
    rng, shape = np.random.default_rng(0), (301, 768)
    x = samples.floats(rng, shape, "f32", specials=0) * np.exp2(rng.integers(-30, 20, (301, 1)), dtype="f4")
    x[0], x[1], x[2], x[3] = 0, -0.0, abs(x[2]), -abs(x[3])
    x[4:44] = rng.integers(-16, 17, (40, 768)) / 4  # ties, and extremes of both signs
    x[44:84] = rng.uniform(-1, 1, (40, 768)) * np.exp2(np.arange(-20, 20))[:, None]
    x[44:84, ::32] = np.nextafter(np.exp2(np.arange(-20, 20), dtype="f4"), 0, dtype="f4")[:, None]
    assert_follows_reference(describe(format, shape), device, input=x)


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_normal_weights_lose_no_more_than_in_libggml(device, format):
    x = normal(1, 32, 1024)
    error = relative_error(format, encode(format, x, device), x)
    assert error < NORMAL_ERRORS[format] * (0.99 if format in K_AND_IQ else 1.01)


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_importance_lowers_the_error_that_it_weighs(device, format):
    x, importance = np.random.default_rng(2).standard_t(4, (16, 512)).astype("f4"), uneven(2, 512)
    without, with_ = (relative_error(format, encode(format, x, device, w), x, importance) for w in (None, importance))
    assert with_ < 0.99 * without


def test_with_no_importance_large_weights_count_for_more(device):
    x = np.random.default_rng(2).standard_t(4, (64, 512)).astype("f4")
    by_size, even = ((round_trip("Q6_K", x, device, w) - x)[abs(x) > 4] for w in (None, np.ones(512, "f4")))
    assert (by_size**2).sum() < 0.8 * (even**2).sum()


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_a_block_depends_only_on_its_own_weights_and_importance(device, format):
    block = qp.GgufBlockFormat(format)
    x, importance = normal(3, 37, 3 * block.block_size), uneven(3, 3 * block.block_size)
    importance[block.block_size : -block.block_size] = 0
    whole = encode(format, x, device, importance, {"input": 1, "importance": 1, "output": 1}).reshape(37, 3, -1)
    for place, own in enumerate([importance[: block.block_size], None, importance[-block.block_size :] * 2.0**40]):
        part = np.ascontiguousarray(x.reshape(37, 3, -1)[:4:-1, place])
        assert_same_bits(encode(format, part, device, own), whole[:4:-1, place])


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_weights_at_the_ends_of_the_range(device, format):
    for importance in None, uneven(4, 256):
        tiny = round_trip(format, np.repeat([[0], [1e-38], [-1e-44]], 256, 1).astype("f4"), device, importance)
        assert not tiny[0].any()
        assert not tiny.any() or (format == "Q8_K" and abs(tiny).max() < 2e-38)
        if importance is not None or format not in (*PLAIN_FORMATS, "Q8_1"):  # whose scales overflow, as `gguf`'s do
            huge = np.clip(normal(4, 3, 256), -3, 3) * np.array([[1e10], [1e25], [1e38]], "f4")
            assert np.isfinite(round_trip(format, huge, device, importance)).all()


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_a_weight_that_is_not_finite_spoils_just_its_block(device, format):
    size = qp.GgufBlockFormat(format).block_size
    clean = np.repeat(normal(5, 1, 2 * size), 3, 0)
    x = clean.copy()
    x[range(3), [0, size // 2, size - 1]] = np.nan, np.inf, -np.inf
    for importance in None, uneven(5, 2 * size):
        decoded = round_trip(format, x, device, importance)
        assert not (decoded[:, :size] if format == "NVFP4" else np.isfinite(decoded[:, :size])).any()
        assert_same_bits(decoded[:, size:], round_trip(format, clean, device, importance)[:, size:])


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "IQ3_S"])
def test_importance_that_is_negative_or_nan_counts_as_zero(device, format):
    x, importance = normal(6, 4, 256), uneven(6, 256)
    importance[::3] = 0
    expected = encode(format, x, device, importance)
    importance[::3], importance[::6] = -1, np.nan
    assert_same_bits(encode(format, x, device, importance), expected)
    importance[1] = np.inf
    assert abs(round_trip(format, x, device, importance) - x)[:, 1].max() < 0.05


@pytest.mark.parametrize("format", ["TQ1_0", "TQ2_0", "Q1_0"])
def test_a_ternary_or_binary_model_loses_nothing(device, format):
    x = np.random.default_rng(7).choice([-1, 1] if format == "Q1_0" else [-1, 0, 1], (5, 512)).astype("f4") * 0.046875
    for importance in None, uneven(7, 512):
        assert_same_bits(round_trip(format, x, device, importance), x)


@pytest.mark.parametrize(("format", "step"), [("IQ2_S", 1 / 8), ("IQ3_S", 1)])
def test_no_point_of_the_grid_is_nearer(device, format, step):
    """The unit is fitted after the points are chosen, which leaves a few of them a hair short of the best."""
    x, importance, points = normal(8, 2, 256), uneven(8, 256), grid(format) * step
    blocks, width = encode(format, x, device, importance), points.shape[1]
    nibbles = blocks[:, 74:] if format == "IQ2_S" else blocks[:, 106:]
    odd = 2 * np.stack([nibbles & 15, nibbles >> 4], -1).reshape(2, -1) + 1
    scales = np.repeat(odd * blocks[:, :2].copy().view("f2").astype("f8"), 256 // odd.shape[1], 1)
    w, sizes, scales = (np.broadcast_to(a, x.shape).reshape(-1, 1, width) for a in (importance, abs(x), scales))
    least = (w * (sizes - scales * points) ** 2).sum(-1).min(-1).sum()
    assert (importance * (decode(format, blocks).reshape(x.shape) - x) ** 2).sum() < 1.005 * least


def test_the_sums_for_dot_products(device):
    x = normal(9, 3, 256)
    small = encode("Q8_1", x, device).reshape(-1, 36)
    scale, total = small[:, :4].copy().view("f2").astype("f4").T
    np.testing.assert_allclose(total, scale * small[:, 4:].view("i1").sum(1), rtol=2**-10)
    large = encode("Q8_K", x, device)
    assert (large[:, 260:].copy().view("i2") == large[:, 4:260].view("i1").reshape(3, 16, 16).sum(2)).all()


@pytest.mark.parametrize(("format", "element"), [("Q4_K", "f16"), ("Q8_0", "bf16"), ("Q6_K", "f64")])
def test_any_type_is_encoded_as_its_f32_value(device, format, element):
    x = samples.cast(np.random.default_rng(10).normal(size=(2, 3, 512)), element)
    for offsets in {}, {"input": 1}:
        assert_same_bits(encode(format, x, device, None, offsets), encode(format, x.astype("f4"), device))


@pytest.mark.parametrize("shape", [(0,), (0, 32), (5, 0), (32,), (2, 1, 3, 64), (4099, 1024)], ids=str)
def test_extreme_shapes(device, shape):
    x = normal(11, *shape)
    blocks = encode("Q4_0", x, device)
    assert blocks.shape == (*shape[:-1], shape[-1] // 32 * 18)
    assert not x.size or (blocks == gguf.quantize(x, gguf.GGMLQuantizationType.Q4_0)).all()


def test_rows_with_a_stride_and_an_importance_of_another_type():
    x, importance = normal(12, 9, 777)[:, 5:517], uneven(12, 512)
    output = np.empty((9, 288), np.uint8)
    qp.select(describe("Q4_K", x.shape), device="cpu").run(
        qp.GgufQuantizeArgs(input=x, importance=importance, output=output)
    )
    assert_same_bits(output, gguf_quantize(x.copy(), importance.astype("f8"), format="Q4_K"))


def test_bad_calls_say_why():
    with pytest.raises(qp.InvalidProblemError, match=r"importance: expected shape \(256,\), got \(255,\)"):
        gguf_quantize(normal(13, 2, 256), np.ones(255, "f4"), format="Q4_K")
    with pytest.raises(ValueError, match="a row of 576 weights is not whole Q4_K blocks of 256"):
        gguf_quantize(normal(13, 2, 576), format="Q4_K")


@needs_gpu
@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_a_gpu_gives_the_bytes_of_the_cpu(format):
    rng = np.random.default_rng(14)
    x = samples.floats(rng, (203, 768), "f32", specials=0.001) * np.exp2(rng.integers(-30, 0, (203, 1)), dtype="f4")
    for importance in None, uneven(14, 768):
        assert_same_bits(encode(format, x, "cuda", importance), encode(format, x, "cpu", importance))


def test_a_cpu_with_fewer_instructions_gives_the_same_bytes():
    script = """
from tests.ops.test_gguf_quantize import *
for format in "Q4_K", "IQ2_XS":
    print(encode(format, normal(15, 3, 256), "cpu", uneven(15, 256)).tobytes().hex())
"""
    printed = python(script, env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""})
    x, importance = normal(15, 3, 256), uneven(15, 256)
    assert printed.split() == [encode(format, x, "cpu", importance).tobytes().hex() for format in ("Q4_K", "IQ2_XS")]


@pytest.mark.parametrize(("turn", "format"), list(enumerate(GGUF_FORMATS)))
def test_ptx(turn, format):
    """A product with no `.rn` could be fused with a sum, and would then round unlike the CPU's."""
    (text,) = checked_ptx(describe(format, (4096, 256), FLOATS[turn % 4]), None, (80, 90)[turn // 4 % 2])
    assert not any(word in text for word in ("mul.f32", "approx", ".ftz", "div.full"))

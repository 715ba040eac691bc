"""NF4 against the reference, and against bitsandbytes in both directions."""

import numpy as np
import pytest
import torch
from bitsandbytes import functional as bitsandbytes
from pydantic import ValidationError

import quantplan as qp
from quantplan.reference.nf4 import CODE_BOOK
from quantplan.verification import samples
from quantplan.verification.samples import dtype_of
from tests.support.harness import FLOATS, assert_follows_reference, assert_same_bits, run, variants
from tests.support.ptx import checked_ptx
from tests.support.shapes import misalign
from tests.support.weights import any_nf4

BLOCK_SIZES = [32, 64, 128, 256, 512, 1024, 2048, 4096]


def counts(block_size):
    return 0, 1, 7, block_size - 1, block_size, 9 * block_size + 1, 20_480 + block_size // 2, 20_480


@pytest.mark.parametrize("element", FLOATS)
def test_decoding_any_count_at_any_address(device, element):
    rng = np.random.default_rng(0)
    for block_size in BLOCK_SIZES:
        for count in counts(block_size):
            desc = qp.Nf4DequantizeDescriptor(element=element, shape=(count,), block_size=block_size)
            codes, absmax = any_nf4(rng, count, block_size)
            absmax[::2] = samples.any_bits(rng, absmax[::2].shape, "f32")
            for offsets in ({}, {str(rng.choice(["input", "absmax", "output"])): int(rng.integers(1, 4))}):
                assert_follows_reference(desc, device, None, offsets, input=codes, absmax=absmax)


def test_decoding_a_tensor_that_fills_the_machine(device):
    desc = qp.Nf4DequantizeDescriptor(element="f32", shape=(4099, 1025))
    codes, absmax = any_nf4(np.random.default_rng(1), 4099 * 1025, 64)
    assert_follows_reference(desc, device, input=codes, absmax=absmax)


@pytest.mark.parametrize("element", FLOATS)
def test_encoding_any_count_at_any_address(device, element):
    rng = np.random.default_rng(2)
    for block_size in BLOCK_SIZES:
        for count in counts(block_size):
            desc = qp.Nf4QuantizeDescriptor(element=element, shape=(count,), block_size=block_size)
            x = samples.floats(rng, (count,), element, specials=0.5 / block_size)
            for preference in variants(desc, device):
                assert_follows_reference(desc, device, preference, misalign(rng, ["input", "output"]), input=x)


def test_encoding_at_and_beside_every_midpoint_and_everywhere_between(device):
    midpoints = (CODE_BOOK[:-1] + CODE_BOOK[1:]) / 2
    beside = (midpoints.view(np.int32)[:, None] + np.arange(-31, 31, dtype=np.int32)).view(np.float32)
    shares = np.concatenate([beside.reshape(-1, 31), np.linspace(-1, 1, 31 * 2000, dtype=np.float32).reshape(-1, 31)])
    blocks = np.pad(shares, ((0, 0), (0, 1)), constant_values=1)
    x = np.float32([1, 0.3, 7, 1e-38, 3e-39, 1e-44, 3e38, 0])[:, None, None] * blocks
    assert_follows_reference(qp.Nf4QuantizeDescriptor(element="f32", shape=x.shape, block_size=32), device, input=x)


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_encoding_every_16_bit_value(device, element):
    x = np.random.default_rng(3).permutation(samples.every_value(element))
    for values in (x, samples.every_value(element)):
        assert_follows_reference(qp.Nf4QuantizeDescriptor(element=element, shape=x.shape), device, input=values)


@pytest.mark.parametrize(
    ("element", "shape", "block_size"),
    [("bf16", (96, 128), 64), ("f16", (33, 101), 128), ("f32", (7, 1171), 4096), ("f32", (5, 32), 32)],
)
def test_bitsandbytes_both_ways(device, element, shape, block_size):
    def array(tensor):
        return tensor.contiguous().view(torch.uint8).numpy().view(dtype_of(element)).reshape(shape)

    fields = {"element": element, "shape": shape, "block_size": block_size}
    weight = torch.randn(shape, generator=torch.manual_seed(4)).to(getattr(torch, dtype_of(element).name))
    with torch.compiler.set_stance("force_eager"):
        codes, state = bitsandbytes.quantize_4bit(weight, blocksize=block_size, quant_type="nf4")
        theirs = {"input": codes.numpy(), "absmax": state.absmax.numpy()}
        decoded = run(qp.Nf4DequantizeDescriptor(**fields), device, **theirs)["output"]
        assert_same_bits(decoded, array(bitsandbytes.dequantize_4bit(codes, state)))

        ours = run(qp.Nf4QuantizeDescriptor(**fields), device, input=array(weight))
        state.absmax = torch.from_numpy(ours["absmax"])
        read_back = bitsandbytes.dequantize_4bit(torch.from_numpy(ours["output"]).view(-1, 1), state)
    decoded = run(qp.Nf4DequantizeDescriptor(**fields), device, input=ours["output"], absmax=ours["absmax"])["output"]
    assert_same_bits(array(read_back), decoded)
    assert_same_bits(ours["absmax"], theirs["absmax"])
    assert_same_bits(ours["output"], theirs["input"].ravel())


@pytest.mark.parametrize("block_size", [0, 16, 48, 8192, -64])
def test_bad_block_sizes_say_why(block_size):
    with pytest.raises(ValidationError, match=f"expected a power of two from 32 to 4096, got {block_size}"):
        qp.Nf4QuantizeDescriptor(element="f32", shape=(64,), block_size=block_size)


@pytest.mark.parametrize(("name", "message"), [("input", "33 bytes, got 32"), ("absmax", "8 bytes, got 4")])
def test_a_short_operand_writes_nothing(name, message):
    operands = dict(zip(("input", "absmax"), any_nf4(np.random.default_rng(5), 65, 64), strict=True))
    operands[name], output = operands[name][:-1], np.full(65, 7, np.float32)
    plan = qp.select(qp.Nf4DequantizeDescriptor(element="f32", shape=(65,)), device="cpu")
    with pytest.raises(qp.InvalidProblemError, match=f"{name}: expected {message}"):
        plan.run(qp.Nf4DequantizeArgs(**operands, output=output))
    assert (output == 7).all()


@pytest.mark.parametrize(("element", "sm"), [("bf16", 80), ("f32", 90)])
def test_ptx(element, sm):
    assert len(checked_ptx(qp.Nf4DequantizeDescriptor(element=element, shape=(99_999,)), None, sm)) == 1
    assert len(checked_ptx(qp.Nf4QuantizeDescriptor(element=element, shape=(99_999,)), None, sm)) == 2

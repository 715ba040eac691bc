"""GGUF decoding against the `gguf` package, bit for bit."""

import os
import zlib

import gguf
import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan.reference import evaluate
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.formats.weights.gguf_code_books import grid
from tests.support.harness import FLOATS, ROOT, assert_follows_reference, assert_same_bits, python
from tests.support.ptx import checked_ptx
from tests.support.weights import GGUF_FORMATS, any_blocks, write_gguf

# f32 shows every bit of a decoder. The other types differ in the width of a thread's run, and take turns.
NARROW_AND_WIDE = [(format, ("bf16", "f16", "bf16", "f64")[turn % 4]) for turn, format in enumerate(GGUF_FORMATS)]


def describe(format, element, shape):
    return qp.GgufDequantizeDescriptor(format=format, element=element, shape=shape)


@pytest.mark.parametrize(("format", "element"), [(format, "f32") for format in GGUF_FORMATS] + NARROW_AND_WIDE)
def test_random_bytes_at_any_address(device, format, element):
    rng, block = np.random.default_rng(0), qp.GgufBlockFormat(format)
    desc = describe(format, element, (1001, 3 * block.block_size))
    assert_follows_reference(desc, device, input=any_blocks(rng, format, np.prod(desc.shape)))
    desc = describe(format, element, (37, block.block_size))
    for offsets in ({"input": block.block_bytes}, {"input": 1}, {"input": 2}, {"input": 4}, {"output": 1}):
        assert_follows_reference(desc, device, None, offsets, input=any_blocks(rng, format, np.prod(desc.shape)))


@pytest.mark.parametrize(("format", "element"), [("Q4_0", "f32"), ("Q4_K", "f32"), ("MXFP4", "f32"), ("Q4_0", "bf16")])
def test_tensors_that_fill_the_machine(device, format, element):
    desc = describe(format, element, (4099, 1024))
    assert_follows_reference(desc, device, input=any_blocks(np.random.default_rng(1), format, np.prod(desc.shape)))


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q8_0", "IQ4_NL", "TQ2_0", "IQ2_XXS"])
def test_every_f16_scale(device, format):
    block = qp.GgufBlockFormat(format)
    desc = describe(format, "f32", (2**16 * 32 // block.block_size, block.block_size))
    blocks = any_blocks(np.random.default_rng(2), format, np.prod(desc.shape))
    scales = np.arange(0, 2**16, 2**16 // len(blocks), "<u2").view(np.uint8).reshape(-1, 2)
    blocks[:, slice(64, 66) if format == "TQ2_0" else slice(2)] = scales
    assert_follows_reference(desc, device, input=blocks)


@pytest.mark.parametrize("shape", [(0,), (0, 32), (5, 0), (32,), (2, 1, 3, 64)], ids=str)
def test_extreme_shapes(device, shape):
    blocks = any_blocks(np.random.default_rng(3), "Q4_0", np.prod(shape))
    assert_follows_reference(describe("Q4_0", "f32", shape), device, input=blocks)


@pytest.mark.parametrize("features", ["", "+avx2,+fma,+f16c"])
def test_cpus_with_fewer_instructions(features):
    if features and not cpu_has("avx2"):
        pytest.skip("needs AVX2")
    script = """
from tests.ops.test_gguf import *
from tests.support.weights import any_nf4
rng = np.random.default_rng(4)
for format in "Q4_K", "IQ4_NL":
    assert_follows_reference(describe(format, "f32", (9, 256)), "cpu", input=any_blocks(rng, format, 9 * 256))
codes, absmax = any_nf4(rng, 999, 64)
assert_follows_reference(qp.Nf4DequantizeDescriptor(element="f32", shape=(999,)), "cpu", input=codes, absmax=absmax)
assert_follows_reference(qp.Nf4QuantizeDescriptor(element="f64", shape=(1024,)), "cpu", input=rng.normal(size=1024))
"""
    python(script, env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features})


def test_rows_of_a_read_only_mapped_file(tmp_path):
    blocks = any_blocks(np.random.default_rng(5), "MXFP4", 5 * 96)
    blocks.tofile(tmp_path / "blocks")
    desc = describe("MXFP4", "f32", (96,))
    for row in np.memmap(tmp_path / "blocks", np.uint8, "r").reshape(5, -1):
        output = np.empty(96, np.float32)
        qp.select(desc, device="cpu").run(qp.GgufDequantizeArgs(input=row, output=output))
        assert_same_bits(output, evaluate(desc, input=np.array(row))["output"])


def test_sizes_are_those_of_the_gguf_package():
    for format in qp.GgufBlockFormat:
        published = gguf.GGMLQuantizationType[format]
        assert qp.GgufBlockFormat(published) is qp.GgufBlockFormat(format.lower()) is format
        expected = (32, 36) if format == "Q8_1" else gguf.GGML_QUANT_SIZES[published]
        assert (format.block_size, format.block_bytes) == expected


def test_the_code_books_are_the_known_ones():
    """`gguf` makes no promise about how it keeps them, and its own decoder would follow a change."""
    names = "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
    assert zlib.crc32(b"".join(grid(name).astype(np.int8).tobytes() for name in names)) == 0x12172F73


def test_a_cached_kernel_names_the_release_of_its_code_books():
    (launch,) = qp.select(describe("IQ2_S", "f32", (256,)), device="sm_80")._program.launches
    assert "gguf0_" in dict(launch.recipe.job_options)["tables"]


def test_inspecting_imports_neither_numba_nor_gguf():
    script = """
import sys, quantplan as qp
qp.select(qp.GgufDequantizeDescriptor(format="IQ2_S", element="f16", shape=(256,)), device="sm_90").explain()
print({"numba", "gguf"} & set(sys.modules))
"""
    assert python(script).strip() == "set()"


@pytest.mark.parametrize(
    ("format", "shape", "message"),
    [
        ("Q4_K", (8, 576), "a row of 576 weights is not whole Q4_K blocks of 256"),
        ("Q4_0", (32, 16), "a row of 16 weights is not whole Q4_0 blocks of 32"),
        ("Q4_0", (), "a row of 1 weights"),
        ("Q4_K_M", (256,), "'Q4_K_M' names a file's mixture of block formats.*: expected one of .*Q4_K, "),
        (gguf.GGMLQuantizationType.F16, (256,), "'F16' is not a block format"),
        (2, (256,), "2 is not a block format"),
    ],
)
def test_bad_descriptors_say_why(format, shape, message):
    with pytest.raises(ValidationError, match=message):
        describe(format, "f32", shape)


@pytest.mark.parametrize("size", [0, 35, 37, 40])
def test_a_wrong_byte_count_writes_nothing(size):
    output = np.full(64, 7, np.float32)
    args = qp.GgufDequantizeArgs(input=np.zeros(size, np.uint8), output=output)
    with pytest.raises(qp.InvalidProblemError, match=f"input: expected 36 bytes, got {size}"):
        qp.select(describe("Q4_0", "f32", (64,)), device="cpu").run(args)
    assert (output == 7).all()


@pytest.mark.parametrize(("turn", "format"), list(enumerate(GGUF_FORMATS)))
def test_ptx(turn, format):
    (text,) = checked_ptx(describe(format, FLOATS[turn % 4], (4096, 256)), None, (80, 90)[turn // 4 % 2])
    assert ".shared" not in text


def test_the_example_decodes_a_file(tmp_path):
    rng, writer = np.random.default_rng(6), gguf.GGUFWriter(tmp_path / "tiny.gguf", "llama")
    writer.add_tensor("norm", np.ones(64, np.float32))
    for format in ("Q4_0", "Q4_K"):
        blocks = any_blocks(rng, format, 4 * 256).reshape(4, -1)
        writer.add_tensor(format.lower(), blocks, raw_dtype=gguf.GGMLQuantizationType[format])
    write_gguf(writer)
    printed = python(next(ROOT.glob("examples/03_*.py")), tmp_path / "tiny.gguf", "--element", "f32", "--check")
    assert all(word in printed for word in ("Q4_0", "Q4_K", "F32", "2 tensors equal"))

"""The reference for GGUF blocks: llama.cpp's own Python package, and the three formats that it leaves out."""

import gguf
import numpy as np

from quantplan.core.names import GgufBlockFormat
from quantplan.interop.elements import TRAITS
from quantplan.ops.gguf import GgufDequantizeDescriptor, GgufQuantizeDescriptor
from quantplan.reference.dispatch import Array, rule

_SCALED_BYTES = {
    "Q8_1": np.dtype([("scale", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)]),
    "Q8_K": np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)]),
}

PLAIN_FORMATS = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"  # those that `gguf` can encode

# What libggml's encoders lose of normal weights, as `relative_error`. Q8_1 and Q8_K, which it lacks, are by rounding.
NORMAL_ERRORS = {
    "Q1_0": 0.6,
    "Q4_0": 0.086,
    "Q4_1": 0.078,
    "Q5_0": 0.043,
    "Q5_1": 0.038,
    "Q8_0": 0.0054,
    "Q8_1": 0.0054,
    "Q2_K": 0.296,
    "Q3_K": 0.152,
    "Q4_K": 0.0714,
    "Q5_K": 0.0364,
    "Q6_K": 0.0178,
    "Q8_K": 0.007,
    "IQ1_S": 0.488,
    "IQ1_M": 0.58,
    "IQ2_XXS": 0.344,
    "IQ2_XS": 0.301,
    "IQ2_S": 0.266,
    "IQ3_XXS": 0.214,
    "IQ3_S": 0.167,
    "IQ4_NL": 0.0765,
    "IQ4_XS": 0.077,
    "TQ1_0": 0.81,
    "TQ2_0": 0.81,
    "MXFP4": 0.115,
    "NVFP4": 0.094,
}


def decode(format: str, packed: Array) -> Array:
    """The weights of some blocks, in f32 and in a row."""
    packed = packed.reshape(-1)
    if not packed.size:
        return np.empty(0, np.float32)
    if format == "Q1_0":
        blocks = packed.view([("scale", "<f2"), ("bits", "u1", 16)])
        signs = np.unpackbits(blocks["bits"], axis=1, bitorder="little") * np.float32(2) - 1
        return np.ravel(blocks["scale"].astype(np.float32)[:, None] * signs)
    if format in _SCALED_BYTES:
        blocks = packed.view(_SCALED_BYTES[format])
        return np.ravel(blocks["scale"].astype(np.float32)[:, None] * blocks["codes"])
    return np.ravel(gguf.quants.dequantize(packed, gguf.GGMLQuantizationType[format]))


def relative_error(format: str, packed: Array, weights: Array, importance: Array | None = None) -> float:
    """The RMS error of some blocks as a share of the weights' RMS, both weighted by each column's importance."""
    true = weights.astype(np.float64)
    squares = (decode(format, packed).reshape(true.shape) - true) ** 2, true**2
    lost, whole = (np.sum(one if importance is None else one * importance) for one in squares)
    return float(np.sqrt(lost / whole))


def plausible_blocks(rng: np.random.Generator, format: GgufBlockFormat, count: int) -> Array:
    """`count` random blocks whose weights are of a model's size, so that f16 holds them and their scales."""
    drawn = rng.integers(0, 256, (2048, format.block_bytes), np.uint8)
    if format == "NVFP4":
        drawn[:, :4] = drawn[:, :4] % 32 + 16
    with np.errstate(all="ignore"):
        sizes = np.abs(decode(format, drawn)).reshape(len(drawn), -1)
    largest_of_each_16 = sizes.reshape(len(drawn), -1, 16).max(axis=2)
    large_enough = ((sizes == 0) | (sizes > 2**-14)).all(axis=1) & (largest_of_each_16 > 2**-7).all(axis=1)
    return rng.choice(drawn[large_enough & (sizes.max(axis=1) < 16)], count)


@rule.register
def _(desc: GgufDequantizeDescriptor, input: Array) -> dict[str, Array]:
    return {"output": decode(desc.format, input).reshape(desc.shape).astype(TRAITS[desc.element].dtype)}


@rule.register
def _(desc: GgufQuantizeDescriptor, input: Array, importance: Array | None = None) -> dict[str, Array]:
    if desc.format not in PLAIN_FORMATS or (importance is not None and importance.any()):
        raise TypeError("what a search finds follows no rule: hold it to `NORMAL_ERRORS`")
    return {"output": gguf.quants.quantize(input.astype(np.float32), gguf.GGMLQuantizationType[desc.format])}

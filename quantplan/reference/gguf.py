"""The reference for decoding GGUF blocks: llama.cpp's own Python package, and the two formats that it leaves out."""

import gguf
import numpy as np

from quantplan.core.names import GgufBlockFormat
from quantplan.interop.elements import TRAITS
from quantplan.ops.gguf import GgufDequantizeDescriptor
from quantplan.reference.dispatch import Array, rule

_SCALED_BYTES = {
    "Q8_1": np.dtype([("scale", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)]),
    "Q8_K": np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)]),
}


def decode(format: str, packed: Array) -> Array:
    """The weights of some blocks, in f32 and in a row."""
    packed = packed.reshape(-1)
    if not packed.size:
        return np.empty(0, np.float32)
    if format in _SCALED_BYTES:
        blocks = packed.view(_SCALED_BYTES[format])
        return np.ravel(blocks["scale"].astype(np.float32)[:, None] * blocks["codes"])
    return np.ravel(gguf.quants.dequantize(packed, gguf.GGMLQuantizationType[format]))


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

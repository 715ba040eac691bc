"""The reference for NF4."""

import numpy as np

from quantplan.interop.elements import TRAITS
from quantplan.ops.nf4 import Nf4DequantizeDescriptor, Nf4QuantizeDescriptor
from quantplan.reference.dispatch import Array, rule

_CODE_BOOK_BITS = """
    bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000
    3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000
"""
CODE_BOOK = np.frombuffer(bytes.fromhex(_CODE_BOOK_BITS), ">f4").astype(np.float32)
_FP4 = [0, 0.005208333333, 0.66666667, 1, 0.33333333, 0.5, 0.16666667, 0.25]
CODE_BOOKS = {"nf4": CODE_BOOK, "fp4": np.array([*_FP4, 0, *(-level for level in _FP4[1:])], np.float32)}


def decode(packed: Array, absmax: Array, count: int, block_size: int, levels: str = "nf4") -> Array:
    """`count` weights, in f32 and in a row."""
    codes = np.stack(divmod(packed.reshape(-1), 16), axis=-1).reshape(-1)[:count]
    return np.asarray(CODE_BOOKS[levels][codes] * np.repeat(absmax, block_size)[:count])


@rule.register
def _(desc: Nf4QuantizeDescriptor, input: Array) -> dict[str, Array]:
    x = input.astype(np.float32).reshape(-1)
    absmax = np.abs(np.pad(x, (0, -x.size % desc.block_size))).reshape(-1, desc.block_size).max(axis=1)
    shares = x * np.repeat(1 / np.maximum(absmax, np.float32(1e-38)), desc.block_size)[: x.size]
    codes = np.searchsorted((CODE_BOOK[:-1] + CODE_BOOK[1:]) / 2, shares)  # NaN sorts last
    codes = np.pad(codes, (0, x.size % 2), constant_values=7)
    return {"absmax": absmax, "output": (16 * codes[0::2] + codes[1::2]).astype(np.uint8)}


@rule.register
def _(desc: Nf4DequantizeDescriptor, input: Array, absmax: Array) -> dict[str, Array]:
    weights = decode(input, absmax, int(np.prod(desc.shape)), desc.block_size, desc.levels)
    return {"output": weights.reshape(desc.shape).astype(TRAITS[desc.element].dtype)}

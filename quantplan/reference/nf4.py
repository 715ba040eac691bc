"""The reference for NF4."""

import numpy as np

from quantplan.elements import TRAITS
from quantplan.ops.nf4 import Nf4DequantizeDescriptor
from quantplan.reference.dispatch import Array, rule

_CODE_BOOK_BITS = """
    bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000
    3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000
"""
CODE_BOOK = np.frombuffer(bytes.fromhex(_CODE_BOOK_BITS), ">f4").astype(np.float32)


def decode(packed: Array, absmax: Array, count: int, block_size: int) -> Array:
    """`count` weights, in f32 and in a row."""
    codes = np.stack(divmod(packed.reshape(-1), 16), axis=-1).reshape(-1)[:count]
    return np.asarray(CODE_BOOK[codes] * np.repeat(absmax, block_size)[:count])


@rule.register
def _(desc: Nf4DequantizeDescriptor, input: Array, absmax: Array) -> dict[str, Array]:
    weights = decode(input, absmax, int(np.prod(desc.shape)), desc.block_size)
    return {"output": weights.reshape(desc.shape).astype(TRAITS[desc.element].dtype)}

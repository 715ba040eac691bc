"""Other libraries' GEMMs on packed weights. Each gives its calls, or raises the reason why it cannot."""

from functools import lru_cache, partial

import torch

from benchmarks.families import nf4
from benchmarks.gemm.operands import Packed
from benchmarks.timing import Calls

_INT4_GROUP = 64


def bitsandbytes(packed: Packed, m: int) -> Calls:
    if nf4.bitsandbytes is None:
        raise ModuleNotFoundError("it is not installed")
    x, shape = packed.dense.x[:m], (packed.dense.n, packed.dense.k)
    states = [(one["weight"].view(1, -1), nf4.quant_state(one["absmax"], shape, x.dtype)) for one in packed.copies]
    calls = [partial(nf4.bitsandbytes.matmul_4bit, x, codes, state) for codes, state in states]
    packed.check(calls[0]())
    return calls


def torch_int4(packed: Packed, m: int) -> Calls:
    """On weights of its own, with as many bytes as NF4's."""
    x = packed.dense.x[:m]
    weights = _int4_weights(packed.dense.n, packed.dense.k, x.device, len(packed.copies))
    return [partial(torch._weight_int4pack_mm, x, codes, _INT4_GROUP, scales) for codes, scales in weights]


@lru_cache(maxsize=1)
def _int4_weights(n: int, k: int, device: torch.device, copies: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    codes = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device), 8)
    scales = torch.rand(k // _INT4_GROUP, n, 2, dtype=torch.bfloat16, device=device)
    return [(codes.clone(), scales.clone()) for _ in range(copies)]

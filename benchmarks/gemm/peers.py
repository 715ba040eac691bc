"""Other libraries' GEMMs on packed weights. Each gives its calls, or raises the reason why it cannot."""

from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module

import torch

from benchmarks.families import nf4
from benchmarks.gemm.operands import Dense, Packed
from benchmarks.gemm.points import U4_GROUP, Point
from benchmarks.timing import Calls
from quantplan.checkpoints.integers import as_words, pack, unpack

Layer = Callable[[torch.Tensor], torch.Tensor]

_MARLIN_U4 = 4 << 8 | 1 << 50  # vLLM's number for the type
_HUMMING_CODES = {"s8": "int8", "fp8e4m3": "float8e4m3"}
_GEMLITE_TUNED = (14336, 4096), (4096, 14336)  # the shapes for which it ships configs; others take minutes to tune


def bitsandbytes(packed: Packed, m: int) -> Calls:
    if nf4.bitsandbytes is None:
        raise ModuleNotFoundError("it is not installed")
    x, shape = packed.dense.x[:m], (packed.dense.n, packed.dense.k)
    states = [(one["weight"].view(1, -1), nf4.quant_state(one["absmax"], shape, x.dtype)) for one in packed.copies]
    calls = [partial(nf4.bitsandbytes.matmul_4bit, x, codes, state) for codes, state in states]
    packed.check(calls[0]())
    return calls


def _marlin(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> Layer:
    def shuffled(groups: torch.Tensor) -> torch.Tensor:
        return groups.T.reshape(-1, 8, 8).mT.reshape(-1, n)

    import_module("vllm._C")
    n, k, ints = len(weight), 2 * weight.shape[1], partial(torch.zeros, dtype=torch.int32, device=weight.device)
    codes = torch.ops._C.gptq_marlin_repack(as_words(weight).T.contiguous(), ints(0), k, n, 4, False)
    scales, zeros = shuffled(scale), as_words(pack(shuffled(zero_point).view(-1, 4, 2).mT.reshape(-1, n), 4))
    locks = ints(torch.cuda.get_device_properties().multi_processor_count)
    operands = None, codes, None, scales, None, None, zeros, None, None, locks, _MARLIN_U4
    return lambda x: torch.ops._C.marlin_gemm(x, *operands, len(x), n, k, True, False, True, False)


def humming(
    weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, activations: str | None = None
) -> Callable[..., torch.Tensor]:
    """It takes a stack of experts too, and quantizes 8-bit activations itself."""
    from humming.layer import HummingLayer

    config = {"dtype": "uint4", "group_size": U4_GROUP, "has_zero_point": True}
    (n, row_bytes), experts = weight.shape[-2:], len(weight) if weight.dim() > 2 else None
    inputs = {"dtype": _HUMMING_CODES[activations]} if activations else None
    layer = HummingLayer(n, 2 * row_bytes, config, inputs, num_experts=experts, torch_dtype=scale.dtype).to(
        weight.device
    )
    zeros = as_words(pack(zero_point.mT, 4)).mT
    layer.load_from_tensors({"weight": as_words(weight), "weight_scale": scale, "zero_point": zeros})
    layer.transform()
    return layer


def _gemlite(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> Layer:
    import gemlite

    n, k, element = len(weight), 2 * weight.shape[1], gemlite.DType.BF16
    if (n, k) not in _GEMLITE_TUNED:
        raise LookupError("it ships no config for this shape")
    layer = gemlite.GemLiteLinear(4, U4_GROUP, k, n, element, element)
    layer.pack(unpack(weight, 4), scale, zero_point.to(scale.dtype))
    return layer


def _torch_int4(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> Layer:
    codes = torch._convert_weight_to_int4pack(weight << 4 | weight >> 4, 8)
    groups = torch.stack([scale.T, ((8 - zero_point.float()) * scale).to(scale.dtype).T], -1)
    return lambda x: torch._weight_int4pack_mm(x, codes, U4_GROUP, groups)


ON_U4: dict[str, Callable[..., Layer]] = {
    "Marlin": _marlin,
    "Humming": humming,
    "GemLite": _gemlite,
    "torch int4": _torch_int4,
}


def on_u4(peer: str, packed: Packed, m: int) -> Calls:
    """On the same codes, scales and zero points, in the peer's own layout."""
    calls = [partial(layer, packed.dense.x[:m]) for layer in _layers(peer, packed)]
    packed.check(calls[0](), 2e-2)  # some add partial sums in bf16
    return calls


@lru_cache(maxsize=len(ON_U4))
def _layers(peer: str, packed: Packed) -> list[Layer]:
    return [ON_U4[peer](**planes) for planes in packed.copies]


def rehearse(peer: str, point: Point, device: str) -> None:
    """Humming and GemLite compile at first use, into caches of their own."""
    dense = Dense(point.element, point.m, point.n, point.k, device)
    more = {"activations": point.activations} if point.activations else {}
    ON_U4[peer](**Packed(point.format, dense).copies[0], **more)(dense.x)

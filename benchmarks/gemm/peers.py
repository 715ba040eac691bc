"""Other libraries' GEMMs on packed weights. Each gives its calls, or raises the reason why it cannot."""

from collections.abc import Callable
from functools import lru_cache, partial
from importlib.resources import files

import torch

from benchmarks.case import Tensors
from benchmarks.families import nf4
from benchmarks.gemm.operands import Dense, Packed
from benchmarks.gemm.points import U4_GROUP, Point
from benchmarks.timing import Calls, card
from quantplan.checkpoints.integers import as_words, pack, unpack

Layer = Callable[[torch.Tensor], torch.Tensor]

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


def _for_marlin(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the codes, the scales and the zero points in Marlin's order."""
    from vllm._custom_ops import gptq_marlin_repack

    def shuffled(groups: torch.Tensor) -> torch.Tensor:
        return groups.T.reshape(-1, 8, 8).mT.reshape(-1, n)

    n, k, words = len(weight), 2 * weight.shape[1], as_words(weight).T.contiguous()
    zeros = as_words(pack(shuffled(zero_point).view(-1, 4, 2).mT.reshape(-1, n), 4))
    return gptq_marlin_repack(words, words.new_empty(0), k, n, 4), shuffled(scale), zeros


def _locks(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)


def _marlin(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> Layer:
    from vllm._custom_ops import marlin_gemm
    from vllm.scalar_type import scalar_types

    n, k, (codes, scales, zeros) = len(weight), 2 * weight.shape[1], _for_marlin(weight, scale, zero_point)
    operands = None, codes, None, scales, None, None, zeros, None, None, _locks(weight), scalar_types.uint4
    return lambda x: marlin_gemm(x, *operands, len(x), n, k, use_fp32_reduce=True)


def marlin_experts(*stacks: Tensors) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]:
    """vLLM's whole layer on the u4 planes of gate and up, and of down. It takes what `PackedExperts` takes."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    def repacked(planes: Tensors) -> list[torch.Tensor]:
        experts = map(_for_marlin, planes["weight"], planes["scale"], planes["zero_point"])
        return [*map(torch.stack, zip(*experts, strict=True))]

    (w1, scale1, zeros1), (w2, scale2, zeros2) = map(repacked, stacks)
    operands = w1, w2, None, None, scale1, scale2
    more = {"w1_zeros": zeros1, "w2_zeros": zeros2, "workspace": _locks(w1)}
    return lambda x, ids, weights: fused_marlin_moe(x, *operands, weights, ids, scalar_types.uint4.id, **more)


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


def on_sorted_rows(stack: Callable[..., torch.Tensor], rows: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """Humming's GEMM of each expert, whose rows lie together."""
    return stack(inputs=rows, expert_layout=bounds, compute_config={"gemm_type": "grouped_contiguous"})


def _gemlite(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> Layer:
    import gemlite

    n, k, element = len(weight), 2 * weight.shape[1], gemlite.DType.BF16
    if (n, k) not in _GEMLITE_TUNED:
        raise LookupError("it ships no config for this shape")
    if card("cuda") == "H200":  # for which it ships none, though that is the same chip
        gemlite.GemLiteLinear.load_config(str(files(gemlite) / "configs" / "h100.json"))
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

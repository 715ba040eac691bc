"""Random weights in each format that GEMMs take, with their values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import quantplan as qp
import quantplan.torch as qt
from benchmarks.case import Tensors
from benchmarks.families import gguf, nf4
from benchmarks.gemm.points import MICROSCALED, U4_GROUP, gemm_of

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def random_planes(format: str, n: int, k: int, dtype: torch.dtype, device: str) -> Tensors:
    def any_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    if format == "NF4":
        return {"weight": any_bytes(0, 256, n * k // 2), "absmax": torch.rand(n * k // nf4.BLOCK, device=device)}
    if format == "u4":
        scale, zero_point = torch.rand(n, k // U4_GROUP, dtype=dtype, device=device), any_bytes(6, 10, n, k // U4_GROUP)
        return {"weight": any_bytes(0, 256, n, k // 2), "scale": scale / 8, "zero_point": zero_point}
    if format == "mxfp4":
        return {"weight": any_bytes(0, 256, n, k // 2), "scale": any_bytes(120, 126, n, k // 32)}
    if format == "nvfp4":
        return {"weight": any_bytes(0, 256, n, k // 2), "scale": any_bytes(8, 48, n, k // 16).view(torch.float8_e4m3fn)}
    return {"weight": gguf.random_blocks(qp.GgufBlockFormat(format), n * k, device)}


def decoded(format: str, weight: torch.Tensor, **scales: torch.Tensor) -> torch.Tensor:
    """In f32, and in no particular shape."""
    if format == "NF4":
        return nf4.decoded(weight, **scales)
    if format not in ("u4", *MICROSCALED):
        return gguf.decoded(qp.GgufBlockFormat(format), weight)
    scale = scales["scale"].float()[..., None]
    codes = torch.stack([weight & 15, weight >> 4], -1).view(*scale.shape[:2], -1)
    if format == "u4":
        return (codes.float() - scales["zero_point"][..., None]) * scale
    levels = torch.tensor([*_E2M1, *(-one for one in _E2M1)], device=weight.device)
    return levels[codes.int()] * (torch.exp2(scale - 127) if format == "mxfp4" else scale)


def function_of(format: str, element: str) -> Callable[..., Any]:
    stem, fields = gemm_of(format, element)
    return partial(getattr(qt, f"{stem.lower()}_gemm"), **fields)


def layer_of(format: str, n: int, k: int, planes: Tensors, experts: int | None = None) -> qt.PackedLinear:
    stem, fields = gemm_of(format, "bf16")
    fields |= {"zero_point": True} if format == "u4" else {}
    layer = getattr(qt, f"{stem}Linear")(k, n, False, **fields, experts=experts, device=planes["weight"].device)
    own = layer.packed.planes
    layer.load_state_dict({name: one.view(own[name].shape) for name, one in planes.items()}, strict=False, assign=True)
    if "global_scale" in own:
        own["global_scale"].fill_(1)
    return layer


def random_layer(format: str, n: int, k: int, device: str, experts: int | None = None) -> qt.PackedLinear:
    return layer_of(format, n, k, random_planes(format, (experts or 1) * n, k, torch.bfloat16, device), experts)

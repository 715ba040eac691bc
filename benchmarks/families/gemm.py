"""Products on packed weights, beside the dense product, bitsandbytes and torch's int4 kernel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import cycle
from typing import Any

import torch

import quantplan as qp
from benchmarks.case import Case, Tensors, allocate, random_inputs, torch_type
from benchmarks.families import gguf, nf4

SHAPES = (4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)
TOKENS = 1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
HEADLINE = "NF4", "Q4_0", "Q4_K"
RIVALS_UP_TO = 256  # tokens; past that, kernels made for a few take seconds to time
INT4_GROUP = 64

Peer = Callable[..., Any]


@lru_cache(maxsize=1)
def _dense_weights(n: int, k: int, dtype: torch.dtype, device: torch.device) -> Iterator[torch.Tensor]:
    """Enough of them in turn that none is found in the cache."""
    weight = torch.randn(n, k, dtype=dtype, device=device)
    return cycle([weight.clone() for _ in range(max(2, 2**29 // weight.nbytes))])


@lru_cache(maxsize=1)
def _int4_weights(n: int, k: int, device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    codes = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device), 8)
    scales = torch.rand(k // INT4_GROUP, n, 2, dtype=torch.bfloat16, device=device)
    return cycle([(codes.clone(), scales.clone()) for _ in range(max(2, 2**28 // codes.nbytes))])


@lru_cache(maxsize=1)
def _workspace(size: int, device: str) -> torch.Tensor:
    """On the CPU, a fresh one's page faults would take longer than the product."""
    return torch.empty(size, dtype=torch.uint8, device=device)


def _dense(n: int, k: int) -> Peer:
    def multiply(activation: torch.Tensor, **packed: torch.Tensor) -> Any:
        weight = next(_dense_weights(n, k, activation.dtype, activation.device))
        return activation @ weight.T if activation.is_cuda else activation.numpy() @ weight.numpy().T

    return multiply


def _int4(n: int, k: int) -> Peer:
    def multiply(activation: torch.Tensor, **packed: torch.Tensor) -> torch.Tensor:
        codes, scales = next(_int4_weights(n, k, activation.device))
        return torch._weight_int4pack_mm(activation, codes, INT4_GROUP, scales)

    return multiply


def _bitsandbytes(n: int, k: int) -> Peer:
    def multiply(activation: torch.Tensor, weight: torch.Tensor, absmax: torch.Tensor) -> torch.Tensor:
        return nf4.bitsandbytes.matmul_4bit(activation, weight, nf4.quant_state(absmax, (n, k), activation.dtype))

    return multiply


def _pinned(case: Case, variant: str) -> Peer:
    """Another of our own candidates, to show whether the choice was right."""
    preference = case.preference.model_copy(update={"variant": variant})

    def multiply(**inputs: torch.Tensor) -> torch.Tensor:
        plan = qp.select(case.desc, preference, device=inputs["activation"].device)
        output = allocate(plan.operands["output"], plan.device)
        plan.run(case.args(**inputs, output=output), workspace=_workspace(plan.workspace_size, plan.device))
        return output

    return multiply


def case(format: str, element: str, m: int, n: int, k: int, **margins: float) -> Case:
    sizes = {"element": element, "m": m, "n": n, "k": k}
    desc = qp.Nf4GemmDescriptor(**sizes) if format == "NF4" else qp.GgufGemmDescriptor(format=format, **sizes)
    tolerance = 1e-5 if element == "f32" else 1e-2

    def inputs(plan: qp.Plan) -> Tensors:
        blocks = {} if format == "NF4" else {"weight": gguf.random_blocks(desc.format, n * k, plan.device)}
        return random_inputs(plan) | blocks

    def formula(activation: torch.Tensor, weight: torch.Tensor, absmax: Any = None) -> Tensors:
        decoded = nf4.decoded(weight, absmax) if format == "NF4" else gguf.decoded(desc.format, weight)
        return {"output": (activation.float() @ decoded.view(n, k).T).to(torch_type(desc.element))}

    def agrees(actual: torch.Tensor, expected: torch.Tensor) -> bool:
        return bool((actual.float() - expected).norm() <= tolerance * expected.float().norm())

    name = f"{format} in {element}, {m} × {n} × {k}"
    peers = {"dense": _dense(n, k)}
    return Case(name, desc, formula, None, margins, inputs, peers, agrees, compiled=False, eager=False)


def _swept(format: str, m: int, n: int, k: int) -> Case:
    margins = {"bitsandbytes": 1} if m <= 16 else {}
    if (n, k) != SHAPES[0] and (m <= 16 or m >= 2048):
        margins["dense"] = 0.5 if m <= 16 else 1.25
    one = case(format, "bf16", m, n, k, decoded=1.1, **margins)
    peers = {**one.peers}
    if 16 <= m <= RIVALS_UP_TO:
        peers |= {"fused": _pinned(one, "mma"), "decoded": _pinned(one, "cublas")}
    if format == "NF4" and nf4.bitsandbytes:
        peers["bitsandbytes"] = _bitsandbytes(n, k)
    if format == "NF4" and m <= RIVALS_UP_TO:
        peers["torch int4"] = _int4(n, k)
    return replace(one, peers=peers)


def _at_a_threshold(one: Case, fused: str, library: str) -> Case:
    peers = {"fused": _pinned(one, fused), "decoded": _pinned(one, library)}
    return replace(one, name=f"{one.name}, at a threshold", peer_margins={"any": 1.1}, peers=peers)


def _gpu_thresholds() -> Iterator[Case]:
    """The last `m` that each fused kernel is chosen for, and the next."""
    (narrow, _), (wide, k) = SHAPES[:2]
    for element, m, n, columns in (
        ("bf16", 4, wide, k + 3),
        ("bf16", 8, wide, k + 8),
        ("f32", 28, wide, k),
        ("f32", 48, narrow, k),
    ):
        yield from (_at_a_threshold(case("NF4", element, m + more, n, columns), "dot", "cublas") for more in (0, 1))
    for allow_sm90a, m, n in ((False, 64, narrow), (False, 128, wide), (True, 128, narrow), (True, 128, wide)):
        for one in (case("Q4_K", "bf16", m + more, n, k) for more in (0, 1)):
            name, preference = one.name + ", sm_80" * (not allow_sm90a), qp.PlanPreference(allow_sm90a=allow_sm90a)
            yield _at_a_threshold(replace(one, name=name, preference=preference), "mma", "cublas")


def gpu_cases() -> Iterator[Case]:
    """Few tokens come first: a product of thousands draws enough power to slow whatever is timed next."""
    return iter(sorted(_gpu_cases(), key=lambda one: one.desc.m > 16))


def _gpu_cases() -> Iterator[Case]:
    for n, k in SHAPES:
        yield from (_swept(format, m, n, k) for format in HEADLINE for m in TOKENS)
    yield from _gpu_thresholds()
    n, k = SHAPES[1]
    for format in qp.GgufBlockFormat:
        if format not in HEADLINE:
            yield from (case(format, "bf16", m, n, k, dense=1) for m in (1, 16))
    for element in ("f16", "f32"):
        for format in HEADLINE:
            yield from (case(format, element, m, n, k) for m in (1, 16, 2048))


def cpu_cases() -> Iterator[Case]:
    n, k = SHAPES[0]
    for m in (1, 8, 256):
        for format in HEADLINE:
            yield case(format, "f32", m, n, k, **{"dense": 1} if m == 1 else {})
    for format, tokens, columns in (("Q4_K", (32, 33), k), ("IQ2_XS", (16, 17), k), ("NF4", (1,), k + 3)):
        yield from (_at_a_threshold(case(format, "f32", m, n, columns), "dot", "blas") for m in tokens)

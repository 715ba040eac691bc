"""The reference for the GEMMs: f64 arithmetic on the decoded weights."""

from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from quantplan.interop.elements import TRAITS
from quantplan.ops.gemm import Gemm, GgufGemmDescriptor, Nf4GemmDescriptor
from quantplan.reference import gguf, nf4
from quantplan.reference.dispatch import Array, rule


class Truth(NamedTuple):
    value: Array
    magnitude: Array  # of the terms: what `max_relative_error` is relative to

    def error(self, output: Array) -> float:
        """The largest relative error of a kernel's output. Where every term is 0, any error is infinite."""
        distance = np.abs(output.astype(np.float64) - self.value)
        with np.errstate(all="ignore"):
            return float(np.where(distance == 0, 0, distance / self.magnitude).max(initial=0))


@singledispatch
def decoded_weight(desc: object, **planes: Array) -> Array:
    raise TypeError(f"{type(desc).__name__} has no packed weight")


@singledispatch
def plausible_weight(desc: object, rng: np.random.Generator) -> dict[str, Array]:
    """Random planes, whose weights are of a model's size."""
    raise TypeError(f"{type(desc).__name__} has no packed weight")


@decoded_weight.register
def _(desc: Nf4GemmDescriptor, weight: Array, absmax: Array) -> Array:
    return nf4.decode(weight, absmax, desc.n * desc.k, desc.block_size)


@plausible_weight.register
def _(desc: Nf4GemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    absmax = rng.uniform(0.01, 2, -(-desc.n * desc.k // desc.block_size)).astype(np.float32)
    return {"absmax": absmax, "weight": rng.integers(0, 256, -(-desc.n * desc.k // 2), np.uint8)}


@decoded_weight.register
def _(desc: GgufGemmDescriptor, weight: Array) -> Array:
    return gguf.decode(desc.format, weight)


@plausible_weight.register
def _(desc: GgufGemmDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    return {"weight": gguf.plausible_blocks(rng, desc.format, desc.n * desc.k // desc.format.block_size)}


def truth(desc: Gemm, activation: Array, bias: Any = None, **planes: Array) -> Truth:
    decoded = decoded_weight(desc, **planes)
    x, w = activation.astype(np.float64), decoded.reshape(desc.n, desc.k).astype(np.float64)
    w = w.T if desc.transposed else w
    b = np.zeros(len(w)) if bias is None else bias.astype(np.float64)
    return Truth(x @ w.T + b, np.abs(x) @ np.abs(w).T + np.abs(b))


@rule.register
def _(desc: Gemm, **inputs: Any) -> dict[str, Array]:
    return {"output": truth(desc, **inputs).value.astype(TRAITS[desc.element].dtype)}

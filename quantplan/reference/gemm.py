"""The reference for the products: f64 arithmetic on the decoded weights."""

from typing import Any, NamedTuple

import numpy as np

from quantplan.elements import TRAITS
from quantplan.ops.gemm import GgufGemmDescriptor, Nf4GemmDescriptor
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


def truth(
    desc: GgufGemmDescriptor | Nf4GemmDescriptor, activation: Array, weight: Array, absmax: Any = None, bias: Any = None
) -> Truth:
    if isinstance(desc, Nf4GemmDescriptor):
        decoded = nf4.decode(weight, absmax, desc.n * desc.k, desc.block_size)
    else:
        decoded = gguf.decode(desc.format, weight)
    x, w = activation.astype(np.float64), decoded.reshape(desc.n, desc.k).astype(np.float64)
    b = np.zeros(desc.n) if bias is None else bias.astype(np.float64)
    return Truth(x @ w.T + b, np.abs(x) @ np.abs(w).T + np.abs(b))


@rule.register
def _(desc: GgufGemmDescriptor | Nf4GemmDescriptor, **inputs: Any) -> dict[str, Array]:
    return {"output": truth(desc, **inputs).value.astype(TRAITS[desc.element].dtype)}

"""What the descriptors and the Args of all GEMMs on packed weights have."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import model_validator

from quantplan.core.moved import GrownArgs
from quantplan.core.schema import MAX_ELEMENTS, Extent, FloatElement, Since
from quantplan.planning.experts import Experts


class Gemm(Experts):
    element: FloatElement
    """Of the activation, the bias and the output: f16, bf16 or f32."""
    m: Extent
    """The rows of the activation and of the output: the tokens."""
    n: Extent
    """The rows of the weight: the output features."""
    k: Extent
    """The columns of the activation and of the weight: the input features."""
    variable_m: Annotated[bool, Since("0.2")] = False
    """If true, the plan runs any number of rows from 0 to `m`, and `select` loads every kernel for that range."""
    transposed: Annotated[bool, Since("0.2")] = False
    """If true, `output[m, k] = activation[m, n] @ weight[n, k] + bias[k]`, which is the gradient of the activation."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if max(self.m * self.n, self.m * self.k, self.n * self.k) > MAX_ELEMENTS:
            raise ValueError(f"m {self.m}, n {self.n} and k {self.k} make a matrix past the limit of 2^40 elements")
        return self


@dataclass(kw_only=True, slots=True)
class GemmArgs(GrownArgs):
    activation: Any
    """`m` rows of `k` floats, under any leading axes, and any one distance apart."""
    weight: Any
    """The packed weight."""
    bias: Any = None
    """`n` floats."""
    output: Any
    """Gets `m` rows of `n` floats, likewise."""
    expert_ids: Any = None
    """With `experts`: `m` rows of `top_k` i32, which are read on the device. One out of range gives a row of zeros."""

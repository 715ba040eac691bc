"""GEMMs on weights that stay packed as their checkpoint has them."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import model_validator

from quantplan.core.names import GgufBlockFormat
from quantplan.core.op import every
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import MAX_ELEMENTS, Extent, FloatElement, Model, Since
from quantplan.ops.gemm.definition import define_gemm
from quantplan.ops.gguf import Format, check_whole_blocks
from quantplan.ops.nf4 import BlockSize
from quantplan_kernels.formats.weights.nf4 import Nf4
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS


class Gemm(Model):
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


class Nf4GemmDescriptor(Gemm, Descriptor["Nf4GemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for an NF4 weight."""

    block_size: BlockSize = 64
    """The weights that share an `absmax`. Blocks may run on from one row into the next."""


class GgufGemmDescriptor(Gemm, Descriptor["GgufGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for a GGUF weight."""

    format: Format
    """llama.cpp's name for the weight's blocks. A row is whole blocks."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        check_whole_blocks(self.format, self.k)
        return self


@dataclass(kw_only=True, slots=True)
class _GemmArgs:
    activation: Any
    """`m` rows of `k` floats, under any leading axes, and any one distance apart."""
    weight: Any
    """The packed weight, as `u8` of any shape."""
    bias: Any = None
    """`n` floats."""
    output: Any
    """Gets `m` rows of `n` floats, likewise."""


@dataclass(kw_only=True, slots=True)
class Nf4GemmArgs(_GemmArgs):
    """`weight` holds the codes."""

    absmax: Any
    """Each block's largest magnitude, in f32."""


@dataclass(kw_only=True, slots=True)
class GgufGemmArgs(_GemmArgs):
    """`weight` holds the blocks."""


class Nf4GemmPlan(Plan[Nf4GemmDescriptor, Nf4GemmArgs]):
    """A linear layer on NF4 weights."""


class GgufGemmPlan(Plan[GgufGemmDescriptor, GgufGemmArgs]):
    """A linear layer on GGUF weights."""


NF4_GEMM = define_gemm(
    "nf4_gemm",
    Nf4GemmPlan,
    lambda fields: Nf4(fields.get("block_size", 64)),
    every(block_size=[64, 32]),
)
GGUF_GEMM = define_gemm(
    "gguf_gemm",
    GgufGemmPlan,
    lambda fields: WEIGHT_FORMATS[GgufBlockFormat(fields.get("format", ""))],
    every(format=GgufBlockFormat),
)

"""GEMMs on weights that stay packed as their checkpoint has them."""

from dataclasses import dataclass
from typing import Annotated, Any, Self, get_args

from pydantic import model_validator

from quantplan.core.names import GgufBlockFormat
from quantplan.core.op import every
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import AnyCase, Since
from quantplan.ops.gemm.definition import Packing, define_gemm
from quantplan.ops.gemm.descriptor import Gemm as Gemm
from quantplan.ops.gemm.descriptor import GemmArgs
from quantplan.ops.gguf import Format, check_whole_blocks
from quantplan.ops.nf4 import BlockSize, Levels
from quantplan_kernels.formats.weights.nf4 import Nf4
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS


class Nf4GemmDescriptor(Gemm, Descriptor["Nf4GemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for an NF4 weight."""

    block_size: BlockSize = 64
    """The weights that share an `absmax`. Blocks may run on from one row into the next."""
    levels: Annotated[Levels, AnyCase, Since("0.2")] = "nf4"
    """Which of bitsandbytes' two code books the codes index."""


class GgufGemmDescriptor(Gemm, Descriptor["GgufGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, for a GGUF weight."""

    format: Format
    """llama.cpp's name for the weight's blocks. A row is whole blocks."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        check_whole_blocks(self.format, self.k)
        return self


@dataclass(kw_only=True, slots=True)
class Nf4GemmArgs(GemmArgs):
    """`weight` holds the codes, as `u8` of any shape."""

    absmax: Any
    """Each block's largest magnitude, in f32."""


@dataclass(kw_only=True, slots=True)
class GgufGemmArgs(GemmArgs):
    """`weight` holds the blocks, as `u8` of any shape."""


class Nf4GemmPlan(Plan[Nf4GemmDescriptor, Nf4GemmArgs]):
    """A linear layer on NF4 weights."""


class GgufGemmPlan(Plan[GgufGemmDescriptor, GgufGemmArgs]):
    """A linear layer on GGUF weights."""


NF4_GEMM = define_gemm(
    "nf4_gemm",
    Nf4GemmPlan,
    Packing.in_planes(lambda fields: Nf4(fields.get("block_size", 64), str(fields.get("levels", "nf4"))), "absmax"),
    every(block_size=[64, 32, 1024], levels=get_args(Levels)),
)
GGUF_GEMM = define_gemm(
    "gguf_gemm",
    GgufGemmPlan,
    Packing.in_planes(lambda fields: WEIGHT_FORMATS[GgufBlockFormat(fields.get("format", ""))]),
    every(format=GgufBlockFormat),
)

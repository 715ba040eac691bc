"""What the plans on packed weights share: how a kernel is told the format, and the launch that decodes it."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from quantplan.elements import TRAITS, ElementKind
from quantplan.operands import Leeway, Operand, Role
from quantplan.ops import flat
from quantplan.runtime.cache import versions
from quantplan.runtime.launch import Launch
from quantplan.selection import Candidate, Program
from quantplan.sku import KernelSku, exact_guarantee, name_kernel
from quantplan.vocabulary import ArchSku, BackendKind, OpCategory
from quantplan_kernels.recipe import Recipe

NF4 = "NF4"


class Packed(NamedTuple):
    """A packed tensor's format: `NF4` or one of GGUF's."""

    format: str
    block_size: int

    @property
    def family(self) -> str:
        return "nf4" if self.format == NF4 else "gguf"

    def arguments(self, first: int = 0) -> dict[str, int]:
        """What a kernel needs to find the weights from number `first` on."""
        return {"first": first, "block_shift": self.block_size.bit_length() - 1}


def packed_operand(shape: tuple[int, ...], role: Role) -> Operand:
    return Operand(shape, ElementKind.U8, role, False, Leeway(any_shape=True))


def job_options(format: str, element: ElementKind) -> dict[str, Any]:
    tables = re.sub(r"\W", "_", f"gguf{versions(('gguf',)).get('gguf')}") if format.startswith("IQ") else None
    return {"format": format, "element": element.value, "tables": tables}


@cache
def _decoder(format: str, element: ElementKind, arch: ArchSku) -> tuple[Recipe, flat.Tiling]:
    tiling = flat.Tiling(64) if arch is ArchSku.CPU else flat.Tiling(128 // TRAITS[element].bits, 128, 8)
    return Recipe.of("weights.dequantize", job_options(format, element), "flat", tiling.options()), tiling


def decode(packed: Packed, element: ElementKind, arch: ArchSku, weights: range, operands: Mapping[str, str]) -> Launch:
    """The launch that decodes a range of weights. `operands` says which words are `weight`, `absmax` and `output`."""
    recipe, tiling = _decoder(packed.format, element, arch)
    work, constants = tiling.walk(len(weights))
    return Launch(recipe, work, operands, constants | packed.arguments(weights.start))


class Decoding(NamedTuple):
    packed: Packed
    element: ElementKind
    weights: int
    arch: ArchSku


@cache
def _decoding_sku(family: str, format: str, element: ElementKind, arch: ArchSku) -> KernelSku:
    guarantee, op = exact_guarantee(ElementKind.F32), f"{family}_dequantize"
    sku = name_kernel(OpCategory.QUANTIZATION, op, element, None, arch, guarantee, "flat", format.lower())
    return sku.model_copy(update={"layout": format})


def _build(problem: Decoding) -> Program:
    packed, element, count, arch = problem
    launch = decode(packed, element, arch, range(count), {"weight": "input", "absmax": "absmax", "output": "output"})
    return Program(_decoding_sku(packed.family, packed.format, element, arch), [launch] if count else [], 2 * count)


DECODERS = tuple(
    Candidate("flat", backend, "each vector of the output decodes its own run", lambda problem: None, _build)
    for backend in (BackendKind.CUDA, BackendKind.CPU)
)

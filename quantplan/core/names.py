"""The names that follow from the kernels' tables. `make api` writes them out for editors, in `names.pyi`."""

import re
from enum import Enum
from typing import Literal, Self

from quantplan.core.vocabulary import Term
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.formulas.unary import KINDS


class UnaryKind(Term):
    """The elementwise functions, which `specs/unary.md` defines."""

    _ignore_ = "kind"
    for kind in KINDS:
        vars()[kind.upper()] = kind


class GgufBlockFormat(Term):
    """llama.cpp's quantized types. `GgufBlockFormat(x)` also takes a `gguf.GGMLQuantizationType`."""

    _ignore_ = "format"
    for format in WEIGHT_FORMATS.values():
        if format.family == "gguf":
            vars()[format.name] = format.name

    @property
    def block_size(self) -> int:
        """The weights in a block."""
        return WEIGHT_FORMATS[self].block_size

    @property
    def block_bytes(self) -> int:
        """The size of a block."""
        return WEIGHT_FORMATS[self].block_bytes

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = value.name if isinstance(value, Enum) else value
        if (found := super()._missing_(name)) is not None:
            return found
        expected = f"expected one of {', '.join(cls)}"
        if re.fullmatch(r"I?Q\d(_K)?_(XX?S|S|M|X?L)", str(name).upper()):
            raise InvalidProblemError(
                f"{name!r} names a file's mixture of block formats, of which each tensor has one, its tensor_type: "
                + expected
            )
        raise InvalidProblemError(f"{name!r} is not a block format that has a decoder: {expected}")


UnaryKindLike = UnaryKind | Literal[tuple(map(str, UnaryKind))]
GgufFormatLike = GgufBlockFormat | Enum | Literal[tuple(map(str, GgufBlockFormat))]

"""One GEMM to be timed, and the plans that could serve it. Processes that compile import this, so it has no torch."""

from functools import partial
from typing import Any, NamedTuple

import quantplan as qp
from benchmarks.precompile import Rehearsal

MICROSCALED = "mxfp4", "nvfp4"  # in capitals, they are GGUF's
U4_GROUP = 128


def gemm_of(format: str, element: str) -> tuple[str, dict[str, Any]]:
    """The start of its op's name, and the fields that name the format."""
    if format == "u4":
        types = {"quantized": "u4", "scale_element": element, "zero_point_element": "u8"}
        return "Affine", {"kind": "per_group", "group_size": U4_GROUP, **types}
    return ("Nf4", {}) if format == "NF4" else ("Mx" if format in MICROSCALED else "Gguf", {"format": format})


class Point(NamedTuple):
    format: str
    element: str
    m: int
    n: int
    k: int
    activations: str | None = None
    constant_weight: bool = False

    @property
    def name(self) -> str:
        return f"{self.format} in {self.element}, {self.m} × {self.n} × {self.k}"

    @property
    def descriptor(self) -> Any:
        stem, fields = gemm_of(self.format, self.element)
        fields |= {"activation_quantized": self.activations, "constant_weight": self.constant_weight}
        return getattr(qp, f"{stem}GemmDescriptor")(element=self.element, m=self.m, n=self.n, k=self.k, **fields)

    def plan(self, device: str) -> qp.Plan:
        return qp.select(self.descriptor, device=device)

    def rehearsal(self, device: str, architecture: str) -> Rehearsal:
        """A plan for an `architecture` compiles nothing, but names its kernel."""
        return Rehearsal(self.plan(architecture).sku.id, partial(self.plan, device))

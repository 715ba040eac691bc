"""One GEMM to be timed, and the plans that could serve it. Processes that compile import this, so it has no torch."""

import re
from functools import partial
from typing import Any, NamedTuple

import quantplan as qp
from benchmarks.precompile import Rehearsal

MICROSCALED = "mxfp4", "nvfp4"  # in capitals, they are GGUF's
U4_GROUP = 128
_DOT_UP_TO = 16  # tokens in a 16-bit type; past that it takes seconds to time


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
    allow_sm90a: bool = True

    @property
    def name(self) -> str:
        return f"{self.format} in {self.element}, {self.m} × {self.n} × {self.k}" + ", sm_80" * (not self.allow_sm90a)

    @property
    def descriptor(self) -> Any:
        stem, fields = gemm_of(self.format, self.element)
        return getattr(qp, f"{stem}GemmDescriptor")(element=self.element, m=self.m, n=self.n, k=self.k, **fields)

    def plan(self, device: str, variant: str | None = None) -> qp.Plan:
        preference = qp.PlanPreference(allow_sm90a=self.allow_sm90a, variant=variant)
        return qp.select(self.descriptor, preference, device=device)

    def other_variants(self, device: str) -> list[str]:
        """The candidates that would serve, but that `select` passed over."""
        found = re.findall(r"^  (\S+) \(.*\): would serve", self.plan(device).explain(), re.MULTILINE)
        too_slow = device != "cpu" and self.element != "f32" and self.m > _DOT_UP_TO
        return [variant for variant in found if not (too_slow and variant == "dot")]

    def rehearsal(self, device: str, architecture: str, variant: str | None = None) -> Rehearsal:
        """A plan for an `architecture` compiles nothing, but names its kernel."""
        return Rehearsal(self.plan(architecture, variant).sku.id, partial(self.plan, device, variant))

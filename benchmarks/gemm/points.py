"""One GEMM to be timed, and the plans that could serve it. Processes that compile import this, so it has no torch."""

import re
from functools import partial
from typing import Any, NamedTuple

import quantplan as qp
from benchmarks.precompile import Rehearsal

_DOT_UP_TO = 16  # tokens in a 16-bit type; past that it takes seconds to time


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
        sizes = {"element": self.element, "m": self.m, "n": self.n, "k": self.k}
        if self.format == "NF4":
            return qp.Nf4GemmDescriptor(**sizes)
        return qp.GgufGemmDescriptor(format=self.format, **sizes)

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

"""The jobs of the ops that compute an affine scale.

A block too large for one team takes two kernels: `parts` leaves the amaxes of each part of it in the workspace, and
`from_parts` treats those as a small tensor with the same blocks.
"""

from dataclasses import dataclass, replace

from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, f32, i32
from quantplan_kernels.dsl.memory import from_word
from quantplan_kernels.dsl.primitives import at_most, clamp
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formulas import scales
from quantplan_kernels.formulas.affine import Grid
from quantplan_kernels.jobs.affine import AffineScales, Stored, affine_scales, source
from quantplan_kernels.jobs.scaling import BOTH_SIDES, MAGNITUDE, Amaxes, Scaling, Source
from quantplan_kernels.jobs.tensors import Tensor, single_value

_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}
_MEASURES = {"symmetric": MAGNITUDE, "asymmetric": BOTH_SIDES}


@dataclass(frozen=True)
class ComputedScales:
    stored: AffineScales
    largest_float: float | None  # set for float codes
    smallest: float
    symmetric: bool

    def decide(self, p: Arguments, amaxes: Amaxes) -> Stored:
        dtype, stored = amaxes[0].dtype, self.stored.scale.format
        q_min, q_max = from_word((p.q_min, p.q_max), dtype)
        if not self.symmetric:
            above, below = amaxes
            bits = stored.encode(scales.asymmetric_scale(above, below, q_min, q_max, self.smallest))
            return Stored(bits, scales.zero_point(below, stored.decode(bits), q_min, q_max).to(i32))
        cap = single_value(p, "scale_ub", FORMATS["f32"]).to(dtype)
        if self.largest_float:
            return Stored(stored.encode(scales.float_scale(amaxes[0], cap, self.largest_float)), constant(0, i32))
        return Stored(stored.encode(scales.symmetric_scale(amaxes[0], cap, q_max, self.smallest)), constant(0, i32))

    def store(self, p: Arguments, block: Lanes, stored: Stored) -> None:
        self.stored.scale.store_anywhere(p, block, stored.scale)
        if not self.symmetric:
            self.stored.zero_point.store_anywhere(p, block, stored.zero_point)

    def prepare(self, p: Arguments, stored: Stored) -> Grid:
        return self.stored.prepare(p, stored)


@dataclass(frozen=True)
class ScratchTensor(Tensor):
    """One of the tensors that lie `plane_bytes` apart in the workspace."""

    number: int = 0

    def base(self, p: Arguments) -> Lanes:
        offset: Lanes = self.number * p.plane_bytes
        return super().base(p) + offset


@dataclass(frozen=True)
class KeptAmaxes:
    """The rule that stores the amaxes themselves, for a second kernel to merge."""

    planes: list[ScratchTensor]

    def decide(self, p: Arguments, amaxes: Amaxes) -> Amaxes:
        return amaxes

    def store(self, p: Arguments, block: Lanes, stored: Amaxes) -> None:
        for plane, amax in zip(self.planes, stored, strict=True):
            plane.store_anywhere(p, block, amax)

    def prepare(self, p: Arguments, stored: Amaxes) -> None:
        """Nothing is encoded."""


def whole(
    element: str,
    activation: str | None,
    mode: str,
    limited: bool,
    quantized: str,
    scale_element: str,
    division: str | None,
    manner: str | None = None,
) -> Scaling:
    """Scales from the elements, and codes too if there is a `division`."""
    rule = computed_scales(mode, quantized, scale_element, division or "exact")
    job = Scaling(source(element, activation), _MEASURES[mode], rule, counted=_valid_elements if limited else None)
    if not division:
        return job
    return replace(job, formula=rule.stored.formulas.quantize, output=rule.stored.output, stochastic=bool(manner))


def parts(element: str, activation: str | None, mode: str, limited: bool) -> Scaling:
    elements = source(element, activation)
    rule = KeptAmaxes(scratch_planes(elements.arithmetic, _MEASURES[mode].amaxes))
    return Scaling(elements, _MEASURES[mode], rule, counted=_valid_elements if limited else None)


def from_parts(mode: str, quantized: str, scale_element: str) -> Scaling:
    arithmetic = FORMATS[scale_element].arithmetic
    kept = Source(scratch_planes(arithmetic, _MEASURES[mode].amaxes), arithmetic, lambda *amaxes: amaxes)
    return Scaling(kept, _MEASURES[mode]._replace(of=tuple), computed_scales(mode, quantized, scale_element, "exact"))


def computed_scales(mode: str, quantized: str, scale_element: str, division: str) -> ComputedScales:
    small = FORMATS[quantized].small
    stored = affine_scales(quantized, scale_element, division)
    return ComputedScales(stored, small and small.ceiling, _SMALLEST_NORMAL[scale_element], mode == "symmetric")


def scratch_planes(arithmetic: DType, count: int) -> list[ScratchTensor]:
    stored = FORMATS["f32" if arithmetic == f32 else "f64"]
    return [ScratchTensor("workspace", stored, number=number) for number in range(count)]


def _valid_elements(p: Arguments) -> Lanes:
    rows = single_value(p, "valid_rows", FORMATS["i64"])
    return at_most(clamp(rows, 0, p.height) * p.width.value, p.count)

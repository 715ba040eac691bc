"""The jobs of MX and NVFP4. Either way, an element is multiplied by a factor that its block's scale gives."""

from dataclasses import dataclass, replace

from quantplan_kernels.dsl.lanes import Arguments, Lanes, f32, multiply, u8, u32
from quantplan_kernels.formats.minifloat import from_e8m0
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.formulas import microscaling as formulas
from quantplan_kernels.formulas import stochastic
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.jobs.lookup import LOOKUPS
from quantplan_kernels.jobs.scaling import MAGNITUDE, Amaxes, Scaling, Source
from quantplan_kernels.jobs.tensors import SeldomPaddedTensor, Tensor, single_value

_E4M3 = FORMATS["fp8e4m3"]
_CODES = {"mxfp8": _E4M3, "mxfp4": FORMATS["fp4e2m1"], "nvfp4": FORMATS["fp4e2m1"]}
_SCALE = Tensor("scale", FORMATS["u8"])


@dataclass(frozen=True)
class _Bytes:
    """A byte for each block."""

    encoding: bool

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return _SCALE.misalignment(p, lanes)

    def load(self, p: Arguments, block: Lanes, lanes: int = 1) -> Lanes:
        return _SCALE.load(p, block, lanes)

    def store(self, p: Arguments, block: Lanes, stored: Lanes) -> None:
        _SCALE.store_anywhere(p, block, stored)


@dataclass(frozen=True)
class PowerScales(_Bytes):
    codes: NumberFormat
    round_up: bool

    def decide(self, p: Arguments, amaxes: Amaxes) -> Lanes:
        assert self.codes.small
        return formulas.exponent_byte(amaxes[0], self.codes.small.ceiling, round_up=self.round_up).to(u8)

    def prepare(self, p: Arguments, stored: Lanes) -> Lanes:
        return (formulas.inverse_power_of_two if self.encoding else from_e8m0)(stored.to(u32))


@dataclass(frozen=True)
class TwoLevelScales(_Bytes):
    def decide(self, p: Arguments, amaxes: Amaxes) -> Lanes:
        return _E4M3.encode(formulas.nvfp4_scale(amaxes[0], _global_scale(p)))

    def prepare(self, p: Arguments, stored: Lanes) -> Lanes:
        scale = _E4M3.decode(stored)
        return 1 / _global_scale(p) / scale if self.encoding else scale * _global_scale(p)


@dataclass(frozen=True)
class _BothWays:
    """The factors that encode and decode. No scale is stored."""

    encoding: PowerScales | TwoLevelScales

    def decide(self, p: Arguments, amaxes: Amaxes) -> Lanes:
        return self.encoding.decide(p, amaxes)

    def store(self, p: Arguments, block: Lanes, stored: Lanes) -> None: ...

    def prepare(self, p: Arguments, stored: Lanes) -> tuple[Lanes, Lanes]:
        return self.encoding.prepare(p, stored), replace(self.encoding, encoding=False).prepare(p, stored)


def quantize(format: str, element: str, scale_rounding: str | None, manner: str | None = None) -> Scaling:
    """`manner` may be `stochastic`."""
    source, codes = Source([SeldomPaddedTensor("input", FORMATS[element])], f32), _CODES[format]

    def noisily(factor: Lanes, x: Lanes, noise: Lanes) -> Lanes:
        return stochastic.to_codes(factor * x, noise, codes)

    formula, stored = (noisily, codes.encoded) if manner else (multiply, codes)
    rule = _scales(format, True, scale_rounding)
    return Scaling(source, MAGNITUDE, rule, formula, Tensor("output", stored), stochastic=bool(manner))


def fake_quantize(format: str, element: str, scale_rounding: str | None) -> Scaling:
    def formula(factors: tuple[Lanes, Lanes], x: Lanes) -> Lanes:
        whole_bytes = x if len(x) > 1 else x[[0, 0]]
        return codes.decode(codes.encode(factors[0] * whole_bytes))[: len(x)] * factors[1]

    job, codes, rule = quantize(format, element, scale_rounding), _CODES[format], _scales(format, True, scale_rounding)
    return replace(job, rule=_BothWays(rule), formula=formula, output=Tensor("output", FORMATS[element]))


def dequantize(format: str, element: str, lookup: str) -> Elementwise:
    codes, output = Tensor("input", _CODES[format]), Tensor("output", FORMATS[element])
    return Elementwise(multiply, LOOKUPS[lookup](_scales(format, False, None)), [codes], [output], f32)


def _scales(format: str, encoding: bool, rounding: str | None) -> PowerScales | TwoLevelScales:
    return TwoLevelScales(encoding) if format == "nvfp4" else PowerScales(encoding, _CODES[format], rounding == "rceil")


def _global_scale(p: Arguments) -> Lanes:
    return single_value(p, "global_scale", FORMATS["f32"])

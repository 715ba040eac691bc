"""Problems that between them reach every kernel of a GEMM.

Any tile goes with any gate, which would be too many to list. So each format meets one kind of gate in a few tiles, and
one format meets every kind.
"""

from collections.abc import Sequence

from quantplan.core.op import Fields, Probes, every
from quantplan.interop.devices import Device
from quantplan.interop.elements import ElementKind
from quantplan.ops.gated import GatedActivationKind
from quantplan.ops.gemm.descriptor import CODES

_BACKWARD = every(m=[60, 125, 250], n=[256], k=[768, 800, 2**14, 2**14 + 32], transposed=[True])
_ROUTED = every(m=[3], n=[152], k=[768], experts=[5], top_k=[2])


def for_packed(settings: Sequence[Fields], element: ElementKind, device: Device) -> list[Probes]:
    if element is ElementKind.F64:
        return []
    if sm_count := device.sm_count:
        floats = [*_for_one_weight(element, sm_count), *_BACKWARD, *_for_experts(sm_count)]
        codes = [
            *every(m=[1, 15, 31, 63, 127, 191, 255], n=[37, 192 * sm_count - 3], k=[2048]),
            *every(m=[127], n=[37], k=[2080]),
        ]
    else:
        floats = [*every(m=[1, 3, 5, 60], n=[37], k=[768]), _BACKWARD[0], *_ROUTED, *_with(_ROUTED, transposed=[True])]
        codes = [*every(m=[1, 3, 13], n=[37], k=[768]), *every(m=[3], n=[37], k=[768, 776], transposed=[False, True])]
    codes = _with([*codes, _BACKWARD[0], *_ROUTED], activation_quantized=CODES)
    few = [*every(m=[3, 60], n=[152], k=[768]), *_ROUTED]
    return [
        Probes(settings, [*floats, *codes, *_epilogues(few, ["swiglu"])]),
        Probes(settings[:1], _epilogues(few, GatedActivationKind)),
        Probes(settings[:1], _with(_epilogues(few, ["swiglu"]), activation_quantized=CODES)),
    ]


def for_codes(element: ElementKind, device: Device) -> list[Probes]:
    settings = [
        *every(quantized=CODES),
        *every(quantized=CODES, activation_kind=["per_group"], weight_kind=["per_block"]),
    ]
    few, wide = every(m=[1, 7], n=[150], k=[400]), [each * device.sm_count - 8 for each in (32, 64, 128, 256)]
    paired = every(m=[250], n=[each * (device.sm_count // 2) - 8 for each in (64, 192, 224)], k=[1040])
    many = [*every(m=[13, 30, 60, 125, 250], n=[152, *wide], k=[1040]), *paired] if device.sm_count else []
    routed = _with([*few, *many] if many else few[:1], experts=[2, 8], top_k=[2])
    many = many or every(m=[13], n=[150], k=[416], gated=[None, "swiglu"])
    fused = _epilogues([*every(m=[7, 60], n=[256], k=[400]), *_ROUTED], ["swiglu"])
    return [Probes(settings, [*few, *many, *routed, *fused])]


def _with(problems: Sequence[Fields], **choices: Sequence[object]) -> list[Fields]:
    return [{**one, **more} for one in problems for more in every(**choices)]


def _epilogues(problems: Sequence[Fields], kinds: Sequence[object] | type[GatedActivationKind]) -> list[Fields]:
    return [*_with(problems, gated=[*kinds]), *_with([one for one in problems if "experts" in one], sum_experts=[True])]


def _for_one_weight(element: ElementKind, sm_count: int) -> list[Fields]:
    """Small weights, and ones that give each SM a tile of each size."""
    rows = [5, 37, *(each * sm_count - 3 for each in (32, 56, 64, 112, 128, 144, 224))]
    few = every(m=[1, 5, 13, 21, 33, 60], n=rows)
    many = every(m=[7, 15, 23, 31, 47, 63, 95, 127, 159, 191, 223, 255], n=[37, 128 * sm_count - 3, 192 * sm_count - 3])
    many += [*every(m=[255], n=[60 * sm_count]), *every(m=[159], n=[64 * sm_count - 3])]
    narrow = [*few, *many] if element is not ElementKind.F32 else many[:12] + few[:1]
    fewest = every(m=[1, 3], n=[37, rows[-1]], k=[2048, 2080])
    return [*({**one, "k": 2048} for one in narrow), *({**one, "k": 2080} for one in many), *fewest]


def _for_experts(sm_count: int) -> list[Fields]:
    """A tile follows the mean of an expert's tokens."""
    grouped = every(m=[3, 7, 70], experts=[2], top_k=[2])
    grouped += every(m=[256], experts=[32], top_k=[1, 10, 15, 20, 25, 29]) + every(m=[256], experts=[128], top_k=[1])
    grouped += every(m=[7, 95, 192], experts=[2], top_k=[2], transposed=[True])
    # These have too many slots for a CTA to sort.
    grouped += every(m=[63, 127, 255], experts=[64, 128, 520], top_k=[35])
    grouped += every(m=[255], experts=[128], top_k=[10, 18, 25])
    single = every(m=[1], n=[5, 16 * sm_count - 3, 256 * sm_count], k=[2048, 2080], experts=[2], top_k=[2])
    single += every(m=[9], n=[256 * sm_count], k=[4096, 4128], experts=[8], top_k=[8])
    single += every(m=[300], n=[4096], k=[14336], experts=[128], top_k=[2])
    return [*({**one, "n": 152, "k": k} for one in grouped for k in (768, 800)), *single]

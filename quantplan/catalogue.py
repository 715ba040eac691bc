"""Every SKU of a device, each with a small problem that selects it. Nothing is compiled."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from pydantic import ValidationError

from quantplan.devices import Device, device_name, open_device
from quantplan.elements import FLOATS, TRAITS, ElementKind, fold
from quantplan.errors import InvalidProblemError
from quantplan.ops import affine, dynamic, gated, gemm, gguf, microscaling, nf4, unary
from quantplan.plan import Descriptor, skus_for
from quantplan.sku import KernelSku, PlanPreference
from quantplan.vocabulary import ArchSku, OpCategory
from quantplan_kernels.formulas.unary import KINDS

Fields = dict[str, Any]

_ANY_INSTRUCTIONS, _ONLY_SM80 = PlanPreference(), PlanPreference(allow_sm90a=False)
_AFFINE = (
    *(affine.QuantizeDescriptor, affine.DequantizeDescriptor, affine.FakeQuantizeDescriptor),
    *(affine.QuantizeBackwardDescriptor, affine.DequantizeBackwardDescriptor, affine.FakeQuantizeBackwardDescriptor),
)
_GIVEN_SCALES: list[Fields] = [
    {"kind": "per_token", "shape": (37, 96)},
    {"kind": "per_channel", "shape": (37, 96), "axis": 1},
    {"kind": "per_tensor", "shape": (37, 98)},
]
_COMPUTED_SCALES: list[Fields] = [
    *({"kind": "per_token", "shape": (19, width)} for width in (32, 576, 570)),
    *({"kind": "per_tensor", "shape": shape} for shape in ((3, 1024), (4, 4), (1, 32))),
    *({"kind": "per_channel", "shape": (150, width), "axis": 1} for width in (96, 98, 6, 2)),
    *({"kind": "per_channel", "shape": (20, 6, width), "axis": 1} for width in (64, 18, 2)),
    *({"kind": "per_group", "shape": (19, 66), "group_size": size} for size in (33, 3)),
    {"kind": "per_channel", "shape": (1, 600), "axis": 0},
]


class Entry(NamedTuple):
    sku: KernelSku
    desc: Descriptor[Any]
    preference: PlanPreference


class _Family(NamedTuple):
    """Each of the `settings` has kernels of its own. Between them, the `probes` call for every candidate."""

    descriptor: type[Descriptor[Any]]
    settings: list[Fields]
    probes: list[Fields]


def _every(**choices: Sequence[Any]) -> list[Fields]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _families(device: Device, element: ElementKind) -> Iterator[_Family]:
    codes = [one for one, traits in TRAITS.items() if traits.code_range]
    scaled: Fields = {"quantized": codes, "scale_element": [None, element], "division": ["exact", "reciprocal"]}
    for descriptor in _AFFINE:
        yield _Family(descriptor, _every(**scaled), _GIVEN_SCALES)
    for computing in (dynamic.ComputeScaleDescriptor, dynamic.DynamicQuantizeDescriptor):
        yield _Family(computing, _every(**scaled, mode=["symmetric", "asymmetric"]), _COMPUTED_SCALES)
    for computed, probes in ((False, _GIVEN_SCALES), (True, _COMPUTED_SCALES)):
        settings = _every(**scaled, activation=["silu", "gelu", "gelu_tanh", "relu"], dynamic=[computed])
        yield _Family(dynamic.GatedQuantizeDescriptor, settings, probes)
    for mx in (microscaling.MxQuantizeDescriptor, microscaling.MxDequantizeDescriptor):
        settings = _every(format=["mxfp8", "mxfp4", "nvfp4"], scale_rounding=[None, "rceil"])
        yield _Family(mx, settings, _every(shape=[(37, 96), (37, 94)]))
    for kind, row in KINDS.items():
        params = tuple(3 if one.default is None else one.default for one in row.parameters)
        for function in (unary.UnaryDescriptor, unary.UnaryBackwardDescriptor):
            yield _Family(function, [{"kind": kind, "params": params}], [{"shape": (2**16,)}])
    for gate in (gated.GatedActivationDescriptor, gated.GatedActivationBackwardDescriptor):
        yield _Family(gate, _every(kind=list(gated.GatedActivationKind)), [{"shape": (37, 192)}])
    for coding in (nf4.Nf4QuantizeDescriptor, nf4.Nf4DequantizeDescriptor):
        yield _Family(coding, [{}], [{"shape": (37, 99)}])
    formats = _every(format=list(gguf.GgufBlockFormat))
    yield _Family(gguf.GgufDequantizeDescriptor, formats, [{"shape": (7, 768)}])
    rows = [37, *(each * device.processors - 3 for each in (32, 56, 64, 112, 128, 224) if device.sm)]
    products = _every(m=[1, 5, 13, 21, 33, 60], n=rows, k=[768])
    yield _Family(gemm.Nf4GemmDescriptor, _every(block_size=[64, 32]), products)
    yield _Family(gemm.GgufGemmDescriptor, formats, products)


def _entries_of(family: _Family, setting: Fields, device: Device) -> Iterator[Entry]:
    for probe in family.probes:
        try:
            desc = family.descriptor(**setting, **probe)
        except ValidationError:  # such as a symmetric scale for unsigned codes
            return
        skus = skus_for(desc, _ANY_INSTRUCTIONS, device)
        yield from (Entry(sku, desc, _ANY_INSTRUCTIONS) for sku in skus)
        if any(sku.arch not in (ArchSku.CPU, ArchSku.SM80) for sku in skus):
            yield from (Entry(sku, desc, _ONLY_SM80) for sku in skus_for(desc, _ONLY_SM80, device))


def entries(device: Any, op: str | None = None, element: Any = None, category: str | None = None) -> list[Entry]:
    """An entry's preference does not pin its variant."""
    target, found, ops = open_device(device_name(device)), dict[str, Entry](), set[str]()
    try:
        elements, category = FLOATS if element is None else (ElementKind(element),), category and OpCategory(category)
    except ValueError as error:
        raise InvalidProblemError(str(error)) from None
    if elements[0] not in FLOATS:
        raise InvalidProblemError(f"element: expected one of {', '.join(FLOATS)}, got {element}")
    for one in elements:
        for family in _families(target, one):
            for setting in family.settings:
                for entry in _entries_of(family, {**setting, "element": one}, target):
                    ops.add(entry.sku.op)
                    if (op and fold(op) != fold(entry.sku.op)) or category not in (None, entry.sku.category):
                        break
                    found.setdefault(entry.sku.id, entry)
    if op and fold(op) not in map(fold, (*ops, "nf4_gemm", "gguf_gemm")):
        raise InvalidProblemError(f"op: expected one of {', '.join(sorted(ops))}, got {op!r}")
    return [found[name] for name in sorted(found)]


def list_skus(
    device: Any = "sm_90", *, op: str | None = None, element: Any = None, category: str | None = None
) -> list[KernelSku]:
    """Every kernel that `select` could give on a device or an architecture, in order of `id`. It needs no GPU."""
    return [entry.sku for entry in entries(device, op, element, category)]

"""Every SKU of a device, each with a small problem that selects it. Nothing is compiled."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from pydantic import ValidationError

from quantplan.core.op import OPS, Fields, Op
from quantplan.core.plan import Descriptor, Plan, select, skus_for
from quantplan.core.sku import KernelSku, PlanPreference
from quantplan.core.vocabulary import ArchSku, CategoryLike, OpCategory
from quantplan.interop.devices import Device, device_name, open_device
from quantplan.interop.elements import FLOATS, ElementKind, FloatLike, fold
from quantplan.runtime.errors import InvalidProblemError

_ANY_INSTRUCTIONS, _ONLY_SM80 = PlanPreference(), PlanPreference(allow_sm90a=False)


class Entry(NamedTuple):
    sku: KernelSku
    desc: Descriptor[Plan[Any, Any]]
    preference: PlanPreference

    def plan(self, device: str) -> Plan[Any, Any]:
        return select(self.desc, self.preference.model_copy(update={"variant": self.sku.variant}), device=device)


def _entries_of(op: Op, setting: Fields, problems: Sequence[Fields], device: Device) -> Iterator[Entry]:
    for problem in problems:
        try:
            desc = op.descriptor(**setting, **problem)
        except ValidationError:  # such as a symmetric scale for unsigned codes
            if problem is problems[0]:
                return
            continue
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
    for one, definition in product(elements, OPS.values()):
        for settings, problems in definition.probes(one, target):
            for setting in settings:
                for entry in _entries_of(definition, {**setting, "element": one}, problems, target):
                    ops.add(entry.sku.op)
                    if (op and fold(op) != fold(entry.sku.op)) or category not in (None, entry.sku.category):
                        break
                    found.setdefault(entry.sku.id, entry)
    if op and fold(op) not in map(fold, ops):
        if element is None:
            raise InvalidProblemError(f"op: expected one of {', '.join(sorted(ops))}, got {op!r}")
        entries(device, op)  # it may be an op that lacks only this element
    return [found[name] for name in sorted(found)]


def list_skus(
    device: Any = "sm_90",
    *,
    op: str | None = None,
    element: FloatLike | None = None,
    category: CategoryLike | None = None,
) -> list[KernelSku]:
    """Every kernel that `select` could give on a device or an architecture, in order of `id`. It needs no GPU.

    Of the GEMMs that have a gate or sum their experts, it lists only some tiles.
    """
    return [entry.sku for entry in entries(device, op, element, category)]

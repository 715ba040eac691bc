"""The modules that pickles of earlier releases name, and where their contents are now."""

import sys
from collections import namedtuple
from dataclasses import fields
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "catalogue": "core.catalogue",
    "elements": "interop.elements",
    "errors": "runtime.errors",
    "operands": "core.operands",
    "plan": "core.plan",
    "selection": "core.selection",
    "sku": "core.sku",
    "tensor_ref": "interop.tensor_ref",
    "vocabulary": "core.vocabulary",
}
# Pickles hold these, and nothing uses them.
_RETIRED = {"operands": {"Leeway": namedtuple("Leeway", [*"abcdefg"], module="quantplan.operands")}}


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        module = sys.modules[f"quantplan.{old}"] = ModuleType(f"quantplan.{old}")
        public = {name: one for name, one in vars(import_module(f"quantplan.{new}")).items() if name[:2] != "__"}
        vars(module).update(public, **_RETIRED.get(old, {}))


def keep_old_place(module: str, *things: Any) -> None:
    """For classes and functions that have left a module which is still there."""
    vars(sys.modules[module]).update({thing.__name__: thing for thing in things})


class GrownArgs:
    """Args that have gained a field. A pickle from before that gets its default."""

    __slots__ = ()

    def __setstate__(self: Any, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        for name, value in {**{one.name: one.default for one in fields(self)}, **(state[0] or {}), **state[1]}.items():
            setattr(self, name, value)

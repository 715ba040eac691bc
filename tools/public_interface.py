"""The promised names, commands and torch ops, described in plain values."""

import argparse
import inspect
import runpy
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from typing import Any, get_args
from unittest import mock

import torch
from pydantic import BaseModel

import quantplan as qp
import quantplan.jax as qj
import quantplan.torch as qt
import quantplan.torch.readers
import quantplan.transformers as qtf

MODULES = {
    "qp": qp,
    "qp.functional": qp.functional,
    "qt": qt,
    "qt.compat": qt.compat,
    "qt.readers": quantplan.torch.readers,
    "qtf": qtf,
    "qj": qj,
}
REQUIRED, OPTIONAL = "required", "optional"  # in place of a default's `repr`


def build(source: str) -> Any:
    return eval(source, {**MODULES, "Linear": torch.nn.Linear})


def promised() -> dict[str, Any]:
    return {f"{prefix}.{name}": getattr(one, name) for prefix, one in MODULES.items() for name in one.__all__}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("quantplan")


def shown(default: Any) -> str:
    if default is inspect.Parameter.empty:
        return REQUIRED
    return default.__name__ if callable(default) else repr(default.value if isinstance(default, Enum) else default)


def parameters(function: Any) -> dict[str, list[str]]:
    """Each parameter's kind and default, in order. A model's fields and the keys of `**fields` count as keywords."""
    if isinstance(function, type) and issubclass(function, BaseModel):
        return {
            name: ["KEYWORD_ONLY", REQUIRED if one.is_required() else shown(one.get_default(call_default_factory=True))]
            for name, one in function.model_fields.items()
        }
    found = {}
    for name, one in inspect.signature(function).parameters.items():
        if one.kind is one.VAR_KEYWORD and get_args(one.annotation):
            (keys,) = get_args(one.annotation)
            for key in keys.__annotations__:
                found[key] = ["KEYWORD_ONLY", REQUIRED if key in keys.__required_keys__ else OPTIONAL]
        elif name != "self" and not name.startswith("_"):
            variadic = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            found[name] = [one.kind.name, OPTIONAL if variadic else shown(one.default)]
    return found


def attributes(kind: type) -> list[str]:
    """The public names that quantplan's own classes define or declare."""
    names = {name for base in filter(is_ours, kind.__mro__) for name in vars(base) | inspect.get_annotations(base)}
    return sorted(name for name in names if not name.startswith("_"))


def describe(thing: Any) -> dict[str, Any]:
    about: dict[str, Any] = {}
    if isinstance(thing, type):
        public = [base for base in thing.__mro__[1:-1] if not is_ours(base) or base in promised().values()]
        about["bases"] = [base.__name__ for base in public if base.__name__ not in ("Generic", "ReprEnum")]
        about["attributes"] = attributes(thing)
        if issubclass(thing, Enum):
            about["attributes"] = [name for name in about["attributes"] if name not in thing.__members__]
            return about | {"members": {name: member.value for name, member in thing.__members__.items()}}
        if issubclass(thing, tuple):
            about["length"] = len(parameters(thing))
    if callable(thing):
        with suppress(ValueError):  # a plain exception has no signature
            about["parameters"] = parameters(thing)
    return about


def interface() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, thing in promised().items():
        yield name, (about := describe(thing))
        for attribute in about.get("attributes", ()):
            if callable(method := getattr(thing, attribute, None)):
                yield f"{name}.{attribute}", describe(method)


def commands() -> dict[str, dict[str, list[str]]]:
    """The arguments of the command and of each subcommand, in the form that `parameters` has."""
    catch = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with catch as parse, suppress(SystemExit):
        runpy.run_module("quantplan", run_name="__main__")
    parsers, found = [parse.call_args.args[0]], {}
    for parser in parsers:
        arguments = found[parser.prog] = {}
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
                continue
            for name in action.option_strings or [f"#{sum(name.startswith('#') for name in arguments)}"]:
                takes = 1 if action.nargs is None else action.nargs
                arguments[name] = [f"takes {takes}", REQUIRED if action.required else OPTIONAL]
    return found


def schemas() -> dict[str, str]:
    ours = (one for one in torch._C._jit_get_all_schemas() if one.name.startswith("quantplan::"))
    return dict(sorted((one.name.removeprefix("quantplan::"), str(one)) for one in ours))

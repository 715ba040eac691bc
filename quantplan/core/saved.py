"""Descriptors as JSON that names its own type and the version of this format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import (
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from quantplan.core.schema import Model, Since
from quantplan.interop.elements import fold
from quantplan.runtime.errors import InvalidProblemError

VERSION = 1
MOST_BYTES = 2**16

S = TypeVar("S", bound="Saved")


class Saved(Model):
    """A model whose JSON has a `type` and a `version` before its fields."""

    @classmethod
    def _type_name(cls) -> str:
        """A user's subclass is saved as the descriptor that it extends."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("quantplan."))

    @model_serializer(mode="wrap")
    def _add_header(self, fields: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """A later field is left out at its default, so that the rest still fits older releases and sibling types."""
        later = {name: one for name, one in type(self).model_fields.items() if Since in map(type, one.metadata)}
        own = {name: one for name, one in fields(self).items() if name not in later or one != later[name].default}
        return ({"type": self._type_name(), "version": VERSION} if info.mode_is_json() else {}) | own

    @model_validator(mode="before")
    @classmethod
    def _check_header(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not ("type" in given or "version" in given):
            return given
        fields = dict(given)
        name, version = fields.pop("type", cls._type_name()), fields.pop("version", VERSION)
        if _stem(name) != _stem(cls._type_name()):
            raise ValueError(f"type: expected {cls._type_name()}, got {name!r}")
        if version not in (VERSION, str(VERSION)):
            raise ValueError(f"version: expected {VERSION}, got {version!r}: a later one needs a later quantplan")
        return fields


def read(text: str | bytes, types: Iterable[type[S]]) -> S:
    """Names may be in any letter case. Whatever is wrong gets an `InvalidProblemError` of one line."""
    if len(text) > MOST_BYTES:
        raise InvalidProblemError(f"expected a descriptor, which is far less than {MOST_BYTES} bytes")
    try:
        fields = json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=_tidied)
    except (ValueError, RecursionError) as error:
        raise InvalidProblemError(f"expected JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidProblemError(f"expected one JSON object, got a {type(fields).__name__}")
    by_stem = {_stem(one._type_name()): one for one in types}
    named = next((value for name, value in fields.items() if fold(name) == "type"), None)
    if not (chosen := by_stem.get(_stem(named))):
        names = ", ".join(sorted(one._type_name() for one in by_stem.values()))
        raise InvalidProblemError(f"type: expected one of {names}, got {named!r}")
    known = {fold(name): name for name in ("type", "version", *chosen.model_fields)}
    try:
        return chosen.model_validate({known.get(fold(name), name): value for name, value in fields.items()})
    except ValidationError as error:
        raise InvalidProblemError("; ".join(map(_in_a_line, error.errors()))) from None


def _tidied(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for name, _ in pairs:
        if fold(name) in seen:
            raise ValueError(f"{name!r} is given twice")
        seen.add(fold(name))
    return {name: value.strip() if isinstance(value, str) else value for name, value in pairs}


def _stem(name: object) -> str:
    return fold(str(name)).removesuffix("descriptor")


def _in_a_line(error: Mapping[str, Any]) -> str:
    message = "there is no such field" if error["type"] == "extra_forbidden" else error["msg"]
    place = ".".join(map(str, error["loc"]))
    return " ".join((f"{place}: " * bool(place) + message.removeprefix("Value error, ")).split())

"""The pydantic base of descriptors, SKUs and preferences, and the field types that they share."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Annotated, Any, NamedTuple, Self, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from quantplan.core.accepts import Accepts
from quantplan.interop.elements import FLOATS, ElementKind, ElementLike, FloatLike
from quantplan.runtime.forking import lock_that_forks_wait_for

MAX_ELEMENTS = 2**40
MAX_RANK = 8

SIZE = "size"  # marks the fields that a tracing compiler may know only as symbols

T = TypeVar("T")
_building = lock_that_forks_wait_for()


class Since(NamedTuple):
    """Marks a field that a later release added. A torch op's schema may only grow at its end."""

    version: str


class Model(BaseModel):
    """Frozen, hashable, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        """pydantic builds a model at its first use, under a lock that it does not free in a forked child."""
        with _building:
            return super().model_rebuild(**options)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with `update` applied. Unlike pydantic's own it is validated, and defaults are worked out anew."""
        return self.model_validate({**self.model_dump(exclude_unset=True), **(update or {})})

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from before a field was added gets its default."""
        stored = state["__dict__"]
        fields = {name: stored.get(name, one.default) for name, one in type(self).model_fields.items()}
        super().__setstate__({**state, "__dict__": fields})

    def _default(self, name: str, value: T) -> T:
        """The field's value, after giving it `value` if it has none. For defaults that depend on other fields."""
        if self.__dict__[name] is None:
            self.__dict__[name] = value
        result: T = self.__dict__[name]
        return result


def field_parts(model: type[Model]) -> dict[str, list[Any]]:
    """The types and the marks that each field's annotation is made of, the oldest field first."""

    def parts(annotation: Any) -> list[Any]:
        return [get_origin(annotation) or annotation, *(part for one in get_args(annotation) for part in parts(one))]

    found = {name: [*parts(one.annotation), *one.metadata] for name, one in model.model_fields.items()}
    return dict(sorted(found.items(), key=lambda item: [mark for mark in item[1] if isinstance(mark, Since)]))


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"expected an integer, got {value}")
    return value


def _within_limit(shape: tuple[int, ...]) -> tuple[int, ...]:
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"{shape} is past the limit of 2^40 elements")
    return shape


def _a_float(element: ElementKind) -> ElementKind:
    if element not in FLOATS:
        raise ValueError(f"expected one of {', '.join(FLOATS)}, got {element}")
    return element


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Integer = Annotated[int, BeforeValidator(_not_a_truth_value)]
Extent = Annotated[int, Field(ge=0, le=MAX_ELEMENTS), BeforeValidator(_not_a_truth_value), SIZE]
PositiveExtent = Annotated[int, Field(gt=0, le=MAX_ELEMENTS), BeforeValidator(_not_a_truth_value)]
StoredElement = Annotated[ElementKind, BeforeValidator(lambda value: ElementKind(value))]
StoredFloat = Annotated[StoredElement, AfterValidator(_a_float)]
StoredShape = Annotated[tuple[Extent, ...], Field(max_length=MAX_RANK), AfterValidator(_within_limit)]

Element: TypeAlias = Accepts[ElementLike, StoredElement]
FloatElement: TypeAlias = Accepts[FloatLike, StoredFloat]
Shape: TypeAlias = Accepts[Sequence[int], StoredShape]

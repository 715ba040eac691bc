"""Annotating a field with what it takes as well as with what it stores."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

Given = TypeVar("Given")
Stored = TypeVar("Stored")


class Accepts(Generic[Given, Stored]):
    """A field that takes a `Given` and stores a `Stored`. Type checkers see both, and pydantic sees only `Stored`."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> Stored: ...
        def __set__(self, instance: object, value: Given) -> None: ...

    else:

        def __class_getitem__(cls, types):
            return types[1]


def default(value: object) -> Any:
    """The default of a field that `Accepts`."""
    return value

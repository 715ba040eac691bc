"""What a kernel is being compiled for, and primitives whose code depends on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, Literal, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["cpu", "cuda"]


class Target(NamedTuple):
    backend: Backend
    sm: int = 0  # the newest GPU instructions allowed, such as 80


_target: ContextVar[Target] = ContextVar("target")
target = _target.get


@contextmanager
def compiling_for(chosen: Target) -> Iterator[None]:
    token = _target.set(chosen)
    try:
        yield
    finally:
        _target.reset(token)


class Primitive(Generic[P, R]):
    """A function with a portable definition, which a back end may overload with its own instructions."""

    def __init__(self, portable: Callable[P, R]) -> None:
        self.portable = portable
        self._overloads: dict[Backend, Callable[P, R | None]] = {}

    def overload(self, backend: Backend) -> Callable[[Callable[P, R | None]], None]:
        """Register a definition for `backend`. Where it returns `None`, the portable one serves."""
        return lambda definition: self._overloads.__setitem__(backend, definition)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        overload = self._overloads.get(target().backend)
        result = overload(*args, **kwargs) if overload else None
        return self.portable(*args, **kwargs) if result is None else result

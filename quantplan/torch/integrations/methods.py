"""Giving one object a method of its own, where its class is another library's."""

import weakref
from collections.abc import Callable
from typing import Any


class OwnMethod:
    """Unlike a bound method it forms no cycle, so `del model` frees the weights at once. Copies get their own."""

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self.function, self.owner = function, weakref.ref(owner)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(self.owner(), *args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnMethod, (self.function, self.owner())

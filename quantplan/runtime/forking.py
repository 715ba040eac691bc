"""A forked child has only the thread that forked, so it must inherit no lock that another thread holds."""

import os
import threading
from contextlib import AbstractContextManager
from functools import cached_property  # noqa: TID251
from typing import Any, TypeVar

T = TypeVar("T")


def lock_that_forks_wait_for() -> AbstractContextManager[Any]:
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class lazy(cached_property[T]):
    """A `cached_property` without the lock that it has in Python 3.11."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))

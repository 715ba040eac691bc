"""Compiled kernels, kept in memory and on disk."""

import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

import quantplan_kernels

T = TypeVar("T")
_DIGEST_SIZE = sha256().digest_size

_loaded: dict[Hashable, Any] = {}
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that another thread is halfway through
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def directory() -> Path:
    return Path(os.environ.get("QUANTPLAN_CACHE_DIR") or user_cache_path("quantplan")).expanduser()


def once(key: Hashable, load: Callable[[], T]) -> T:
    """The result of `load`, which runs once in the process for each key."""
    result: T | None = _loaded.get(key)
    if result is None:
        with _loading:
            result = _loaded[key] = _loaded.get(key) or load()
    return result


def binary(key: object, tools: tuple[str, ...], compile_: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key`, the kernel sources and the versions of `tools`, compiled and stored if need be.

    An entry starts with a digest of its name and content. One that is damaged or cannot be written costs a compile.
    """
    name = sha256(repr((key, sources_digest(), versions(tools))).encode()).hexdigest()
    path = directory() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if entry == _sealed(name, entry[_DIGEST_SIZE:]):
            return entry[_DIGEST_SIZE:]
    content = compile_()
    with suppress(OSError):
        _write_atomically(path, _sealed(name, content))
    return content


@cache
def sources_digest() -> str:
    sources = sorted(Path(quantplan_kernels.__file__).parent.rglob("*.py"))
    return sha256(b"\0".join(source.read_bytes() for source in sources)).hexdigest()


@cache
def versions(packages: tuple[str, ...]) -> dict[str, str]:
    """The version of each package that is installed."""
    found = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def _sealed(name: str, content: bytes) -> bytes:
    return sha256(name.encode() + content).digest() + content


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)

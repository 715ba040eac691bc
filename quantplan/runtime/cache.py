"""Compiled kernels, kept in memory and on disk."""

import os
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

import quantplan_kernels
from quantplan.runtime.errors import QuantPlanError, UnsupportedError
from quantplan.runtime.float_mode import in_default_mode
from quantplan.runtime.forking import lock_that_forks_wait_for

T = TypeVar("T")
_DIGEST_SIZE = sha256().digest_size
_CODE_SETTINGS = "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX", "BOUNDSCHECK", "DEBUGINFO", "CUDA_DEBUGINFO"
_NO_CODE_SETTINGS = "NUMBA_DISABLE_JIT", "NUMBA_ENABLE_CUDASIM"

_loaded: dict[Hashable, Any] = {}
_loading = lock_that_forks_wait_for()  # a child must not inherit a compiler that another thread is halfway through
_filling: ContextVar[Path | None] = ContextVar("filling", default=None)


def directory() -> Path:
    return _filling.get() or Path(os.environ.get("QUANTPLAN_CACHE_DIR") or user_cache_path("quantplan")).expanduser()


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Use that folder, and raise if an entry cannot be written to it."""
    token = _filling.set(folder)
    try:
        yield
    finally:
        _filling.reset(token)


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
    settings = [os.environ.get(f"NUMBA_{name}") for name in _CODE_SETTINGS]
    name = sha256(repr((key, sources_digest(), versions(tools), settings)).encode()).hexdigest()
    path = directory() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if entry == _sealed(name, entry[_DIGEST_SIZE:]):
            return entry[_DIGEST_SIZE:]
    content = _compiled(compile_, tools)
    try:
        _write_atomically(path, _sealed(name, content))
    except OSError as error:
        if _filling.get():
            raise UnsupportedError(f"the cache in {path.parent} cannot be written: {error}") from error
    return content


@in_default_mode
def _compiled(compile_: Callable[[], bytes], tools: tuple[str, ...]) -> bytes:
    try:
        return compile_()
    except QuantPlanError:
        raise
    except Exception as error:
        if settings := [name for name in _NO_CODE_SETTINGS if os.environ.get(name, "0") not in ("", "0")]:
            raise UnsupportedError(f"numba compiles no kernel while {settings[0]} is set: unset it") from error
        installed = ", ".join(f"{name} {version}" for name, version in versions(tools).items())
        raise UnsupportedError(
            f"a kernel failed to compile with {installed}. If these do not belong together, install quantplan again "
            f"with its extras, after torch. The compiler said:\n{type(error).__name__}: {error}"
        ) from error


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

"""The files of `llama-imatrix`, which hold sums of each input feature's squares: GGUF, or its older `imatrix.dat`."""

import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from quantplan.interop.gguf_files import GgufModel
from quantplan.runtime.errors import InvalidProblemError

Array: TypeAlias = np.ndarray[Any, Any]
_Entry: TypeAlias = tuple[str, Array, Array]  # a tensor's name, its sums, and how many terms those have

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read_importance(path: Path, model: GgufModel) -> dict[str, Array]:
    """For each tensor that the file knows, a row of mean squares for each of its matrices."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    found = {}
    for name, sums, counts in _gguf_entries(path) if is_gguf else _dat_entries(path):
        if name not in model.tensors:
            raise InvalidProblemError(f"{path}: {name} is no tensor of {model.paths[0]}")
        matrices, width = prod(model.tensors[name].shape[:-2]), model.tensors[name].shape[-1]
        if sums.size != matrices * width or counts.size not in (1, matrices):
            raise InvalidProblemError(
                f"{path}: {name}: expected an importance for {matrices * width} columns, got one for {sums.size}"
            )
        if not all(np.isfinite(one).all() and (one >= 0).all() for one in (sums, counts)):
            raise InvalidProblemError(f"{path}: {name}: expected an importance that is finite and not negative")
        counts = counts[:, None]
        found[name] = np.where(counts > 0, sums.reshape(matrices, width) / np.maximum(counts, 1), np.float32(1))
    if not found:
        raise InvalidProblemError(f"{path}: expected a file of llama-imatrix, got one with no tensor's sums")
    return found


def _gguf_entries(path: Path) -> Iterator[_Entry]:
    stored = GgufModel(str(path)).tensors
    for name in (key.removesuffix(_SUMS) for key in stored if key.endswith(_SUMS)):
        if name + _COUNTS not in stored or {stored[name + end].kind for end in (_SUMS, _COUNTS)} != {"F32"}:
            raise InvalidProblemError(f"{path}: {name}: expected its sums and its counts in F32")
        yield name, stored[name + _SUMS].read().view(np.float32), stored[name + _COUNTS].read().view(np.float32)


def _dat_entries(path: Path) -> Iterator[_Entry]:
    """The number of entries, and then for each: its name's length, its name, its calls, its number of sums, its sums.

    All of those numbers but the sums are i32. With no calls, the sums are means already.
    """
    try:
        data, at = np.memmap(path, mode="r").data, 4
        for _ in range(*struct.unpack_from("<I", data)):
            (length,) = struct.unpack_from("<I", data, at)
            name, calls, size = struct.unpack_from(f"<{length}siI", data, at + 4)
            sums = np.frombuffer(data, "<f4", size, at + 12 + length)
            at += 12 + length + sums.nbytes
            yield name.decode(), sums, np.array([max(calls, 1)], np.float32)
    except (ValueError, struct.error):
        raise InvalidProblemError(f"{path}: expected a whole file of llama-imatrix, in GGUF or as a .dat") from None

"""The GGUF files of `llama-imatrix`, which hold sums of each input feature's squares."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from quantplan.interop.gguf_files import GgufModel
from quantplan.runtime.errors import InvalidProblemError

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read_importance(path: Path, model: GgufModel) -> dict[str, np.ndarray[Any, Any]]:
    """For each tensor that the file knows, a row of mean squares for each of its matrices."""
    stored, found = GgufModel(str(path)).tensors, {}
    for name in (key.removesuffix(_SUMS) for key in stored if key.endswith(_SUMS)):
        if name not in model.tensors:
            raise InvalidProblemError(f"{path}: {name} is no tensor of {model.paths[0]}")
        if name + _COUNTS not in stored or {stored[name + end].kind for end in (_SUMS, _COUNTS)} != {"F32"}:
            raise InvalidProblemError(f"{path}: {name}: expected its sums and its counts in F32")
        sums, counts = (stored[name + end].read().view(np.float32) for end in (_SUMS, _COUNTS))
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
        raise InvalidProblemError(f"{path}: expected a file of llama-imatrix, got one with no tensor named *{_SUMS}")
    return found

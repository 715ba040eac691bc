"""The `rope_parameters` that a file's metadata and its tensors of frequency factors stand for."""

from math import isclose, log, pi
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.gguf.metadata import Metadata
from quantplan.runtime.errors import InvalidProblemError


def rope_parameters(file: Metadata, rotated: int, truncate: bool = True) -> dict[str, Any]:
    """`rotated` is the number of a head's features that are. `truncate` is the architecture's default for YaRN."""
    theta, context = file.real("rope.freq_base", 10000), file.size("context_length")
    kind = file.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor, former = file.real("rope.scaling.factor", 0), file.real("rope.scale_linear", 0)
    factor = 1.0 if kind == "none" else factor or former or 1.0
    gain = file.real("rope.scaling.attn_factor", 1)
    original = file.size("rope.scaling.original_context_length", 0) or context
    rope: dict[str, Any]
    if kind == "yarn":
        rope = _yarn(file, factor, gain, truncate) | {"original_max_position_embeddings": original}
    elif kind == "longrope" or "rope_factors_long.weight" in file.tensors:
        short, long = (divisors(file, f"rope_factors_{one}.weight", rotated) * factor for one in ("short", "long"))
        rope = _longrope(short, long, gain, original, context)
    elif "rope_freqs.weight" in file.tensors:
        each = divisors(file, "rope_freqs.weight", rotated) * factor
        rope = (gain == 1 and _llama3(each, theta)) or _longrope(each, each, gain, context, context)
    elif gain != 1:
        each = torch.full([rotated // 2], factor)
        rope = _longrope(each, each, gain, context, context)
    else:
        rope = {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    return rope | {"rope_theta": theta}


def divisors(file: Metadata, key: str, rotated: int) -> Tensor:
    """Take out of the file's tensors one that has a divisor for each frequency."""
    if (view := file.tensors.pop(key, None)) is None:
        raise InvalidProblemError(f"{key}: expected this tensor, got none")
    if view.shape != (rotated // 2,):
        raise InvalidProblemError(f"{key}: expected shape {(rotated // 2,)}, got {view.shape}")
    return view.values().cpu().double()


def _yarn(file: Metadata, factor: float, gain: float, truncate: bool) -> dict[str, Any]:
    """The `yarn_*` keys are the source model's own, which llama.cpp's converter copies."""
    rope: dict[str, Any] = {
        "rope_type": "yarn",
        "factor": factor,
        "beta_fast": file.real("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.real("rope.scaling.yarn_beta_slow", 1),
        "truncate": bool(file.choice("rope.scaling.yarn_truncate", truncate, not truncate)),
    }
    usual = 1 + 0.1 * log(max(factor, 1))
    given = file.real("rope.scaling.yarn_attn_factor", usual)
    if isclose(given * usual, 1, rel_tol=1e-6):  # vLLM's `attn_factor` has the same key, and here cancels the usual one
        given = 1.0
    return rope if given * gain == usual else rope | {"attention_factor": given * gain}


def _llama3(each: Tensor, theta: float) -> dict[str, Any] | None:
    """The divisors of Llama 3 get their name back, which compiles better."""
    factor, low, high, trained = float(each.max()), 1.0, 4.0, 8192
    turns = trained / (2 * pi) * theta ** -(torch.arange(len(each), dtype=torch.float64) / len(each))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(each, 1 / (kept + (1 - kept) / factor), rtol=1e-5):
        return None
    fields: dict[str, Any] = {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
    return fields | {"factor": factor, "original_max_position_embeddings": trained}


def _longrope(short: Tensor, long: Tensor, gain: float, original: int, context: int) -> dict[str, Any]:
    """This is transformers' one type that can have any divisors, and any gain on the sines and cosines."""
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": context / original,
        "attention_factor": gain,
        "original_max_position_embeddings": original,
    }

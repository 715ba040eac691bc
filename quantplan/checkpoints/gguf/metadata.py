"""The `config.json` that a GGUF file's metadata stands for."""

from collections.abc import Callable, Mapping
from math import pi
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.gguf.architectures import ARCHITECTURES, Architecture
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
ROPE_FACTORS = "rope_freqs.weight"


def architecture_of(metadata: Mapping[str, Any]) -> Architecture:
    if (name := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise UnsupportedError(f"general.architecture: expected one of {', '.join(ARCHITECTURES)}, got {name!r}")
    record = ARCHITECTURES[name]
    return record.with_experts if record.with_experts and metadata.get(f"{name}.expert_count") else record


def config_of(
    metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], Tensor]
) -> dict[str, Any]:
    """`shapes` has every tensor of every part of the file."""
    record, architecture = architecture_of(metadata), metadata["general.architecture"]

    def value(key: str, default: Any = None) -> Any:
        if (found := metadata.get(f"{architecture}.{key}", default)) is None:
            raise InvalidProblemError(f"{architecture}.{key}: expected this in the metadata, got none")
        if not isinstance(found, str if key.endswith("type") else int | float):
            raise UnsupportedError(f"{architecture}.{key}: expected one value for all layers, got {found!r}")
        return found

    if "token_embd.weight" not in shapes:
        raise InvalidProblemError("token_embd.weight: expected this tensor, got none")
    fields = {name: value(key) for name, key in record.sizes.items()}
    heads = fields["num_attention_heads"]
    head_dim = value("attention.key_length", fields["hidden_size"] // max(heads, 1))
    if (rotated := value("rope.dimension_count", head_dim)) != head_dim:
        raise UnsupportedError(f"{architecture}.rope.dimension_count: expected a head's {head_dim}, got {rotated}")
    fields |= {name: metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _TOKENS.items()}
    fields |= {
        "head_dim": head_dim,
        "num_key_value_heads": value("attention.head_count_kv", heads),
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "rope_parameters": _rope(value, read(ROPE_FACTORS) if ROPE_FACTORS in shapes else None),
    }
    if fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"] |= record.yarn
    biases = {name: key in shapes for name, key in record.biases.items()}
    return {"model_type": record.model_type, **fields, **biases, **record.constants}


def _rope(value: Callable[..., Any], factors: Tensor | None) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(value("rope.freq_base", 10000))}
    kind = value("rope.scaling.type", "linear" if value("rope.scaling.factor", 1) != 1 else "none")
    if kind not in ("none", "linear", "yarn") or (kind != "none" and factors is not None):
        raise UnsupportedError(f"rope.scaling.type: expected none, linear or yarn, or else {ROPE_FACTORS}, got {kind}")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": float(value("rope.scaling.factor"))}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = value("rope.scaling.original_context_length")
    if factors is not None:
        rope |= _divided_by(factors.double().cpu(), rope["rope_theta"], value("context_length"))  # type: ignore[arg-type]
    return rope


def _divided_by(factors: Tensor, theta: float, context: int) -> dict[str, Any]:
    """A file has only a divisor for each frequency. Those of Llama 3 get their name back, which compiles better."""
    factor, low, high, trained = float(factors.max()), 1.0, 4.0, 8192
    turns = trained / (2 * pi) * theta ** -(torch.arange(len(factors), dtype=torch.float64) / len(factors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if torch.allclose(factors, 1 / (kept + (1 - kept) / factor), rtol=1e-5):
        fields: dict[str, Any] = {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
        return fields | {"factor": factor, "original_max_position_embeddings": trained}
    fields = dict.fromkeys(["short_factor", "long_factor"], factors.tolist())
    fields |= dict.fromkeys(["factor", "attention_factor"], 1.0)
    return fields | {"rope_type": "longrope", "original_max_position_embeddings": context}

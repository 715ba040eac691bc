"""Adapters that were made for a language model alone, and are given to the whole model with its towers."""

from typing import Any

from torch import nn

from quantplan.runtime.errors import InvalidProblemError
from quantplan.transformers.naming import some


def refuse_text_adapters(model: Any) -> None:
    """They name modules under `model.layers`, which it lacks. PEFT would warn, and leave the model as it is."""
    if hasattr(getattr(model, "model", None), "language_model"):
        model.register_load_state_dict_pre_hook(_refuse)


def _refuse(model: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    if strays := [key for key in state if key.startswith((f"{prefix}model.layers.", f"{prefix}model.embed_tokens."))]:
        raise InvalidProblemError(
            f"{some(strays)}: expected names for a {type(model).__name__}, got those of its language model alone: "
            f"replace their start, {prefix}model., by {prefix}model.language_model."
        )

"""Adapters that were made for a language model alone, and are given to the whole model with its towers."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.integrations.methods import OwnMethod
from quantplan.transformers.naming import some


def refuse_text_adapters(model: Any) -> None:
    """They name modules under `model.layers`, which it lacks. PEFT would warn, and leave the model as it is."""
    if hasattr(getattr(model, "model", None), "language_model"):
        model.register_load_state_dict_pre_hook(_refuse)
        model.load_adapter = OwnMethod(_load_adapter, model)


def _load_adapter(model: Any, *args: Any, **keywords: Any) -> Any:
    """transformers' own way to load one goes past the hook."""
    before = {*getattr(model, "peft_config", ())}
    report = type(model).load_adapter(model, *args, **keywords)
    try:
        _refuse(model, getattr(report, "unexpected_keys", ()), "")
    except InvalidProblemError:
        model.delete_adapter([*model.peft_config.keys() - before])
        raise
    return report


def _refuse(model: nn.Module, keys: Iterable[str], prefix: str, *others: Any) -> None:
    if strays := [key for key in keys if key.startswith((f"{prefix}model.layers.", f"{prefix}model.embed_tokens."))]:
        raise InvalidProblemError(
            f"{some(strays)}: expected names for a {type(model).__name__}, got those of its language model alone: "
            "in the names of its tensors, put language_model. before layers. and embed_tokens."
        )

"""Which of a dense model's modules a `QuantplanConfig` packs."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from quantplan.runtime.errors import InvalidProblemError
from quantplan.transformers.architectures import WRITTEN_TO
from quantplan.transformers.config import QuantplanConfig
from quantplan.transformers.experts import is_mixture
from quantplan.transformers.layers import is_matrix

_ROUTERS = "gate", "router", "shared_expert_gate"
_HEAD = re.compile(r"^(\w+_)?(heads?|classifier|qa_outputs|score)(\.|$)|(^|\.)pooler(\.|$)")
_TOWER = re.compile(r"(^|[._])(vision|visual|image|video|audio|multi_?modal|projector|connector)([._]|$)")


def chosen_modules(model: Any, config: QuantplanConfig) -> dict[str, Any]:
    found = {name: one for name, one in model.named_modules() if is_matrix(one) or is_mixture(one)}
    found = {name: one for name, one in found.items() if not is_written_to(model, name)}
    body, head = _body(model), model.get_output_embeddings()
    usual = {
        name
        for name, one in found.items()
        if one in body and one is not head and not isinstance(one, nn.Embedding) and not _routes(model, name)
    }
    usual -= {name for name in usual for part in model._keep_in_fp32_modules or () if f".{part}." in f".{name}."}
    names = usual | _matching("include", config.include, found)
    names -= _matching("skip", config.skip, dict(model.named_modules()))
    if not names:
        raise InvalidProblemError(
            f"quantization_config: expected dense layers to pack in this {type(model).__name__}, got none"
        )
    return {name: one for name, one in found.items() if name in names}


def _body(model: Any) -> set[nn.Module]:
    """Return its modules but for task heads, and for a language model's towers and their projectors.

    The encoder of a model that has only that one, such as Whisper or ViT, is no tower.
    """
    config, text = model.config, model.config.get_text_config(decoder=True)
    has_towers = config.sub_configs and (model.can_generate() or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    parts = (one for one in model.modules() if isinstance(one, PreTrainedModel) and type(one.config) is type(text))
    root = next(parts, model) if has_towers and not config.is_encoder_decoder else model
    named = root.base_model.named_modules()
    others = [_HEAD, _TOWER] if has_towers and root is model else [_HEAD]
    return {one for name, one in named if not any(other.search(name) for other in others)}


def is_written_to(model: Any, name: str) -> bool:
    return name.endswith(WRITTEN_TO.get(model.config.model_type, ()))


def _routes(model: Any, name: str) -> bool:
    """A router is known by its name, its owner's name or class, or by having an output for each expert beside it."""
    path, layer = name.rpartition(".")[0], model.get_submodule(name)
    owner = model.get_submodule(path)
    counts = [one.num_experts for one in owner.children() if is_mixture(one)]
    is_named = name.rpartition(".")[2] in _ROUTERS or path.endswith(".router")
    return (
        is_named or type(owner).__name__.endswith(("Router", "Gating")) or getattr(layer, "out_features", 0) in counts
    )


def _matching(option: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """A pattern may leave out the start of a name, and a module's name stands for all that is in it."""
    matched = set()
    for pattern in patterns:
        if not (found := {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            raise InvalidProblemError(
                f"{option}: expected names of layers that can be packed, and none matches {pattern!r}"
            )
        matched |= found
    return matched

"""Which of a dense model's modules a `QuantplanConfig` packs."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from quantplan.runtime.errors import InvalidProblemError
from quantplan.transformers.config import QuantplanConfig
from quantplan.transformers.experts import is_mixture
from quantplan.transformers.layers import is_matrix

_ROUTERS = ".gate", ".router", ".shared_expert_gate"


def chosen_modules(model: Any, config: QuantplanConfig) -> dict[str, Any]:
    found = {name: one for name, one in model.named_modules() if is_matrix(one) or is_mixture(one)}
    body, head = set(model.base_model.modules()), model.get_output_embeddings()
    usual = {
        name
        for name, one in found.items()
        if one in body and one is not head and not isinstance(one, nn.Embedding) and not name.endswith(_ROUTERS)
    }
    names = usual | _matching("include", config.include, found)
    names -= _matching("skip", config.skip, dict(model.named_modules()))
    return {name: one for name, one in found.items() if name in names}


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

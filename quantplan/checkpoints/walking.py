"""Walking a checkpoint a module at a time, by its keys alone, for an engine that has no model of transformers."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.experts import Stacks
from quantplan.checkpoints.native import Native
from quantplan.torch import PackedExperts, PackedLinear

# The first that matches splits a tensor's name into its module's name and an end.
_SPLITS = [re.compile(one) for one in (r"(.*\.experts)\.(.*)", r"(.*)\.(weight\..*)", r"(.*)\.(.*)", r"()(.*)")]
_OF_A_WEIGHT = re.compile(r"(.*\.)?(q?weight|weight_(packed|scale).*|weight\..*|.*_proj(_blocks|_scales?)?)")
_OF_AN_EMBEDDING = ".layer"  # where a `PackedEmbedding` has its tensors


class StoredModule(NamedTuple):
    """A module's tensors. All of a layer's routed experts are one module."""

    checkpoint: Checkpoint
    name: str  # as in `Checkpoint.names`
    keys: dict[str, str]  # by the ends of their names
    model_name: str  # in a model of transformers, which may have renamed it

    @property
    def is_experts(self) -> bool:
        return self.name.endswith(".experts")

    @property
    def is_packed(self) -> bool:
        """A dense module may have any tensor beside its weight, such as a router's correction."""
        weights = {end: key for end, key in self.keys.items() if _OF_A_WEIGHT.fullmatch(end)}
        return bool(weights) and self.checkpoint.is_packed(weights)

    def layer(self) -> PackedLinear:
        return self.checkpoint.layer(self._prefix, self.model_name)

    def stacks(self, experts: int) -> tuple[Stacks, str | None]:
        """Return packed experts, and the order of `gate_up`'s rows if the checkpoint tells it."""
        if (scheme := _native_scheme(self.checkpoint)) is None:
            return self.checkpoint.stacks(self.keys, self.model_name, experts), None
        parts = sorted({end.partition(".")[0] for end in self.keys})
        stacks = {part: self.checkpoint.layer(f"{self._prefix}{part}.", f"{self.model_name}.{part}") for part in parts}
        own = (one for one in scheme.layers if one.type == PackedExperts.__name__ and self.model_name in one.names)
        return stacks, next((entry.settings.get("gate") for entry in own), None)

    @property
    def _prefix(self) -> str:
        end, key = next(iter(self.keys.items()))
        return key.removesuffix(end)


def stored_modules(checkpoint: Checkpoint, rename: Callable[[str], str] = str) -> list[StoredModule]:
    """Return them in the order of the files. `rename` gives a tensor the name that a model of transformers has."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    is_native = _native_scheme(checkpoint) is not None
    for key, name in checkpoint.names.items():
        owner, end = next(match for split in _SPLITS if (match := split.fullmatch(name))).groups()
        found[owner][end] = key
    for owner in [one for one in found if is_native and one.endswith(_OF_AN_EMBEDDING)]:
        found[owner.removesuffix(_OF_AN_EMBEDDING)] = found.pop(owner)
    return [StoredModule(checkpoint, name, keys, rename(f"{name}.").removesuffix(".")) for name, keys in found.items()]


def _native_scheme(checkpoint: Any) -> Native | None:
    scheme = getattr(checkpoint, "scheme", None)
    return scheme if isinstance(scheme, Native) else None

"""A file's metadata, of which every key that can change the model's results is either obeyed or refused."""

from math import isfinite
from typing import Any

from quantplan.checkpoints.gguf.views import Views
from quantplan.interop.gguf_files import GgufModel
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

# Besides those under the architecture's name, these are the keys that llama.cpp computes with.
_FAMILIES = "prism.", "adapter.", "xielu.", "lilicorr."
# These need not be read. They are sizes that the tensors' shapes repeat, or else have no bearing on the logits.
_HARMLESS = {
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.layer_norm_epsilon",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
}
_TOWERS = "vision.", "audio.", "mm."  # nor need these, which some files keep of a model whose towers they lack
# Nor need these, if they have a value that turns their feature off.
_NEUTRAL: dict[str, list[Any]] = {
    "attention.causal": [True],
    "attention.sliding_window": [0],
    "expert_count": [0],
    "expert_used_count": [0],
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "rope.dimension_sections": [[0, 0, 0, 0]],
    "rope.scaling.yarn_ext_factor": [1],
}


class Metadata:
    """It remembers which keys have been read. They are given without the architecture's name.

    A key with no default is required. A number must be positive, or may be 0 if that is its default.
    """

    def __init__(self, model: GgufModel, tensors: Views) -> None:
        self.tensors, self._model, self._prefix = tensors, model, f"{model.architecture}."
        self._unread = {key for key in model.fields if key.startswith((self._prefix, *_FAMILIES))}
        self.blocks = self.size("block_count")
        self.layers = self.blocks - self.size("nextn_predict_layers", 0)  # the rest only draft tokens
        if self.layers < 1:
            raise self.refusal("nextn_predict_layers", f"fewer than the {self.blocks} blocks")

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(self._prefix + key)
        return self._model.value(self._prefix + key, default)

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._number(key, default, int))

    def real(self, key: str, default: float | None = None) -> float:
        return float(self._number(key, default, int, float))

    def choice(self, key: str, default: Any, *others: Any) -> Any:
        """Return a value that must be one of these."""
        if (found := self.get(key, default)) not in (default, *others):
            raise self.refusal(key, " or ".join(map(repr, (default, *others))))
        return found

    def for_each_layer(self, key: str, default: int | None = None) -> list[int]:
        """Return counts or flags, of which the file may have one for all layers."""
        if not isinstance(found := self.get(key, default), list):
            return [self.size(key, default)] * self.layers
        if len(found) != self.blocks or not all(isinstance(one, int) and one >= 0 for one in found):
            raise self.refusal(key, f"a count or a flag for each of {self.blocks} blocks")
        return found[: self.layers]

    def refusal(self, key: str, expected: str) -> UnsupportedError:
        return UnsupportedError(f"{self._prefix}{key}: expected {expected}, got {self.get(key, 'none')!r}")

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            own, found = key.removeprefix(self._prefix), self._model.value(key)
            if own not in _HARMLESS and not own.startswith(_TOWERS) and found not in _NEUTRAL.get(own, ()):
                raise UnsupportedError(
                    f"{key}: this may change the model's results, and quantplan cannot obey it: got {found!r:.80}"
                )

    def _number(self, key: str, default: float | None, *types: type) -> Any:
        if (found := self.get(key, default)) is None:
            raise InvalidProblemError(f"{self._prefix}{key}: expected this in the metadata, got none")
        if isinstance(found, list):
            if not found or any(one != found[0] for one in found):
                raise self.refusal(key, "one value for all layers")
            found = found[0]
        if type(found) not in types or not isfinite(found) or found < 0 or (found == 0 and default != 0):
            raise self.refusal(key, "a positive number" if float in types else "a positive integer")
        return found

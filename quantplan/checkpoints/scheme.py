"""What a checkpoint's `quantization_config` becomes: a `Scheme`, which reads its layers.

A scheme is strict by being one. A key that is neither a field nor `harmless` is refused by name, and so is a tensor of
a layer that `Scheme.layer` did not take.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, ClassVar, NamedTuple, final

from pydantic import BaseModel, PrivateAttr, model_validator
from torch import Tensor

from quantplan import checkpoints
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.stored import Stored, reading
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedLinear

_SCHEMES: dict[str, type["Scheme"]] = {}


class Settings(BaseModel):
    """An object in a config. It may have other keys than its fields only if they are `harmless` or empty."""

    harmless: ClassVar[str] = ""  # keys that change no result, with spaces between them. Those of its bases count too

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = {*cls.model_fields, *(key for base in cls.__mro__ for key in vars(base).get("harmless", "").split())}
        for key, value in given.items() if isinstance(given, Mapping) else ():
            if key not in known and value not in (None, [], {}):
                raise UnsupportedError(f"{key}: expected no such key, as quantplan does not apply it, got {value!r}")
        return given


class Rewritten(NamedTuple):
    """A dense tensor that is computed from the stored tensors `keys`, and takes their place."""

    keys: list[str]
    compute: Callable[[], Tensor]


class Scheme(Settings):
    """A subclass has the config's keys as its fields. It is found by being in a module of this package."""

    method: ClassVar[str]  # its `quant_method`
    # Who wrote it, and which layers are dense, which their tensors tell.
    harmless = """
        quant_method provider producer autoround_version transformers_version dequantize lm_head ignore ignored_layers
        modules_to_convert modules_to_not_convert
    """
    kv_cache_scheme: Any = None
    _unused: set[str] = PrivateAttr(default_factory=set)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _SCHEMES.update({cls.method: cls} if "method" in vars(cls) else {})

    @abstractmethod
    def layer(self, stored: Stored, name: str) -> PackedLinear:
        """Make a layer from its tensors. The model has it as `name`."""

    @final
    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> PackedLinear:
        """Read the layer whose keys start with `prefix`. The model has it as `name`."""
        with reading(tensors, prefix) as stored:
            layer = self.layer(stored, name)
        self._unused |= stored.unused
        return layer

    @property
    def unused(self) -> set[str]:
        """The keys and tensors, of the layers read so far, by which another engine would quantize more than we do."""
        return self._unused | ({"kv_cache_scheme"} if self.kv_cache_scheme else set())

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        """Return the settings that a checkpoint has elsewhere than in the `quantization_config` of its `config`."""
        return None

    def file_stems(self) -> list[str]:
        """Return the names that its safetensors may have besides `model`."""
        return []

    def name_of(self, key: str) -> str:
        """Return what transformers calls a tensor."""
        return key

    def rewritten(self, tensors: Mapping[str, Tensor]) -> dict[str, Rewritten]:
        """Return, by their keys, the tensors that a model can hold only in another form than they are stored in."""
        return {}


def schemes() -> dict[str, type[Scheme]]:
    for module in iter_modules(checkpoints.__path__, f"{checkpoints.__name__}."):
        import_module(module.name)
    return dict(sorted(_SCHEMES.items()))


def scheme_of(config: Mapping[str, Any]) -> Scheme:
    expect("quant_method", method := str(config.get("quant_method")).lower(), *schemes())
    return schemes()[method].model_validate(config)


def find_scheme(config: Mapping[str, Any], repository: Repository) -> Scheme | None:
    """`config` is the model's. What its `quantization_config` says counts before what a scheme finds elsewhere."""
    own = config.get("quantization_config") or {}
    if not isinstance(own, dict):
        raise InvalidProblemError(f"expected an object, got {own!r}")
    for method, kind in schemes().items():
        if str(own.get("quant_method", method)).lower() == method and (found := kind.find(config, repository)):
            return scheme_of({"quant_method": method, **found, **own})
    return scheme_of(own) if own else None


def expect(name: str, value: Any, *known: Any) -> None:
    if value not in known:
        raise UnsupportedError(f"{name}: expected {' or '.join(map(str, known))}, got {value!r}")


def matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise InvalidProblemError(f"expected a regular expression, got {pattern!r}: {error}") from None

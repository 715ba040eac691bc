"""What a checkpoint's `quantization_config` becomes: a `Scheme`, which reads its layers."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, ClassVar

from pydantic import BaseModel
from torch import Tensor

from quantplan import checkpoints
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedLinear


class Scheme(BaseModel):
    """A subclass has the config's keys as its fields. It is found by being in a module of this package."""

    method: ClassVar[str]  # its `quant_method`

    @abstractmethod
    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> PackedLinear:
        """Read the layer whose keys start with `prefix`. The model has it as `name`."""


def scheme_of(config: Mapping[str, Any]) -> Scheme:
    for module in iter_modules(checkpoints.__path__, f"{checkpoints.__name__}."):
        import_module(module.name)
    schemes: dict[str, Any] = {scheme.method: scheme for scheme in Scheme.__subclasses__()}
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")  # its early configs name no method
    method = "bitsandbytes" if is_bitsandbytes else str(config.get("quant_method")).lower()
    expect("quant_method", method, *sorted(schemes))
    scheme: Scheme = schemes[method].model_validate(config)
    return scheme


def expect(name: str, value: Any, *known: Any) -> None:
    if value not in known:
        raise UnsupportedError(f"{name}: expected {' or '.join(map(str, known))}, got {value!r}")


def matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise InvalidProblemError(f"expected a regular expression, got {pattern!r}: {error}") from None

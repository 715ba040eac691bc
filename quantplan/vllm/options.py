"""What `--additional-config '{"quantplan": {...}}'` may hold."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator
from torch import nn

from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedLinear
from quantplan.torch.formats import encoder
from quantplan.vllm.engine import METHOD


class Options(BaseModel):
    """`format`, `skip`, `include` and any other fields are the keywords of `QuantplanConfig`.

    `activations` and `min_tokens` are for `quantize_activations`.
    """

    model_config = ConfigDict(extra="allow")

    format: str | None = None
    skip: Sequence[str] = ()
    include: Sequence[str] = ()
    gguf_file: str | None = None
    activations: Literal["s8", "fp8e4m3"] | None = None
    min_tokens: NonNegativeInt | None = None

    @classmethod
    def of(cls, additional_config: Any) -> Self:
        with blaming(f"additional_config.{METHOD}"):
            if not isinstance(additional_config, dict):
                raise InvalidProblemError(f"expected it in a dict, got a {type(additional_config).__name__}")
            options = cls.model_validate(additional_config.get(METHOD, {}))
            if options.min_tokens is not None and options.activations is None:
                raise InvalidProblemError("min_tokens: expected it only with activations")
            if options.format is not None:
                options.encoder()
            elif stray := [*(options.model_extra or {}), *({"skip", "include"} & options.model_fields_set)]:
                raise InvalidProblemError(f"{stray[0]}: expected no such option, or else a format for it to be of")
        return options

    @field_validator("skip", "include", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def encoder(self) -> Callable[[nn.Linear], PackedLinear]:
        return encoder(str(self.format), **self.model_extra or {})

    def packs(self, names: Sequence[str], usually: bool) -> bool:
        """Tell whether dense weights with these names are quantized. Heads, embeddings and routers usually are not."""
        is_chosen = usually or any(_matches(pattern, names) for pattern in self.include)
        return self.format is not None and is_chosen and not any(_matches(pattern, names) for pattern in self.skip)

    def refuse_unmatched(self, names: Sequence[str]) -> None:
        for option, patterns in ("include", self.include), ("skip", self.skip):
            for pattern in patterns:
                if not _matches(pattern, names):
                    raise InvalidProblemError(
                        f"{option}: expected names of vLLM's layers, and none matches {pattern!r}"
                    )


def _matches(pattern: str, names: Sequence[str]) -> bool:
    """A pattern may leave out the start of a name, and a module's name stands for all that is in it."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)

"""Taking a layer's tensors out of a checkpoint, with errors that name them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from pydantic import ValidationError
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

FLOATS = torch.float16, torch.bfloat16, torch.float32


class Stored(NamedTuple):
    """The tensors whose names start with `prefix`."""

    tensors: Mapping[str, Tensor]
    prefix: str

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str, shape: tuple[int | None, ...], *dtypes: torch.dtype) -> Tensor:
        """An extent that is `None` may be any. If all are given, axes of extent 1 are ignored."""
        if not self.has(name):
            raise InvalidProblemError(f"{self.prefix}{name}: expected this tensor, got none")
        tensor = self.tensors[self.prefix + name].detach()
        if tensor.dtype not in dtypes:
            raise InvalidProblemError(
                f"{self.prefix}{name}: expected {' or '.join(map(str, dtypes))}, got {tensor.dtype}"
            )
        if tensor.squeeze().shape == tuple(one for one in shape if one != 1):
            return tensor.reshape([one or 0 for one in shape])
        if tensor.dim() != len(shape) or any(
            one not in (None, got) for one, got in zip(shape, tensor.shape, strict=True)
        ):
            expected = str(tuple(shape)).replace("None", "any")
            raise InvalidProblemError(f"{self.prefix}{name}: expected shape {expected}, got {tuple(tensor.shape)}")
        return tensor

    def bias(self, rows: int) -> Tensor | None:
        return self.take("bias", (rows,), *FLOATS) if self.has("bias") else None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """An error from within names this layer or file, unless it already does."""

    def named(message: str) -> str:
        return message if message.startswith(name) else f"{name.removesuffix('.')}: {message}"

    try:
        yield
    except (InvalidProblemError, UnsupportedError) as error:
        raise type(error)(named(str(error))) from None
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}".removeprefix(": ") for one in error.errors())
        raise InvalidProblemError(named("; ".join(causes))) from None

"""Taking a layer's tensors out of a checkpoint, with errors that name them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from pydantic import ValidationError
from torch import Tensor

from quantplan.checkpoints.shards import Shards
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

FLOATS = torch.float16, torch.bfloat16, torch.float32
# For an engine that quantizes attention or its cache of keys and values.
CACHE_SCALE = re.compile(r"(^|\.)(([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.(output_scale|[kv]_bias))$")


class Stored:
    """The tensors whose names start with `prefix`. It remembers which have been taken."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix
        self.taken: set[str] = set()
        self.unused: set[str] = set()  # keys and tensors by which another engine would quantize the layer's input

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def any(self, name: str) -> Tensor:
        """Take a tensor, whatever its shape and type."""
        if not self.has(name):
            raise InvalidProblemError(f"{self.prefix}{name}: expected this tensor, got none")
        self.taken.add(name)
        return self.tensors[self.prefix + name].detach()

    def take(self, name: str, shape: tuple[int | None, ...], *dtypes: torch.dtype) -> Tensor:
        """An extent that is `None` may be any. If all are given, axes of extent 1 are ignored."""
        tensor = self.any(name)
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

    def expect(self, name: str, values: Tensor | float, why: str) -> None:
        """Take a tensor that need not be there, and that changes nothing if it has these values."""
        if not self.has(name):
            return
        got, expected = self.any(name).cpu().double().flatten(), torch.as_tensor(values).double().flatten()
        if len(expected) not in (1, len(got)) or not torch.allclose(got, expected, rtol=2**-7):  # it may be in bf16
            raise UnsupportedError(f"{self.prefix}{name}: expected {why}")

    def leave(self, *names: str) -> None:
        """Pass over any of these tensors, which quantize an input that we keep in floats, and record that."""
        self.taken.update(names)
        self.unused.update(filter(self.has, names))


@contextmanager
def reading(tensors: Mapping[str, Tensor], prefix: str) -> Iterator[Stored]:
    """Errors from within name the layer, and a tensor of it that was not taken is one."""
    with blaming(prefix):
        yield (stored := Stored(tensors, prefix))
        for key in keys_under(tensors, prefix):
            if key.removeprefix(prefix) not in stored.taken and not CACHE_SCALE.search(key):
                raise UnsupportedError(f"{key}: expected no such tensor, as quantplan would not apply it to its layer")


def keys_under(tensors: Mapping[str, Tensor], prefix: str) -> list[str]:
    return tensors.under(prefix) if isinstance(tensors, Shards) else [key for key in tensors if key.startswith(prefix)]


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

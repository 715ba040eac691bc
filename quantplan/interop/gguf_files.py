"""Reading GGUF files, in one part or several."""

import re
import struct
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from quantplan.interop.elements import ElementKind
from quantplan.runtime.errors import InvalidProblemError, QuantPlanError, UnsupportedError

FLOATS = {"F32": ElementKind.F32, "F16": ElementKind.F16, "BF16": ElementKind.BF16}

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_LONGEST_PARSED = 1024  # enough for a number for each layer
_MOST_BLOCKS = 512  # that llama.cpp runs
_OTHER_TYPES = {  # that ggml has or had, and the `gguf` package may lack
    4: "Q4_2",
    5: "Q4_3",
    **dict(enumerate(["Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8"], 31)),
    **dict(enumerate(["IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8"], 36)),
    42: "Q2_0",
    43: "F8_E4M3",
}


class StoredTensor(NamedTuple):
    path: Path
    mapped: Any  # as `gguf.GGUFReader` has it

    @property
    def kind(self) -> str:
        return str(self.mapped.tensor_type.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mapped.shape.tolist()[::-1])

    def read(self, part: int = 0, parts: int = 1) -> np.ndarray[Any, Any]:
        """A copy of its bytes, or of one of equal parts. Pages that were mapped would go on counting as memory."""
        size = int(self.mapped.n_bytes) // parts
        return np.fromfile(self.path, np.uint8, size, offset=self.mapped.data_offset + part * size)


class GgufModel:
    """Any part's `name` stands for all the parts. `find` turns a name into a path."""

    def __init__(self, name: str, find: Callable[[str], Path] = Path) -> None:
        readers = {path: _opened(path) for path in map(find, _parts(name))}
        self.paths = [*readers]
        self.fields = {key: one for key, one in readers[self.paths[0]].fields.items() if not key.startswith("GGUF.")}
        self.architecture = str(self.value("general.architecture", ""))
        self.tensors: dict[str, StoredTensor] = {}
        if (count := self.value("split.count") or 1) != len(readers):
            raise InvalidProblemError(
                f"{self.paths[0]}: expected a name that ends in -00001-of-{count!s:0>5}.gguf, as it is one part"
            )
        for number, (path, reader) in enumerate(readers.items()):
            self._add_part(number, path, reader)
        if count > 1 and (expected := self.value("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise InvalidProblemError(
                f"{self.paths[0]}: expected {expected} tensors in its {count} parts, got {len(self.tensors)}"
            )
        blocks = self.value(key := f"{self.architecture}.block_count")
        if isinstance(blocks, int) and not 0 <= blocks <= max(_MOST_BLOCKS, len(self.tensors)):
            raise InvalidProblemError(
                f"{self.paths[0]}: {key}: expected a number of blocks that {len(self.tensors)} tensors can fill, "
                f"got {blocks}"
            )

    def _add_part(self, number: int, path: Path, reader: Any) -> None:
        if (own := reader.fields.get("split.no")) and own.parts[-1].tolist() != [number]:
            raise InvalidProblemError(f"{path}: expected part {number + 1} of the model, got another, by its split.no")
        for one in reader.tensors:
            if one.name in self.tensors:
                raise InvalidProblemError(f"{path}: {one.name}: this tensor is in {self.tensors[one.name].path} too")
            self.tensors[one.name] = StoredTensor(path, one)

    def value(self, key: str, default: Any = None) -> Any:
        """Of the metadata. A long array, such as the vocabulary, is given as empty."""
        try:
            return self.fields[key].contents() if key in self.fields else default
        except UnicodeDecodeError:
            raise InvalidProblemError(f"{key}: expected UTF-8") from None

    def array(self, key: str) -> list[Any]:
        """Return the numbers of an array of any length, or its strings as bytes. One that is absent is empty."""
        if (field := self.fields.get(key)) is None:
            return []
        data = b"".join(part.tobytes() for part in field.parts[3:])  # after the key's length, the key and the type
        if field.types[0] != gguf.GGUFValueType.ARRAY or gguf.GGUFValueType.ARRAY in field.types[1:]:
            raise InvalidProblemError(f"{key}: expected an array of numbers or strings")
        (item, count), end, items = struct.unpack_from("<IQ", data), 12, []
        if item != gguf.GGUFValueType.STRING:
            return [*np.frombuffer(data[end:], _Reader.gguf_scalar_to_np[item]).tolist()] if count else []
        for _ in range(count):
            start = end + 8
            end = start + struct.unpack_from("<Q", data, end)[0]
            items.append(data[start:end])
        return items


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """It keeps a long array as one span of bytes. Parsing a vocabulary would take longer than loading the model."""

    def _get_field_parts(self, start: int, kind: int) -> Any:
        if kind != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(start, kind)
        data = memoryview(self.data)
        (item, count), end = struct.unpack_from("<IQ", data, start), start + 12
        if count <= _LONGEST_PARSED or item == gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(start, kind)
        if item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        return end - start, [self.data[start:end]], [], [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item)]

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        for field in fields:
            *_, (kind,), (offset,) = (part.tolist() for part in field.parts)
            if kind not in gguf.GGML_QUANT_SIZES:
                name = f"{_OTHER_TYPES[kind]} ({kind})" if kind in _OTHER_TYPES else kind
                raise UnsupportedError(f"{field.name}: expected a type that the gguf package knows, got type {name}")
            if offset % int(self.alignment):
                raise InvalidProblemError(
                    f"{field.name}: expected an offset that is a multiple of {self.alignment}, got {offset}"
                )
        super()._build_tensors(start, fields)
        for one, following in pairwise(sorted(self.tensors, key=lambda one: (one.data_offset, one.n_bytes))):
            if one.data_offset + one.n_bytes > following.data_offset:
                raise InvalidProblemError(f"{following.name}: expected bytes of its own, got some of {one.name}'s")


def _opened(path: Path) -> Any:
    if path.is_dir() or path.suffix == ".safetensors":
        raise InvalidProblemError(f"{path}: expected a GGUF file, such as llama.cpp's convert_hf_to_gguf.py writes")
    try:
        reader = _Reader(path, "c")
    except OSError as error:
        raise InvalidProblemError(f"{path}: {error.strerror}") from None
    except QuantPlanError as error:
        raise type(error)(f"{path}: {error}") from None
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError, struct.error) as error:
        raise InvalidProblemError(
            f"{path}: expected a whole GGUF file, got one cut short or damaged: {error}"
        ) from None
    if reader.byte_order != "I":
        raise UnsupportedError(f"{path}: expected a little-endian file")
    return reader


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(max(1, int(match[2])))]

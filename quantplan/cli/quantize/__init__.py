"""Writing a GGUF file of floats again, quantized."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from tqdm import tqdm

from quantplan.cli.quantize.encoding import Array, byte_shape, copied, encoded
from quantplan.cli.quantize.importance import read_importance
from quantplan.cli.quantize.mixtures import choose_formats, file_type, refuse_without_importance
from quantplan.interop.atomic import replacing_file
from quantplan.interop.gguf_files import FLOATS, GgufModel
from quantplan.runtime.errors import InvalidProblemError


class Written(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str
    bytes: int
    error: float  # RMS, over that of the weights


def quantize_file(
    source: Path,
    target: Path,
    choice: str,
    overrides: Sequence[tuple[re.Pattern[str], str]],
    importance_file: Path | None,
    device: str,
    calibrate: Callable[[Mapping[str, str]], dict[tuple[str, int], Array]] | None = None,
) -> list[Written]:
    """`calibrate` takes the tensors' formats, and returns the blocks of the matrices that it encodes itself."""
    model, written = GgufModel(str(source)), []
    importance = read_importance(importance_file, model) if importance_file else {}
    if target.exists() and any(map(target.samefile, [*model.paths, *filter(None, [importance_file])])):
        raise InvalidProblemError(f"{target}: expected an output that is not one of the inputs")
    formats = choose_formats(model, choice, overrides, bool(importance or calibrate))
    for name in formats:
        if (kind := model.tensors[name].kind) not in FLOATS:
            raise InvalidProblemError(f"{name}: expected {' or '.join(FLOATS)}, got {kind}: it is quantized already")
    if not calibrate:
        refuse_without_importance(formats, importance, importance_file)
    formats = {name: format for name, format in formats.items() if format != model.tensors[name].kind}
    weights = sum(prod(model.tensors[name].shape) for name in formats)
    with ExitStack() as stack:
        draft = stack.enter_context(replacing_file(target))
        ready = calibrate(formats) if calibrate else {}
        writer = stack.enter_context(closing(_Writer(draft, model, formats, file_type(choice))))
        progress = stack.enter_context(
            tqdm(desc="Quantizing", total=weights, unit=" weights", unit_scale=True, leave=False)
        )
        writer.write_header()
        for name, tensor in model.tensors.items():
            if name in formats:
                data, error = encoded(name, tensor, formats[name], importance.get(name), device, progress.update, ready)
            else:
                data, error = copied(name, tensor), 0.0
            writer.append(data)
            written.append(Written(name, tensor.shape, formats.get(name, tensor.kind), data.nbytes, error))
    return written


class _Writer(gguf.GGUFWriter):  # type: ignore[misc]
    """It starts a file with a model's metadata, whose values it copies as the bytes that they are."""

    def __init__(self, path: Path, model: GgufModel, formats: Mapping[str, str], file_type: int) -> None:
        super().__init__(path, "")
        self.data_alignment = model.value("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        for key, field in model.fields.items():
            if not key.startswith("split.") and key not in ("general.file_type", "general.quantization_version"):
                self.add_key_value(key, field, field.types[0])
        self.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.add_file_type(file_type)
        for name, tensor in model.tensors.items():
            size = prod(byte_shape(tensor.shape, formats[name])) if name in formats else int(tensor.mapped.n_bytes)
            kind = gguf.GGMLQuantizationType[formats.get(name, tensor.kind)]
            self.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)

    def write_header(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_ti_data_to_file()

    def append(self, data: np.ndarray[Any, Any]) -> None:
        """The next tensor. `write_tensor_data` goes through NumPy, whose errors do not say that the disk is full."""
        (file,) = self.fout
        self.write_padding(file, file.tell())
        file.write(data.data)
        self.write_padding(file, data.nbytes)

    def _pack_val(self, value: Any, *others: Any, **keywords: Any) -> Any:
        if isinstance(value, gguf.ReaderField):
            return b"".join(part.tobytes() for part in value.parts[2:])  # past its key
        return super()._pack_val(value, *others, **keywords)

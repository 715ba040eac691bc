"""What the commands do to whole models. This module needs torch and transformers, which the other commands do not."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantplan.cli.quantize.encoding import Array
from quantplan.cli.quantize.mixtures import MIXTURES
from quantplan.cli.text import read_tokens
from quantplan.interop.atomic import replacing_model
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedLinear
from quantplan.transformers import QuantplanConfig, experts, export, layers, load, merge
from quantplan.transformers.calibrating import calibrated, refuse_unless_dense, rounded
from quantplan.transformers.calibrating_gguf import calibrated_blocks
from quantplan.transformers.choosing import chosen_modules
from quantplan.transformers.comparing import compared
from quantplan.transformers.running import working_device
from quantplan.transformers.samples import checked, context_of, cut, tokenizer_of

_HELD_BACK = 8  # samples at most, and a tenth of a short text
_FEWEST_TOKENS = 20
_GROUP_SIZES = 128, 64, 32
_ADVICE_FOR_PYTHON = re.compile(r"(:|, or) use save_pretrained$|, unless you pass .*")


class Text(NamedTuple):
    calibration: list[Tensor]
    held_back: list[Tensor]

    @classmethod
    def read(cls, options: Namespace, model: Any, tokenizer: Any) -> "Text":
        """The calibration takes the start of the text, and the comparison what follows it."""
        length = context_of(model, options.length)
        most, most_held = options.samples * length, _HELD_BACK * length
        ids = [
            token
            for run in read_tokens(options.calibration, tokenizer, most + most_held + _FEWEST_TOKENS)
            for token in run
        ]
        if len(ids) < _FEWEST_TOKENS:
            raise InvalidProblemError(
                f"{options.calibration}: expected at least {_FEWEST_TOKENS} tokens, got {len(ids)}"
            )
        end = min(most, len(ids) - min(most_held, len(ids) // 10))
        first, second = (checked(cut(part, tokenizer, length), model) for part in (ids[:end], ids[end:]))
        return cls(first[: options.samples], second[:_HELD_BACK])


def quantize_folder(options: Namespace) -> dict[str, Any]:
    if options.format.upper() in MIXTURES.keys() - {"Q2_K", "Q6_K"}:
        raise InvalidProblemError(
            f"--format: {options.format} is a mixture for GGUF files, and llama.cpp's convert_hf_to_gguf.py makes one"
        )
    size = {"block_size" if options.format.lower() == "nf4" else "group_size": options.group_size}
    config = QuantplanConfig(
        options.format, options.skip, include=options.include, **size if options.group_size else {}
    )
    name, device = str(options.source), working_device(options.device)
    _refuse_as_output(options.target, options.source, options.calibration)
    with replacing_model(options.target) as draft:
        refuse_unless_dense(dense := load(name))
        chosen = {}
        if options.format.lower() == "w4a16" and not options.group_size:
            config.fields |= (chosen := {"group_size": _group_size_for(dense, config)})
        tokenizer = tokenizer_of(name)
        text = Text.read(options, dense, tokenizer) if options.calibration else None
        model = calibrated(dense, config, text.calibration, device) if text else rounded(dense, config)
        written = _write(model, tokenizer, draft) | chosen
    if not text:
        return written
    if device.type == "cpu":  # as `compare` does: most CPUs multiply 16-bit floats several times slower
        model, dense = (nn.Module.float(one) for one in (model, dense))  # transformers refuses to cast a packed model
    return written | _figures(model, dense, text.held_back, device)


def _group_size_for(dense: Any, config: QuantplanConfig) -> int:
    """Return the largest usual group size that divides every row, as compressed-tensors has no short groups."""
    widths = set[int]()
    for module in chosen_modules(dense, config).values():
        if experts.is_mixture(module):
            widths |= {experts.as_rows(module, getattr(module, end)).shape[-1] for end in experts.weights_of(module)}
        else:
            widths.add(layers.sizes_of(module)[1])
    return next((size for size in _GROUP_SIZES if all(width % size == 0 for width in widths)), _GROUP_SIZES[0])


class GgufCalibration:
    """It encodes the matrices of a GGUF file of floats, and then measures what was written."""

    def __init__(self, options: Namespace) -> None:
        self._options, self._device = options, working_device(options.device)
        self._dtype = torch.float32 if self._device.type == "cpu" else torch.bfloat16

    def blocks(self, formats: Mapping[str, str]) -> dict[tuple[str, int], Array]:
        source = str(self._options.source)
        self._dense = load(source, dtype=self._dtype)
        refuse_unless_dense(self._dense)
        self._text = Text.read(self._options, self._dense, tokenizer_of(source))
        found = calibrated_blocks(self._options.source, self._dense, formats, self._text.calibration, self._device)
        return {key: blocks.numpy() for key, blocks in found.items()}

    def figures(self) -> dict[str, Any]:
        model = load(self._options.target, dtype=self._dtype)
        return _figures(model, self._dense, self._text.held_back, self._device)


def compare_models(options: Namespace) -> dict[str, Any]:
    device, tokenizer = working_device(options.device), tokenizer_of(str(options.reference))
    runs = read_tokens(options.text, tokenizer, options.samples * options.length)
    dtype = torch.float32 if device.type == "cpu" else None
    model, reference = (load(name, dtype=dtype) for name in (options.model, options.reference))
    length = context_of(model, context_of(reference, options.length))
    return _figures(model, reference, [one for run in runs for one in cut(run, tokenizer, length)], device)


def merge_adapter(options: Namespace) -> dict[str, Any]:
    from peft import PeftConfig, PeftModel

    _refuse_as_output(options.target, options.source, options.adapter)
    if options.target.suffix.lower() == ".gguf":
        raise InvalidProblemError(f"{options.target}: expected the name of a folder, as that is what is written")
    with _blaming_the_adapter(options):
        PeftConfig.from_pretrained(str(options.adapter))  # to fail before the model is read
    with replacing_model(options.target) as draft:
        model, tokenizer = load(options.source), tokenizer_of(str(options.source))
        with _blaming_the_adapter(options):
            tuned = PeftModel.from_pretrained(model, str(options.adapter), torch_device="cpu")
        return _write(merge(tuned, seed=options.seed), tokenizer, draft)


@contextmanager
def _blaming_the_adapter(options: Namespace) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InvalidProblemError(f"{options.adapter}: expected an adapter for {options.source}: {cause}") from error


def _refuse_as_output(target: Path, *inputs: Path | None) -> None:
    if target.exists() and any(one and one.exists() and target.samefile(one) for one in inputs):
        raise InvalidProblemError(f"{target}: expected an output that is not one of the inputs")


def _write(model: Any, tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Write the model and its tokenizer, and return their scheme and sizes."""
    found = _write_model(model, folder)
    tokenizer.save_pretrained(folder)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    dense = sum(one.nbytes for one in model.parameters())  # packed weights are buffers
    return found | {"bytes": size, "dense_bytes": dense, "weights": model.num_parameters()}


def _write_model(model: Any, folder: Path) -> dict[str, Any]:
    """Write a packed model as compressed-tensors where that can hold it, and otherwise in our own scheme."""
    if not any(isinstance(one, PackedLinear) for one in model.modules()):
        model.save_pretrained(folder)
        return {"scheme": "dense"}
    try:
        export(model, folder)
    except UnsupportedError as error:
        model.save_pretrained(folder)
        return {"scheme": "quantplan", "reason": _ADVICE_FOR_PYTHON.sub("", str(error))}
    return {"scheme": "compressed-tensors"}


def _figures(model: Any, reference: Any, samples: list[Tensor], device: torch.device) -> dict[str, Any]:
    samples = checked(samples, model)
    return {"tokens": sum(map(len, samples)), **compared(model, reference, samples, device)._asdict()}

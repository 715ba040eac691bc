"""Checkpoints of Llama-8B's sizes, with random weights: quantizing one, and loading each kind onto the device.

The files take 21 GB at most, in the temporary folder. They are read back from the page cache.
"""

import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import gguf
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import quantplan as qp
from benchmarks.encoding import libggml
from benchmarks.model import llama
from benchmarks.rows import Options, Row, Target, verdict
from benchmarks.sizes import LLAMA_8B
from benchmarks.timing import wall_times
from quantplan.interop.gguf_files import FLOATS, GgufModel
from quantplan.runtime.threads import thread_count

_GROUP, _MIXTURE = 128, "Q4_K_M"
_SAMPLE = 8192, 4096  # weights that libggml encodes in each format, for its speed
_SCHEMES = {
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": _GROUP},
    "GPTQ in act-order": {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": True},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm"},
}


def measure(section: str, options: Options) -> Iterator[Row]:
    skeleton = llama("meta")
    for name in filter(options.wants, _SCHEMES):
        with TemporaryDirectory() as folder:
            file = _write_safetensors(skeleton, Path(folder), _SCHEMES[name], options.device)
            yield _loading(name, Path(folder), partial(load_file, file, options.device), options.device)
    if options.wants(_MIXTURE):
        with TemporaryDirectory() as folder:
            source, file = Path(folder, "f16.gguf"), Path(folder, "packed.gguf")
            _write_gguf(skeleton, source)
            yield _quantizing(source, file, options)
            yield _loading(_MIXTURE, file, partial(_read_gguf, file, options.device), options.device)


def _loading(name: str, path: Path, read: Callable[[], object], device: str) -> Row:
    from quantplan.transformers import load

    times = wall_times({"reading": read, "load": partial(load, path, device=device)}, device, rounds=3)
    ratio = times["load"] / times["reading"]
    row = {"case": f"load, {name}", "s": times["load"] / 1e6, "reading s": times["reading"] / 1e6, "of reading": ratio}
    return row | verdict([Target("2× the time of reading", ratio <= 2)])


def _quantizing(source: Path, target: Path, options: Options) -> Row:
    """The command's whole time, beside what libggml's encoders alone would take, from their speed on a sample."""
    command = sys.executable, "-m", "quantplan", "quantize", source, target, "--format", _MIXTURE
    run = partial(subprocess.run, [*command, "--device", options.device], capture_output=True, check=True)
    row, weights = {"case": f"quantize, {_MIXTURE}", "s": timeit(run, number=1)}, Counter[str]()
    if not options.ggml:
        return row | verdict([]) | {"notes": "libggml not measured: it needs --ggml"}
    for tensor in GgufModel(str(target)).tensors.values():
        weights[tensor.kind] += prod(tensor.shape)
    x, row["libggml s"] = torch.randn(_SAMPLE).numpy(), 0.0
    for format in weights.keys() - FLOATS.keys():
        encode = partial(libggml.quantize, options.ggml, qp.GgufBlockFormat(format), x, threads=thread_count())
        row["libggml s"] += timeit(encode, number=1) * weights[format] / x.size
    return row | verdict([])


def _read_gguf(file: Path, device: str) -> list[torch.Tensor]:
    return [torch.from_numpy(one.data).to(device, copy=True) for one in gguf.GGUFReader(file, "c").tensors]


def _write_safetensors(skeleton: Any, folder: Path, scheme: dict[str, Any], device: str) -> Path:
    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)

    tensors = {}
    for key, like in skeleton.state_dict().items():
        name = key.removesuffix(".weight")
        if not isinstance(skeleton.get_submodule(name), nn.Linear) or name == "lm_head":
            tensors[key] = torch.randn_like(like, device=device)
            continue
        n, k = like.shape
        planes = {"qzeros": words(k // _GROUP, n // 8), "scales": torch.rand(k // _GROUP, n, device=device).half()}
        if scheme["quant_method"] == "awq":
            planes["qweight"] = words(k, n // 8)
        else:
            columns = (torch.randperm if scheme.get("desc_act") else torch.arange)(k, dtype=torch.int32)
            planes |= {"qweight": words(k // 8, n), "g_idx": columns // _GROUP}
        tensors |= {f"{name}.{end}": plane for end, plane in planes.items()}
    type(skeleton.config)(**LLAMA_8B, dtype=skeleton.dtype, quantization_config=scheme).save_pretrained(folder)
    save_file(tensors, file := folder / "model.safetensors")
    return file


def _write_gguf(skeleton: Any, file: Path) -> None:
    config, writer = skeleton.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    normal = cache(lambda shape: torch.randn(shape).to(torch.float16 if len(shape) > 1 else torch.float32).numpy())
    for key, like in skeleton.state_dict().items():
        writer.add_tensor(names.get_name(key, (".weight",)), normal(like.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

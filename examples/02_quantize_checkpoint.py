"""Quantize every matrix of a safetensors checkpoint, and print the SKUs, the error and the bandwidth. Needs torch."""

import argparse
import json
import re
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from pydantic import ValidationError
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from safetensors import SafetensorError, safe_open

import quantplan as qp

FLOATS = {"F16", "BF16", "F32", "F64"}
CODES = {"s8": torch.int8, "u8": torch.uint8, "s4": torch.uint8, "u4": torch.uint8}
CODES |= {"fp8e4m3": torch.float8_e4m3fn, "fp8e5m2": torch.float8_e5m2}
REPEATS = 10
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{one}" for one in range(torch.cuda.device_count()))]


def shards(folder: Path) -> list[Path]:
    """Its files, and those that an index or a name such as `model-00001-of-00003.safetensors` says should be there."""
    names = {file.name for file in folder.glob("*.safetensors")}
    for numbered in [*filter(None, (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", name) for name in names))]:
        stem, count = numbered.groups()
        names |= {f"{stem}-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)}
    for index in folder.glob("*.safetensors.index.json"):
        names |= {*json.loads(index.read_text()).get("weight_map", {}).values()}
    return [folder / name for name in sorted(names)]


def matrices(checkpoint: str) -> list[tuple[Any, str]]:
    """Each float matrix's open file and name."""
    path = Path(checkpoint).expanduser()
    if not path.exists() and path.suffix != ".safetensors":
        path = Path(snapshot_download(checkpoint, allow_patterns=["*.safetensors", "*.safetensors.index.json"]))
    files = [safe_open(file, "pt") for file in (shards(path) if path.is_dir() else [path])]
    entries = [(file, name, file.get_slice(name)) for file in files for name in file.keys()]  # noqa: SIM118
    return [(file, name) for file, name, one in entries if len(one.get_shape()) == 2 and one.get_dtype() in FLOATS]


def run(desc: Any, args: Any, totals: dict[str, Counter]) -> None:
    """Select, validate and run; then time some more runs, for which the operands may be in the cache."""
    device = args.input.device
    plan = qp.select(desc, device=device)
    plan.can_implement(args)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    marks = []
    for runs in (1, REPEATS):
        for _ in range(runs):
            plan.run(args, workspace=workspace)
        torch.get_device_module(device).synchronize()
        marks.append(time.perf_counter())
    totals[plan.sku.id].update(tensors=1, bytes=plan.cost.bytes_moved, seconds=(marks[1] - marks[0]) / REPEATS)


def round_trip(
    weight: torch.Tensor, quantized: str, group_size: int | None, totals: dict[str, Counter]
) -> torch.Tensor:
    blocks = {"kind": "per_group", "group_size": group_size} if group_size is not None else {"kind": "per_token"}
    fields = {**blocks, "element": weight.dtype, "shape": weight.shape, "quantized": quantized}
    unsigned, encoding = quantized.startswith("u"), qp.QuantizeDescriptor(**fields)
    operands = qp.select(encoding, device=weight.device).operands
    scale_type = torch.promote_types(weight.dtype, torch.float32)
    scales = {"scale": weight.new_empty(operands["scale"].shape, dtype=scale_type)}
    if unsigned:
        scales["zero_point"] = torch.empty_like(scales["scale"], dtype=torch.int32)
    codes, restored = weight.new_empty(operands["output"].shape, dtype=CODES[quantized]), torch.empty_like(weight)

    fitting = qp.ComputeScaleDescriptor(**fields, mode="asymmetric" if unsigned else "symmetric")
    run(fitting, qp.ComputeScaleArgs(input=weight, **scales), totals)
    run(encoding, qp.QuantizeArgs(input=weight, **scales, output=codes), totals)
    run(qp.DequantizeDescriptor(**fields), qp.DequantizeArgs(input=codes, **scales, output=restored), totals)
    return restored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a .safetensors file, a folder of them, or a model's name on the hub")
    parser.add_argument("--quantized", default="s8", type=str.lower, choices=CODES)
    parser.add_argument("--group-size", type=int, help="weights under one scale; by default, a row")
    parser.add_argument("--device", default="cuda" if "cuda" in DEVICES else "cpu", choices=DEVICES)
    options = parser.parse_args()
    if options.group_size is not None and options.group_size < 1:
        parser.error("--group-size must be at least 1")
    try:
        found = matrices(options.checkpoint)
    except (OSError, ValueError, SafetensorError) as error:
        parser.error(f"{options.checkpoint} is not a readable checkpoint: {error}")
    if not found:
        parser.error(f"{options.checkpoint} has no safetensors file with a float matrix")

    totals, errors, weights = defaultdict(Counter), {}, 0
    for file, name in track(found, "Quantizing", console=Console(stderr=True)):
        weight = file.get_tensor(name).to(options.device)
        try:
            restored = round_trip(weight, options.quantized, options.group_size, totals)
        except (ValidationError, qp.QuantPlanError) as error:
            raise SystemExit(f"{name}: {error}") from None
        errors[name] = float((restored.float() - weight).norm() / weight.float().norm().clamp(min=1e-30))
        weights += weight.numel()

    table = Table(Column("SKU", overflow="fold"), "Tensors", "ms", "GB/s")
    for sku, total in totals.items():
        seconds = total["seconds"]
        table.add_row(sku, str(total["tensors"]), f"{seconds * 1e3:.2f}", f"{total['bytes'] / seconds / 1e9:.1f}")
    Console().print(table)
    worst, mean = max(errors, key=errors.get), sum(errors.values()) / len(errors)
    print(f"{len(errors)} matrices, {weights:,} weights, on {options.device}.")
    print(f"Relative error: {mean:.2%} on average, and at most {errors[worst]:.2%}, in {worst}.")


if __name__ == "__main__":
    main()

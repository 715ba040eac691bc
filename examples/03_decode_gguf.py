"""Decode every tensor of a GGUF file, straight from the memory-mapped file, and print the formats and the speed."""

import argparse
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from pydantic import ValidationError
from rich.console import Console
from rich.progress import track
from rich.table import Table

import quantplan as qp
from quantplan.interop.elements import TRAITS
from quantplan.reference import evaluate


def tensors_of(file: Path) -> list[gguf.ReaderTensor]:
    """A split model's parts are named like `model-00001-of-00003.gguf`, and any of them stands for them all."""
    reader = gguf.GGUFReader(file)
    field = reader.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
    if not field or (count := field.contents()) < 2:
        return reader.tensors
    if not (named := re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", file.name)):
        raise ValueError(f"it is one of {count} parts, and its name does not lead to the others")
    parts = [file.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    return [tensor for part in parts for tensor in gguf.GGUFReader(part).tensors]


def seconds(call: Callable[[], None], wait: Callable[[], None] = lambda: None) -> float:
    """The time of one call, once the file's pages and the output's are in memory."""
    call()
    wait()
    start = time.perf_counter()
    for _ in range(3):
        call()
    wait()
    return (time.perf_counter() - start) / 3


def decode(plan: qp.GgufDequantizePlan, blocks: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights, and the time that they took."""
    weights = np.empty(plan.descriptor.shape, TRAITS[plan.descriptor.element].dtype)
    if plan.device == "cpu":
        return weights, seconds(lambda: plan.run(qp.GgufDequantizeArgs(input=blocks, output=weights)))
    import torch

    output = torch.empty(weights.shape, dtype=getattr(torch, weights.dtype.name), device=plan.device)
    args = qp.GgufDequantizeArgs(input=torch.tensor(blocks, device=plan.device), output=output)
    taken = seconds(lambda: plan.run(args), lambda: torch.cuda.synchronize(plan.device))
    return output.view(torch.uint8).cpu().numpy().view(weights.dtype), taken


def summary(totals: dict[str, Any], element: str) -> Table:
    table = Table("Format", "Tensors", "Weights", "Bits each", f"ms to {element}", "GB/s")
    for format, total in totals.items():
        taken = total["seconds"]
        speed = (f"{taken * 1e3:.2f}", f"{total['moved'] / taken / 1e9:.1f}") if taken else ("not quantized", "")
        bits = 8 * total["bytes"] / max(total["weights"], 1)
        table.add_row(format, str(total["tensors"]), f"{total['weights']:,}", f"{bits:.2f}", *speed)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--element", default="bf16", choices=["f16", "bf16", "f32", "f64"])
    parser.add_argument("--device", default="cpu", help='"cuda" needs torch')
    parser.add_argument("--check", action="store_true", help="compare every tensor with the gguf package's values")
    options = parser.parse_args()
    try:
        nothing = qp.GgufDequantizeDescriptor(format="Q8_0", element="f32", shape=(0, 32))
        if qp.select(nothing, device=options.device).device.startswith("sm_"):
            parser.error(f"--device: {options.device} is an architecture, on which nothing can run")
    except qp.QuantPlanError as error:
        parser.error(str(error))
    try:
        tensors = tensors_of(options.file)
    except (OSError, ValueError, IndexError) as error:
        parser.error(f"{options.file} is not a readable GGUF file: {error}")

    totals: dict[str, Any] = defaultdict(Counter)
    checked = 0
    for tensor in track(tensors, "Decoding", console=Console(stderr=True)):
        total = totals[tensor.tensor_type.name]
        total.update(tensors=1, weights=int(tensor.n_elements), bytes=int(tensor.n_bytes))
        if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] == 1:
            continue
        try:
            shape = tuple(reversed(tensor.shape.tolist()))
            desc = qp.GgufDequantizeDescriptor(format=tensor.tensor_type, element=options.element, shape=shape)
            plan = qp.select(desc, device=options.device)
            weights, taken = decode(plan, tensor.data)
        except (ValidationError, qp.QuantPlanError) as error:
            raise SystemExit(f"{tensor.name}: {error}") from None
        total.update(seconds=taken, moved=plan.cost.bytes_moved)
        if options.check:
            if not np.array_equal(weights, evaluate(desc, input=tensor.data)["output"], equal_nan=True):
                raise SystemExit(f"{tensor.name} differs from the gguf package's values")
            checked += 1
    Console().print(summary(totals, options.element))
    if options.check:
        print(f"{checked} tensors equal the gguf package's values.")


if __name__ == "__main__":
    main()

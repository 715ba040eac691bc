"""Two processes quantize the shards of one tensor under one scale, and get the bytes that one process gets.

A symmetric scale grows with the largest magnitude, so the largest of the shards' scales is the whole tensor's. Zero
is the exception: for integer codes, a shard of zeros has the scale 1. FP8 has no such rule.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import distributed

import quantplan as qp

SHARDS = 2
CODES = {"kind": "per_tensor", "element": "bf16", "quantized": "fp8e4m3"}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{one}" for one in range(torch.cuda.device_count()))]


def whole_tensor(rows: int, device: str) -> torch.Tensor:
    """Its rows grow, so that the shards' own scales differ."""
    values = torch.randn(rows, 1024, generator=torch.Generator().manual_seed(0))
    return (values * torch.arange(1, rows + 1)[:, None]).to(device, torch.bfloat16)


def quantize_shard(shard: torch.Tensor) -> torch.Tensor:
    scale, codes = shard.new_empty((), dtype=torch.float32), torch.empty_like(shard, dtype=torch.float8_e4m3fn)
    measure = qp.select(qp.ComputeScaleDescriptor(shape=shard.shape, **CODES), device=shard.device)
    encode = qp.select(qp.QuantizeDescriptor(shape=shard.shape, **CODES), device=shard.device)
    workspace = shard.new_empty(measure.workspace_size, dtype=torch.uint8)

    measure.run(qp.ComputeScaleArgs(input=shard, scale=scale), workspace=workspace)
    print(f"Process {distributed.get_rank()} alone would take the scale {float(scale):.4f}.", flush=True)
    distributed.all_reduce(scale, distributed.ReduceOp.MAX)
    encode.run(qp.QuantizeArgs(input=shard, scale=scale, output=codes))
    return codes


def work(rank: int, meeting_place: Path, rows: int, device: str) -> None:
    distributed.init_process_group("gloo", meeting_place.as_uri(), rank=rank, world_size=SHARDS)
    whole = whole_tensor(rows, device)
    codes = quantize_shard(whole.tensor_split(SHARDS)[rank])
    gathered = [None] * SHARDS
    distributed.all_gather_object(gathered, codes.view(torch.uint8).cpu())
    distributed.destroy_process_group()
    if rank == 0:
        alone = qp.functional.dynamic_quantize(whole, **CODES)
        same = torch.equal(torch.cat(gathered), alone.codes.view(torch.uint8).cpu())
        print(f"One process takes {float(alone.scale):.4f}. The bytes are the same: {same}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4097)
    parser.add_argument("--device", default="cuda" if "cuda" in DEVICES else "cpu", choices=DEVICES)
    options = parser.parse_args()
    if options.rows < 0:
        parser.error("--rows must be at least 0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "store"), options.rows, options.device), SHARDS)


if __name__ == "__main__":
    main()

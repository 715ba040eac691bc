"""GPTQ on one matrix, in any format.

Either the scales are fixed first, or whole blocks are encoded in turn. So the features can be rounded from the most
important down, and yet be stored in their own order, with no permutation for an engine to undo.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from quantplan.calibration.codebooks import Codebook, codebook_of
from quantplan.calibration.hessian import Factor, Hessian
from quantplan.calibration.scales import Encode, searched
from quantplan.core.plan import Plan, select
from quantplan.ops.gptq import GptqArgs, GptqDescriptor
from quantplan.torch.formats.gguf import GgufFormat
from quantplan.torch.weights.packed_weight import PackedWeight

_PANEL = 128  # features for one launch; a GEMM carries the errors from one panel to the next

# GGUF's search finds a scale that suits a block's very values, and feedback would then move them. If a row has many
# small blocks, searching after the feedback gains more than feedback within each block does.
_SMALL_BLOCK, _MANY_BLOCKS = 32, 16


def gptq(weight: Tensor, hessian: Hessian, encode: Encode) -> PackedWeight:
    """Return the matrix in the format of `encode`, such that its outputs change little on the Hessian's inputs."""
    empty = encode(weight.to("meta"))
    if not _has_many_small_blocks(empty) and (codebook := codebook_of(empty.format)):
        return _by_features(weight, hessian.factor(), codebook, encode)
    return _by_blocks(weight, hessian, empty, encode)


def _has_many_small_blocks(weight: PackedWeight) -> bool:
    n, k = weight.shape
    largest = min(_SMALL_BLOCK, k // _MANY_BLOCKS)
    return isinstance(weight.format, GgufFormat) and weight.format.layout(n, k).block_size <= largest


def _by_features(weight: Tensor, factor: Factor, codebook: Codebook, encode: Encode) -> PackedWeight:
    (n, k), (order, feedback, importance) = weight.shape, factor
    places, levels = order.argsort(), codebook.levels.to(weight.device)
    nearest = searched(weight, importance[places], encode)
    matrices = weight, *codebook.scales_and_offsets(nearest)
    input, scale, offset = (one.T.contiguous()[order].float() for one in matrices)
    del matrices
    ranks, error = torch.empty_like(input, dtype=torch.uint8), torch.empty_like(input)
    for start in range(0, k, _PANEL):
        panel = slice(start, start + _PANEL)
        args = GptqArgs(
            input=input[panel],
            carried=feedback[panel, :start] @ error[:start],
            feedback=feedback[panel, panel].contiguous(),
            levels=levels,
            scale=scale[panel],
            offset=offset[panel],
            output=ranks[panel],
            error=error[panel],
        )
        _plan(n, len(args.input), len(levels), weight.device).run(args)
    return codebook.recoded(nearest, ranks[places].T)


@lru_cache(64)
def _plan(n: int, k: int, level_count: int, device: torch.device) -> Plan[Any, Any]:
    return select(GptqDescriptor(element="f32", n=n, k=k, level_count=level_count), device=device)


def _by_blocks(weight: Tensor, hessian: Hessian, empty: PackedWeight, encode: Encode) -> PackedWeight:
    """The format's search rounds a whole block, even if a code stands for several weights, and later blocks make up."""
    n, k = weight.shape
    size = empty.format.layout(n, k).block_size
    order, feedback, importance = hessian.factor(size)
    input, blocks = weight[:, order].float(), []
    error = torch.empty_like(input)
    for start in range(0, k, size):
        block = slice(start, start + size)
        own, carried = feedback[block, block], feedback[block, :start] @ error[:, :start].T
        target = input[:, block] + torch.linalg.solve_triangular(own, carried, upper=False).T
        rounded = searched(target.contiguous(), importance[block] @ own.square(), encode)
        error[:, block] = input[:, block] - rounded.dequantize(torch.float32)
        blocks.append(rounded.planes["weight"])
    return replace(empty, planes={"weight": torch.stack(blocks, 1)[:, order[::size].argsort()].flatten(1)})

"""The GEMMs for a few tokens, which are one launch and need no workspace."""

from typing import Any

from quantplan.core.selection import Candidate, Program
from quantplan.core.sku import KernelSku
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import mma_configs
from quantplan.ops.gemm.problem import GemmProblem, not_for_tensor_cores, only_along_rows, wrong_element
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import Constants, divisor

CUDA = BackendKind.CUDA
DOT_LANES = 8
_COLUMNS = 64  # for each CTA of the transposed `dot`


def _program(
    problem: GemmProblem, sku: KernelSku, schedule: str, options: dict[str, Any], work: int, own: Constants, **how: Any
) -> Program:
    launch = problem.launch(schedule, options, work, own, **how)
    return Program(sku, [launch] if problem.m and problem.outputs else [], problem.operations)


def _grid(problem: GemmProblem, rows: int, tokens: int) -> tuple[int, Constants]:
    return problem.tiles(rows, tokens), {"token_tiles": divisor(problem.token_tiles(tokens) or 1)}


def _dot(problem: GemmProblem) -> Program:
    if problem.transposed:
        ctas, own = _grid(problem, _COLUMNS, 1)
        own = {**own, "terms": problem.n}
        return _program(problem, problem.sku("dot", CUDA), "gemm.column_dot", {"threads": _COLUMNS}, ctas, own)
    rows, tokens = 4, 1 if problem.m == 1 or problem.routing else 4
    options = {"threads": 128, "lanes": DOT_LANES, "rows": rows, "tokens": tokens}
    sku = problem.sku("dot", CUDA, f"{rows}x{tokens}")
    return _program(problem, sku, "gemm.dot", options, *_grid(problem, rows, tokens))


def _not_for_mma(problem: GemmProblem) -> str | None:
    if problem.element is ElementKind.F32:
        return "it would round f32 activations"
    return not_for_tensor_cores(problem) or only_along_rows(problem)


def _mma(problem: GemmProblem) -> Program:
    config, pdl = mma_configs.choose(problem), problem.context.has_sm90
    tile = f"{config.block_n}x{config.block_m}x{config.block_k}"
    name = tile, f"{config.num_stages}_stages", "2_parts" * (config.split_k > 1), "2_scales" * (config.scales > 1)
    tiles, grid = _grid(problem, config.block_n, config.block_m)
    own = {**grid, "steps": ceil_div(problem.k, config.block_k), "row_bytes": config.packed_bytes(problem.k)}
    ctas = tiles * config.split_k
    shared_bytes = mma_configs.crowding_out(config, ctas, problem.context.device) if pdl else config.shared_bytes
    sku = problem.sku("mma", CUDA, *name, weight_roundings=4, arch=ArchSku.SM90)
    how = {"shared_bytes": shared_bytes, "cluster": config.split_k, "pdl": pdl}
    return _program(problem, sku, "gemm.mma", {"threads": config.threads, **config._asdict()}, ctas, own, **how)


CANDIDATES = (
    Candidate(
        "mma",
        CUDA,
        "decodes in registers, for the tensor cores",
        _not_for_mma,
        _mma,
    ),
    Candidate(
        "dot",
        CUDA,
        "decodes in registers, for f32 sums",
        lambda problem: wrong_element(problem) or (None if problem.routing else only_along_rows(problem)),
        _dot,
    ),
)

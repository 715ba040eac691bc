"""The GEMMs that decode weights in registers, and so read them only as they are stored."""

from typing import Any

from quantplan.core.selection import Candidate, Program
from quantplan.core.sku import KernelSku
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import mma_configs
from quantplan.ops.gemm.problem import GemmProblem, wrong_element
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.weights import job_options, plane_words
from quantplan.runtime.launch import Constants, Launch, divisor
from quantplan_kernels.compile.recipe import Recipe
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK

CUDA = BackendKind.CUDA
_DOT_LANES = 8
_LONGEST_ROW = 2**22  # so that a CTA's rows are within 2^31 bytes


def most_tokens(problem: GemmProblem) -> int:
    """Up to this `m`, the best fused kernel beats decoding and calling a library. The benchmark brackets each.

    Rows that are not whole vectors are decoded weight by weight.
    """
    if problem.k % _DOT_LANES:
        return 4
    few_rows = problem.n <= 8192  # too few to fill the GPU, for cuBLAS in f32 and for CTAs that have no clusters
    if problem.element is ElementKind.F32:
        return 48 if few_rows else 28
    if _not_for_tensor_cores(problem):
        return 8
    return 64 if few_rows and not problem.context.has_sm90 else 128


def _too_many_tokens(problem: GemmProblem) -> str | None:
    most = most_tokens(problem)
    return f"for an m over {most} it decodes each weight too often" if problem.m > most else None


def _program(
    problem: GemmProblem, sku: KernelSku, schedule: str, options: dict[str, Any], work: int, own: Constants, **how: Any
) -> Program:
    format, element, m, n, k, _ = problem
    recipe = Recipe.of("gemm.multiply", job_options(format, element), schedule, options)
    operands = words("activation") | plane_words(format) | words("bias", "output")
    launch = Launch(recipe, work, operands, {"m": m, "n": n, "k": k, **format.arguments(), **own}, **how)
    return Program(sku, [launch] if m and n else [], problem.operations)


def _grid(problem: GemmProblem, rows: int, tokens: int) -> tuple[int, Constants]:
    return problem.tiles(rows, tokens), {"token_tiles": divisor(ceil_div(problem.m, tokens) or 1)}


def _dot_drawback(problem: GemmProblem) -> str | None:
    if not _not_for_tensor_cores(problem):
        return "it leaves the tensor cores idle"
    return _too_many_tokens(problem)


def _dot(problem: GemmProblem) -> Program:
    rows, tokens = 4, 1 if problem.m == 1 else 4
    options = {"threads": 128, "lanes": _DOT_LANES, "rows": rows, "tokens": tokens}
    sku = problem.sku("dot", CUDA, f"{rows}x{tokens}")
    return _program(problem, sku, "gemm.dot", options, *_grid(problem, rows, tokens))


def _not_for_tensor_cores(problem: GemmProblem) -> str | None:
    if problem.element is ElementKind.F32:
        return "tensor cores would round f32 activations"
    if problem.k % SHORTEST_BLOCK:
        return (
            f"a row of {problem.k} is not a multiple of {SHORTEST_BLOCK}, so scales would change within a thread's span"
        )
    return f"a row of {problem.k} is more than {_LONGEST_ROW}" if problem.k > _LONGEST_ROW else wrong_element(problem)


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
    Candidate("mma", CUDA, "decodes in registers, for the tensor cores", _not_for_tensor_cores, _mma, _too_many_tokens),
    Candidate("dot", CUDA, "decodes in registers, for f32 sums", wrong_element, _dot, _dot_drawback),
)

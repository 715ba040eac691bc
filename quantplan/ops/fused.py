"""The products that decode weights in registers, and so read them only as they are stored."""

from functools import partial
from typing import Any

from quantplan.elements import ElementKind
from quantplan.ops import staging
from quantplan.ops.granularity import ceil_div
from quantplan.ops.jobs import words
from quantplan.ops.products import Product, wrong_element
from quantplan.ops.weights import NF4, job_options
from quantplan.runtime.launch import Constants, Launch, divisor
from quantplan.selection import Candidate, Program
from quantplan.sku import KernelSku
from quantplan.vocabulary import ArchSku, BackendKind
from quantplan_kernels.recipe import Recipe
from quantplan_kernels.weights.nf4 import SHORTEST_BLOCK
from quantplan_kernels.weights.staging import SPAN

CUDA, CPU = BackendKind.CUDA, BackendKind.CPU
_OPERANDS = words("activation", "weight", "absmax", "bias", "output")
_LONGEST_ROW = 2**22  # so that a block's rows are within 2^31 bytes


def most_tokens(problem: Product) -> int:
    """Up to this `m`, the best fused kernel beats decoding and calling a library.

    128 is measured on an H100, and 24 extrapolated from f32 at 16 tokens there. The others are estimates.
    """
    if problem.setting.backend is CPU:
        return 16
    if _not_for_tensor_cores(problem):
        return 24 if problem.element is ElementKind.F32 else 8
    return 128 if problem.setting.arch(ArchSku.SM90) is ArchSku.SM90 else 64


def _too_many_tokens(problem: Product) -> str | None:
    most = most_tokens(problem)
    return f"for an m over {most} it decodes each weight too often" if problem.m > most else None


def _program(
    problem: Product, sku: KernelSku, schedule: str, options: dict[str, Any], work: int, own: Constants, **how: Any
) -> Program:
    packed, element, m, n, k, _ = problem
    recipe = Recipe.of("product.multiply", job_options(packed.format, element), schedule, options)
    launch = Launch(recipe, work, _OPERANDS, {"m": m, "n": n, "k": k, **packed.arguments(), **own}, **how)
    return Program(sku, [launch] if m and n else [], problem.operations)


def _grid(problem: Product, rows: int, tokens: int) -> tuple[int, Constants]:
    token_tiles = ceil_div(problem.m, tokens)
    return ceil_div(problem.n, rows) * token_tiles, {"token_tiles": divisor(max(1, token_tiles))}


def _dot_tile(problem: Product) -> tuple[int, int]:
    """Rows and tokens."""
    if problem.setting.backend is CUDA:
        return (4, 1) if problem.m == 1 else (4, 4)
    return (1, 1) if problem.m == 1 else (1, 4)


def _dot_drawback(problem: Product) -> str | None:
    if problem.setting.backend is CUDA and not _not_for_tensor_cores(problem):
        return "it leaves the tensor cores idle"
    return _too_many_tokens(problem)


def _dot(backend: BackendKind, problem: Product) -> Program:
    rows, tokens = _dot_tile(problem)
    sku, tile = problem.sku("dot", backend, f"{rows}x{tokens}"), {"rows": rows, "tokens": tokens}
    if backend is CUDA:
        return _program(problem, sku, "dot", {"threads": 128, "lanes": 8, **tile}, *_grid(problem, rows, tokens))
    lanes = SPAN if problem.packed.format == NF4 else max(SPAN, problem.packed.block_size)
    return _program(problem, sku, "dot", {"lanes": lanes, **tile}, ceil_div(problem.n, rows), {})


def _not_for_tensor_cores(problem: Product) -> str | None:
    if problem.element is ElementKind.F32:
        return "tensor cores would round f32 activations"
    if problem.k % SHORTEST_BLOCK:
        return (
            f"a row of {problem.k} is not a multiple of {SHORTEST_BLOCK}, so scales would change within a thread's span"
        )
    return f"a row of {problem.k} is more than {_LONGEST_ROW}" if problem.k > _LONGEST_ROW else wrong_element(problem)


def _mma(problem: Product) -> Program:
    layout, arch = staging.choose(problem), problem.setting.arch(ArchSku.SM90)
    tile = f"{layout.rows}x{layout.tokens}x{layout.columns}"
    name = tile, f"{layout.stages}_stages", "2_parts" * (layout.parts > 1), "2_scales" * (layout.scales > 1)
    tiles, grid = _grid(problem, layout.rows, layout.tokens)
    own = {**grid, "steps": ceil_div(problem.k, layout.columns), "row_bytes": layout.packed_bytes(problem.k)}
    blocks, early = tiles * layout.parts, arch is ArchSku.SM90
    shared_bytes = staging.crowding_out(layout, blocks, problem.setting.device) if early else layout.shared_bytes
    sku = problem.sku("mma", CUDA, *name, weight_roundings=4, arch=arch)
    how = {"shared_bytes": shared_bytes, "cluster": layout.parts, "early": early}
    return _program(problem, sku, "mma", {"threads": layout.threads, **layout._asdict()}, blocks, own, **how)


CANDIDATES = (
    Candidate("mma", CUDA, "decodes in registers, for the tensor cores", _not_for_tensor_cores, _mma, _too_many_tokens),
    *(
        Candidate(
            "dot", backend, "decodes in registers, for f32 sums", wrong_element, partial(_dot, backend), _dot_drawback
        )
        for backend in (CUDA, CPU)
    ),
)

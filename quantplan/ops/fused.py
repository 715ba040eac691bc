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
_DOT_LANES = 8
_LONGEST_ROW = 2**22  # so that a block's rows are within 2^31 bytes


def most_tokens(problem: Product) -> int:
    """Up to this `m`, the best fused kernel beats decoding and calling a library. The benchmark brackets each.

    Rows that are not whole vectors are decoded weight by weight, and the CPU has to look up IQ codes one at a time.
    """
    if problem.setting.backend is CPU:
        return 0 if problem.k % SHORTEST_BLOCK else 16 if problem.packed.format.startswith("IQ") else 32
    if problem.k % _DOT_LANES:
        return 4
    few_rows = problem.n <= 8192  # too few to fill the GPU, for cuBLAS in f32 and for blocks that have no clusters
    if problem.element is ElementKind.F32:
        return 48 if few_rows else 28
    if _not_for_tensor_cores(problem):
        return 8
    return 64 if few_rows and not problem.setting.has_sm90 else 128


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
    return problem.tiles(rows, tokens), {"token_tiles": divisor(ceil_div(problem.m, tokens) or 1)}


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
        return _program(
            problem, sku, "dot", {"threads": 128, "lanes": _DOT_LANES, **tile}, *_grid(problem, rows, tokens)
        )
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
    layout, early = staging.choose(problem), problem.setting.has_sm90
    tile = f"{layout.rows}x{layout.tokens}x{layout.columns}"
    name = tile, f"{layout.stages}_stages", "2_parts" * (layout.parts > 1), "2_scales" * (layout.scales > 1)
    tiles, grid = _grid(problem, layout.rows, layout.tokens)
    own = {**grid, "steps": ceil_div(problem.k, layout.columns), "row_bytes": layout.packed_bytes(problem.k)}
    blocks = tiles * layout.parts
    shared_bytes = staging.crowding_out(layout, blocks, problem.setting.device) if early else layout.shared_bytes
    sku = problem.sku("mma", CUDA, *name, weight_roundings=4, arch=ArchSku.SM90)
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

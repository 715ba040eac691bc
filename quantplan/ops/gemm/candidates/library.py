"""The GEMMs that decode a panel of the weight into the workspace, and leave the rest to cuBLAS or NumPy's BLAS."""

from collections.abc import Callable

from quantplan.core.binding import WORKSPACE_ALIGNMENT, aligned
from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import BackendKind
from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.ops.gemm.candidates import dots
from quantplan.ops.gemm.candidates.objections import wrong_element
from quantplan.ops.gemm.candidates.passes import matrix_pass
from quantplan.ops.gemm.guarantees import Kernel, sku_of
from quantplan.ops.gemm.heuristics.cost_model import Estimate, Terms, cpu_slowness
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.granularity import ceil_div
from quantplan.planning.jobs import words
from quantplan.planning.weights import decode, decode_columns, plane_words
from quantplan.runtime import blas, cublas
from quantplan.runtime.launch import Call, Panel, Step

FILLING_OUTPUTS = 2**19  # a panel's GEMM with fewer outputs leaves most of a GPU idle

_NARROWEST_PANEL = 32  # panels of a multiple of this start on a whole vector of codes and of output
_MOST_PANELS = 4096
_LARGEST_EXTENT = 2**31 - 1
_CUBLAS_BYTES = 2**16, 2**25  # the least that cuBLAS works with, and what it asks for on an H100
_BLAS_PANEL_BYTES, _WIDENED_TOKENS = 2**26, 512


def panel_width(problem: GemmProblem, most: int) -> int:
    """Return the outputs of a panel. If even the narrowest is over `most`, `select` finds the workspace too small."""
    grain = 256 if most >= 256 else _NARROWEST_PANEL * (1 + problem.transposed)  # columns decode in vectors of 64
    return problem.gemm_n if most >= problem.gemm_n else min(problem.gemm_n, max(grain, most - most % grain))


def too_many_panels(problem: GemmProblem, width: Callable[[GemmProblem], int]) -> str | None:
    if objection := wrong_element(problem):
        return objection
    if not all(0 < extent <= _LARGEST_EXTENT for extent in (problem.m, problem.n, problem.k)):
        return f"m, n and k must be from 1 to {_LARGEST_EXTENT}"
    panels = ceil_div(problem.gemm_n, width(problem))
    return f"it would take {panels} panels" if panels > _MOST_PANELS else None


def _panels(problem: GemmProblem, width: int, element: ElementKind, multiply: Callable[[Panel], Call]) -> list[Step]:
    """For each `width` outputs, decode their weights into the workspace, and have the library multiply by those."""
    format, gemm_n, gemm_k, arch = problem.weights, problem.gemm_n, problem.gemm_k, problem.context.arch()
    operands, steps = plane_words(format) | {"output": "workspace"}, list[Step]()
    for first in range(0, gemm_n, width):
        last = min(gemm_n, first + width)
        if problem.transposed and width < gemm_n:
            steps.append(decode_columns(format, element, arch, (problem.n, problem.k), range(first, last), operands))
        else:
            steps.append(decode(format, element, arch, range(first * gemm_k, last * gemm_k), operands))
        steps.append(
            multiply(Panel(TRAITS[problem.element].dtype, problem.m, gemm_n, gemm_k, first, last, problem.transposed))
        )
    return steps


def _cublas_bytes(problem: GemmProblem) -> int:
    """Return the part of the workspace that cuBLAS itself gets."""
    least, most = _CUBLAS_BYTES
    return max(least, min(most, 64 * problem.bucket * problem.gemm_n, problem.room // 8) & -WORKSPACE_ALIGNMENT)


def _cublas_width(problem: GemmProblem) -> int:
    return panel_width(problem, (problem.room - _cublas_bytes(problem)) // (problem.gemm_k * problem.element_bytes))


def has_narrow_panels(problem: GemmProblem, outputs: int = FILLING_OUTPUTS) -> bool:
    """Tell whether a limit on the workspace leaves each of cuBLAS's GEMMs fewer outputs than that."""
    width = _cublas_width(problem)
    return width < problem.gemm_n and width * problem.m < outputs


def _not_for_cublas(problem: GemmProblem) -> str | None:
    return too_many_panels(problem, _cublas_width) or (None if problem.context.device.gpu is None else cublas.absence())


def cublas_terms(problem: GemmProblem) -> Terms:
    """cuBLAS has more than `mma.sync` only on the largest cards from Hopper on."""
    width, weights = _cublas_width(problem), problem.n * problem.k / 1e6 * (1.5 if problem.k % dots.LANES else 1)
    weights *= FILLING_OUTPUTS / (width * problem.m) if has_narrow_panels(problem) else 1
    launches = {"launches": 4.4 * ceil_div(problem.gemm_n, width)}
    if problem.element is ElementKind.F32:
        return launches | {"decoding_f32": 1.75 * weights, "multiplying_f32": weights * max(2.5, 0.04 * problem.m)}
    each = 0.0024 * max(problem.m, 256) * (1 if 90 <= problem.context.device.sm < 120 else 1.5)
    return launches | {"decoding": 1.04 * weights, "multiplying": each * weights}


def _cublas(problem: GemmProblem) -> Program:
    element, size, width, own = problem.element, problem.element_bytes, _cublas_width(problem), _cublas_bytes(problem)
    start = aligned(width * problem.gemm_k * size)
    bias = matrix_pass(problem, "spread_bias", (problem.m, problem.gemm_n), 8 * size, words("bias"), {})
    steps = [
        bias._replace(only_with="bias"),
        *_panels(problem, width, element, lambda panel: cublas.multiply(panel, start, own)),
    ]
    kernel = Kernel("cublas", weight_roundings=int(element is not ElementKind.F32), backend=BackendKind.CUBLAS)
    return Program(sku_of(problem, kernel), steps, problem.operations, start + own, 2 * problem.n * problem.k * size)


def _blas_sizes(problem: GemmProblem) -> tuple[int, int]:
    """Return the outputs of a panel, and how many tokens of a 16-bit type are widened at a time."""
    room, row_bytes = problem.room, 4 * problem.gemm_k
    tokens = (
        0
        if problem.element is ElementKind.F32
        else max(1, min(problem.bucket, _WIDENED_TOKENS, room // 4 // row_bytes))
    )
    rows = min(room - tokens * row_bytes, _BLAS_PANEL_BYTES + 4 * tokens * problem.gemm_n) // (row_bytes + 4 * tokens)
    return panel_width(problem, rows), tokens


def _blas_terms(problem: GemmProblem) -> Terms:
    weights = problem.n * problem.k / 1e6 * cpu_slowness()
    return {"decoding": 500 * weights, "multiplying": 20 * weights * problem.m}


def _blas(problem: GemmProblem) -> Program:
    width, tokens = _blas_sizes(problem)
    steps = _panels(problem, width, ElementKind.F32, lambda panel: blas.multiply(panel, tokens))
    scratch = 4 * (width * problem.gemm_k + tokens * (problem.gemm_k + width))
    return Program(sku_of(problem, Kernel("blas")), steps, problem.operations, scratch, 8 * problem.n * problem.k)


CUBLAS = Candidate(
    "cublas",
    BackendKind.CUBLAS,
    "decodes panels into the workspace, for cuBLAS",
    _not_for_cublas,
    _cublas,
    estimate=Estimate("cublas", cublas_terms),
)
BLAS = Candidate(
    "blas",
    BackendKind.CPU,
    "decodes panels into the workspace, for NumPy's BLAS",
    lambda problem: too_many_panels(problem, lambda one: _blas_sizes(one)[0]),
    _blas,
    estimate=Estimate("blas", _blas_terms),
)

"""The CPU's own GEMMs: dot products in registers, tiles in L1 for many tokens or for s8, and a loop over experts."""

from collections.abc import Sequence
from functools import partial

from quantplan.core.binding import WORKSPACE_ALIGNMENT, aligned
from quantplan.core.selection import Candidate, Program, SelectContext, choose
from quantplan.core.sku import PlanPreference
from quantplan.core.vocabulary import BackendKind
from quantplan.ops.gemm.candidates.objections import only_along_rows, wrong_element
from quantplan.ops.gemm.guarantees import Kernel, sku_of, with_gate
from quantplan.ops.gemm.heuristics.cost_model import Estimate, Terms, cpu_slowness
from quantplan.ops.gemm.problem import GemmProblem, token_buckets
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.experts import ByExpert, Rows
from quantplan.runtime.launch import Launch, Step
from quantplan_kernels.dsl.cpu.machine import cpu_has, has_vnni
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK

_DOT_ROWS, _DOT_TOKENS, _CODE_TOKENS = 4, 8, 4
_BLOCK_ROWS, _BLOCK_TOKENS = 96, 128  # 48 KiB of sums, and a weight's decoding is then a fifteenth of its cost
_BYTE_ROWS = 8  # a register of sums for each
_TOKEN_GRAIN = 32  # the widest pair of registers
_MOST_TILED_TOKENS = 2**13  # a plan holds two launches for each block of them, and a BLAS comes close by then
_LEAST_ROOM = 2048  # bytes for each of N and K, which hold the narrowest panel
_EXPERT_BATCH = 128  # rows


def _ragged(problem: GemmProblem) -> str | None:
    return problem.raggedness and f"{problem.raggedness}, so weights decode singly"


def _not_for_dots(problem: GemmProblem) -> str | None:
    return wrong_element(problem) or only_along_rows(problem)


def _millions(problem: GemmProblem) -> float:
    """Return the millions of weights, times how much longer than with AVX-512 each takes."""
    return problem.n * problem.k / 1e6 * cpu_slowness()


def _byte_slowness() -> int:
    """Return how much longer than with VNNI a register of s8 products takes."""
    return 1 if has_vnni() else 3


def _dots(problem: GemmProblem, schedule: str, tokens: int) -> Program:
    launch = problem.launch(schedule, {"rows": _DOT_ROWS, "tokens": tokens}, ceil_div(problem.n, _DOT_ROWS), {})
    sku = sku_of(problem, Kernel("dot", (f"{_DOT_ROWS}x{tokens}",)))
    return Program(sku, [launch] if problem.m and problem.n else [], problem.operations)


def _float_dots(problem: GemmProblem) -> Program:
    return _dots(
        problem,
        "ragged_dot" if problem.raggedness else "dot",
        1 if problem.m <= 1 else 4 if problem.m <= 4 else _DOT_TOKENS,
    )


def _float_dot_terms(problem: GemmProblem) -> Terms:
    return {
        "decoding": 60 * _millions(problem) * ceil_div(problem.m, _DOT_TOKENS),
        "multiplying": 22 * _millions(problem) * problem.m,
    }


def _code_dots(problem: GemmProblem) -> Program:
    return _dots(problem, "scaled_dot", 1 if problem.m <= 1 else _CODE_TOKENS)


def _code_dot_terms(problem: GemmProblem) -> Terms:
    passes = _millions(problem) * ceil_div(problem.m, _CODE_TOKENS)
    return {
        "requantizing": 250 * passes * bool(problem.format),
        "reading": 20 * passes * _byte_slowness(),
        "multiplying": 4 * _millions(problem) * problem.m * _byte_slowness(),
    }


def _not_for_tiles(problem: GemmProblem) -> str | None:
    if not (0 < problem.m <= _MOST_TILED_TOKENS and problem.n and problem.k):
        return wrong_element(problem) or f"m must be from 1 to {_MOST_TILED_TOKENS}, and n and k at least 1"
    return _not_for_dots(problem) or _ragged(problem)


def _untuned(problem: GemmProblem) -> str | None:
    return None if cpu_has("avx2") else "it is tuned for AVX2 and AVX-512, and a BLAS is tuned for this CPU"


def _tiled_terms(problem: GemmProblem) -> Terms:
    """It takes as long for one token as for two registers of them."""
    grain = _TOKEN_GRAIN // cpu_slowness()
    decoding, tokens = 90 * _millions(problem) * ceil_div(problem.m, _BLOCK_TOKENS), ceil_div(problem.m, grain) * grain
    return {"decoding": decoding, "multiplying": 17 * _millions(problem) * tokens}


def _tiled(problem: GemmProblem) -> Program:
    block, launches = {"rows": _BLOCK_ROWS, "tokens": _BLOCK_TOKENS}, list[Launch]()
    for first in range(0, problem.m, _BLOCK_TOKENS):
        tokens = {"first_token": first, "m": min(problem.m, first + _BLOCK_TOKENS)}
        launches.append(problem._replace(gate=None).launch("token_lanes", {}, problem.k // SHORTEST_BLOCK, tokens))
        launches.append(problem.launch("tiled", block, ceil_div(problem.n, _BLOCK_ROWS), tokens))
    scratch = 4 * problem.k * min(_BLOCK_TOKENS, ceil_div(problem.bucket, _TOKEN_GRAIN) * _TOKEN_GRAIN)
    return Program(sku_of(problem, Kernel("tiled")), launches, problem.operations, scratch)


def _not_for_byte_tiles(problem: GemmProblem) -> str | None:
    if not problem.is_exact:
        return "it multiplies s8, with one scale for all of a row"
    if problem.k % SHORTEST_BLOCK:
        return f"a row of {problem.k} is no multiple of {SHORTEST_BLOCK}"
    return _not_for_dots(problem) or _ragged(problem)


def _byte_tiles(problem: GemmProblem) -> Program:
    block = {"rows": _BYTE_ROWS, "tokens": _BLOCK_TOKENS}
    launch = problem.launch("byte_tiles", block, ceil_div(problem.n, _BYTE_ROWS), {})
    return Program(sku_of(problem, Kernel("tiled")), [launch] if problem.m and problem.n else [], problem.operations)


def _byte_tile_terms(problem: GemmProblem) -> Terms:
    return {
        "filling": (50 if problem.format else 28) * _millions(problem) * ceil_div(problem.m, _BLOCK_TOKENS),
        "multiplying": 2.4 * _millions(problem) * problem.m * _byte_slowness(),
    }


def _dense(table: Sequence[Candidate[GemmProblem]], problem: GemmProblem, rows: int) -> Program:
    """Return one expert's GEMM. It may have half of the workspace, unless it cannot work in so little."""
    room = max(problem.room // 2, _LEAST_ROOM * (problem.n + problem.k) + WORKSPACE_ALIGNMENT)
    context = SelectContext(problem.context.device, PlanPreference(max_workspace_bytes=room))
    return choose(table, problem._replace(m=rows, context=context, routing=None, reserved=0), context)


def _by_expert(table: Sequence[Candidate[GemmProblem]], problem: GemmProblem) -> Program:
    routing, size = problem.routing, problem.element_bytes
    assert routing
    sku = sku_of(problem._replace(gate=None), Kernel("by_expert"))
    if problem.gate:  # a BLAS leaves it to a pass of its own
        sku = with_gate(sku, problem.gate.kind, is_fused=bool(problem.quantized))
    counts, places, end = [*filter(None, token_buckets(min(_EXPERT_BATCH, problem.largest.slots)))], [], 0
    if not (counts and problem.columns):
        return Program(sku, [], 0)
    for name, sizes in {**problem.token_bytes(), "output": (problem.columns * size, size)}.items():
        places.append(Rows(name, *sizes, end))
        end += aligned(counts[-1] * sizes[0])

    def steps(rows: int) -> tuple[Sequence[Step], int]:
        program = _dense(table, problem, rows)
        return program.launches, problem.weight_bytes + program.operations

    *inputs, output = places
    strides = {name: stride for name, stride in routing.strides if stride}
    step = ByExpert(routing.experts, problem.slots, routing.slots_per_row, strides, inputs, output, end, counts, steps)
    return Program(
        sku, [step.call], problem.operations, end + max(_dense(table, problem, one).scratch_bytes for one in counts)
    )


def _by_expert_terms(problem: GemmProblem) -> Terms:
    assert problem.routing
    experts = problem.routing.likely_experts(problem.slots)
    return {
        "calls": 30 * experts,
        "decoding": 60 * _millions(problem) * experts,
        "multiplying": 20 * _millions(problem) * problem.slots,
    }


def by_expert(dense: Sequence[Candidate[GemmProblem]]) -> Candidate[GemmProblem]:
    """Return the candidate that runs the best of a table on one expert's rows at a time."""
    method, estimate = "gathers each expert's rows for a dense GEMM", Estimate("by_expert", _by_expert_terms)
    return Candidate("by_expert", BackendKind.CPU, method, wrong_element, partial(_by_expert, dense), estimate=estimate)


FLOAT_DOTS = Candidate(
    "dot",
    BackendKind.CPU,
    "decodes in registers, for f32 sums",
    _not_for_dots,
    _float_dots,
    _ragged,
    Estimate("dot", _float_dot_terms),
)
CODE_DOTS = Candidate(
    "dot",
    BackendKind.CPU,
    "dot products in registers",
    _not_for_dots,
    _code_dots,
    estimate=Estimate("code_dot", _code_dot_terms),
)
TILED = Candidate(
    "tiled",
    BackendKind.CPU,
    "decodes tiles into L1, for outer products",
    _not_for_tiles,
    _tiled,
    _untuned,
    Estimate("tiled", _tiled_terms),
)
BYTE_TILES = Candidate(
    "tiled",
    BackendKind.CPU,
    "puts tiles of s8 weights in L1, for integer dot products",
    _not_for_byte_tiles,
    _byte_tiles,
    estimate=Estimate("byte_tiles", _byte_tile_terms),
)

"""The tensor-core GEMMs for a few tokens, on packed weights and on codes. Each is one launch of `mma.sync`."""

from quantplan.core.selection import Candidate, Program
from quantplan.core.vocabulary import ArchSku, BackendKind
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.candidates.objections import (
    not_for_tensor_cores,
    nothing_to_multiply,
    only_along_rows,
    too_large,
)
from quantplan.ops.gemm.guarantees import Fp8Sums, Kernel, sku_of
from quantplan.ops.gemm.heuristics import few_tokens
from quantplan.ops.gemm.heuristics.cost_model import BYTES_PER_MICROSECOND, Estimate, Terms, decoding, overlapped
from quantplan.ops.gemm.heuristics.promises import QUICK_ROUNDINGS, tokens_per_weight
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.ops.gemm.routing import SortedTable
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import Record, divisor, record
from quantplan_kernels.schedules.cuda.gemm.configs import (
    BOX_ROWS,
    BOX_WORD,
    SPAN,
    VECTOR,
    WARP,
    ScaledFewTokensConfig,
)

_PREFETCHED_BYTES = 2**16  # for each CTA, while the kernel ahead still runs
_MOST_WARPS = 8


def _objection(problem: GemmProblem) -> str | None:
    tiles = problem.largest.m_tiles(8) * ceil_div(problem.n, 16)
    return not_for_tensor_cores(problem) or nothing_to_multiply(problem) or too_large(problem, tiles)


def _not_for_packed(problem: GemmProblem) -> str | None:
    if problem.element is ElementKind.F32:
        return "it would round f32 activations"
    objection = only_along_rows(problem) or _objection(problem)
    return objection or (None if few_tokens.choose(problem) else "no tile fits in shared memory")


def _packed_terms(problem: GemmProblem) -> Terms:
    choice = few_tokens.choose(problem)
    assert choice
    fills_card = 2 * choice.ctas(problem) > problem.context.device.sm_count  # or else the next starts on idle SMs
    draining = {"draining": fills_card * min(choice.tokens, 8) / 8}
    return choice.terms(problem) | draining | decoding(problem, problem.m_tiles(choice.tokens))


def _packed(problem: GemmProblem) -> Program:
    choice, row_bytes = few_tokens.choose(problem), problem.weights.packed_bytes(problem.k)
    assert choice
    config, ctas = choice.config, choice.ctas(problem)
    each, rest = divmod(choice.row_groups(problem), ctas)
    prefetched_rows = min(16 * each, choice.block_n)
    map = problem.weight_map("weight", row_bytes * choice.uses_tma(problem), BOX_ROWS, choice.row_pitch)
    own: dict[str, int | Record] = {
        "has_tensor_map": int(map.row_bytes > 0),
        "read_once": int(problem.m <= choice.tokens),
        "groups_per_cta": each,
        "remainder_groups": rest,
        "groups_per_m_tile": divisor(ceil_div(problem.n, 16)),
        "block_n": choice.block_n,
        "row_quads": divisor(choice.block_n // 4),
        "tokens": choice.tokens,
        "warps_k": divisor(choice.warps_k),
        "k_tiles": choice.k_tiles(problem),
        "row_pitch": choice.row_pitch,
        "row_bytes": row_bytes,
        "resident": int(choice.resident),
        "constant_weight": int(problem.constant_weight),
        "prefetched_rows": 0 if problem.constant_weight else prefetched_rows,
        "prefetched_bytes": min(row_bytes, _PREFETCHED_BYTES // prefetched_rows),
        **{
            f"{name}_pipeline": record(**getattr(choice, name)._asdict())
            for name in ("weights", "activations", "partials")
        },
    }
    for name in ("scale_starts", "scale_pitches") if config.span_runs else ():
        own[name] = record(**{f"plane{plane}": value for plane, value in enumerate(getattr(choice, name))})
    options = {"threads": config.threads, "registers": config.registers, **vars(config)}
    launch = problem.launch(
        "gemm.mainloops.few_tokens",
        options,
        ctas,
        own,
        shared_bytes=choice.weights.end + VECTOR,
        pdl=config.hopper,
        tensor_maps=(map._replace(word_bytes=BOX_WORD),) * config.hopper,
    )
    skewed = config.alignment < min(VECTOR, problem.weights.alignment(SPAN))
    details = (
        f"{config.warp_rows}x{config.block_m}",
        "half_sm" * config.shares_sm,
        "2_scales" * (problem.weights.staged_scales(SPAN, problem.k) > 1),
        f"aligned_{config.alignment}" * skewed,
    )
    return Program(sku_of(problem, Kernel("mma", details, ArchSku.SM90, QUICK_ROUNDINGS)), [launch], problem.operations)


def _scaled_config(problem: GemmProblem) -> ScaledFewTokensConfig:
    """A CTA reads the activations again, so it takes at least as many rows as tokens."""
    block_m = min(32, max(8, 1 << (tokens_per_weight(problem) - 1).bit_length()))
    return ScaledFewTokensConfig(block_m, 16 if block_m == 8 else 32)


def _scaled_terms(problem: GemmProblem) -> Terms:
    config, routing = _scaled_config(problem), problem.routing
    m_tiles = routing.likely_tiles(problem.slots, config.block_m) if routing else ceil_div(problem.m, config.block_m)
    reading = (routing.likely_experts(problem.slots) if routing else 1) * problem.weight_bytes / BYTES_PER_MICROSECOND
    loading = (
        m_tiles * problem.weight_bytes * (1 + min(tokens_per_weight(problem), config.block_m) / config.block_n) / 4.5e6
    )
    idling = loading * max(0, problem.context.device.sm_count * config.block_n / (m_tiles * problem.n) - 1) / 2
    fixed = {"launches": 2.0, "reducing": config.block_m / 32, "sorting": 5.0 * bool(routing and problem.m > 1)}
    return fixed | {"idling": idling, **overlapped(loading=loading, reading=reading)}


def _scaled(problem: GemmProblem) -> Program:
    """Few CTAs get more warps."""
    config, routing, context = _scaled_config(problem), problem.routing, problem.context
    table = SortedTable(routing, problem.largest.slots, config.block_m) if routing and problem.m > 1 else None
    m_tiles, n_tiles = table.tiles if table else problem.m_tiles(config.block_m), ceil_div(problem.n, config.block_n)
    warps = _MOST_WARPS if n_tiles * (m_tiles if routing else 1) < 2 * context.device.sm_count else _MOST_WARPS // 2
    launch = problem.launch(
        "gemm.mainloops.scaled_few_tokens",
        {"threads": WARP * _MOST_WARPS, **config._asdict()},
        n_tiles * m_tiles,
        {"m_tiles": divisor(m_tiles), "warps": warps},
        table,
        threads=WARP * warps,
        shared_bytes=warps * config.warp_bytes,
        pdl=context.has_sm90,
    )
    details = f"{config.block_n}x{config.block_m}", "sorted" * bool(table)
    sku = sku_of(problem, Kernel("mma", details, arch_for_codes(problem), fp8_sums=Fp8Sums.F16_TENSOR_CORES))
    return Program(sku, problem.after_sorting(table, [launch]), problem.operations, table.nbytes if table else 0)


def arch_for_codes(problem: GemmProblem) -> ArchSku:
    """Return the instructions that `mma.sync` on codes gains from."""
    is_fp8 = problem.quantized is ElementKind.FP8E4M3
    return ArchSku.SM90 if problem.context.has_sm90 else ArchSku.SM89 if is_fp8 else ArchSku.SM80


PACKED = Candidate(
    "mma",
    BackendKind.CUDA,
    "streams whole rows past a few tokens",
    _not_for_packed,
    _packed,
    estimate=Estimate("few_tokens", _packed_terms),
)
SCALED = Candidate(
    "mma",
    BackendKind.CUDA,
    "reads weights straight into `mma.sync`",
    _objection,
    _scaled,
    estimate=Estimate("scaled_few_tokens", _scaled_terms),
)

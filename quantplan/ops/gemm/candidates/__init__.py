"""Every GEMM's candidates. There is a table for each kind of operands, with one weight and with experts."""

from collections.abc import Sequence

from quantplan.core.selection import Candidate
from quantplan.core.vocabulary import BackendKind
from quantplan.ops.gemm.candidates import cpu, dots, drawbacks, few_tokens, library, persistent, two_pass
from quantplan.ops.gemm.candidates.passes import GATE, REORDER, SUM_EXPERTS
from quantplan.ops.gemm.problem import GemmProblem
from quantplan_kernels.jobs.gemm import GROUP

Table = Sequence[Candidate[GemmProblem]]


def _no_tile_straddles_a_scale_block(problem: GemmProblem) -> bool:
    """The tensor cores' kernels take one block scale for each half of a tile's rows."""
    return not problem.blockwise or problem.n % GROUP == 0


def _summing(*table: Candidate[GemmProblem]) -> Table:
    return [SUM_EXPERTS.added_to(one) for one in table]


_MMA = few_tokens.PACKED._replace(drawback=drawbacks.of_few_tokens)
_PERSISTENT = [one._replace(drawback=drawbacks.of_persistent) for one in persistent.PACKED]
_CUBLAS, _BLAS = (
    GATE.added_to(REORDER.added_to(one))
    for one in (library.CUBLAS._replace(drawback=drawbacks.of_cublas), library.BLAS)
)
_FLOATS_ON_THE_CPU = cpu.FLOAT_DOTS, cpu.TILED, _BLAS
FLOATS: tuple[Table, Table] = (
    (_MMA, dots.OF_FLOATS, *_PERSISTENT, _CUBLAS, *_FLOATS_ON_THE_CPU),
    (
        SUM_EXPERTS.added_to(_MMA, unless=lambda problem: not problem.gate),
        *_summing(dots.OF_FLOATS, *_PERSISTENT, cpu.by_expert(_FLOATS_ON_THE_CPU)),
    ),
)

_ON_TENSOR_CORES = [
    GATE.added_to(one, unless=_no_tile_straddles_a_scale_block) for one in (few_tokens.SCALED, *persistent.SCALED)
]
_CODES_ON_THE_CPU = cpu.CODE_DOTS, cpu.BYTE_TILES
CODES: tuple[Table, Table] = (
    (*_ON_TENSOR_CORES, dots.OF_CODES, *_CODES_ON_THE_CPU),
    _summing(*_ON_TENSOR_CORES, dots.OF_CODES, cpu.by_expert(_CODES_ON_THE_CPU)),
)

_TWO_PASS, _TWO_PASS_ON_THE_CPU = (
    REORDER.added_to(two_pass.candidate(one, CODES[0])) for one in (BackendKind.CUDA, BackendKind.CPU)
)
_REQUANTIZED_ON_THE_CPU = REORDER.added_to(cpu.BYTE_TILES), cpu.CODE_DOTS, _TWO_PASS_ON_THE_CPU
REQUANTIZED: tuple[Table, Table] = (
    (*persistent.REQUANTIZED, _TWO_PASS, dots.OF_CODES, *_REQUANTIZED_ON_THE_CPU),
    _summing(*persistent.REQUANTIZED, dots.OF_CODES, cpu.by_expert(_REQUANTIZED_ON_THE_CPU)),
)

"""The CPU's candidate for any GEMM with `experts`, which runs the dense candidates on one expert's rows at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from quantplan.core.binding import aligned
from quantplan.core.selection import Program
from quantplan.core.sku import KernelSku
from quantplan.planning.routing import Routing
from quantplan.runtime.experts import ByExpert, Rows
from quantplan.runtime.launch import Step

BATCH = 128  # rows


def by_expert(
    sku: KernelSku,
    routing: Routing,
    slots: int,
    rows: Mapping[str, tuple[int, int]],
    counts: Iterable[int],
    dense: Callable[[int], Program],
    weight_bytes: int,
) -> Program:
    """`rows` has the sizes of a `Rows` for each such operand, the output last. `counts` go up to a batch."""
    counts, places, end = [*filter(None, counts)], [], 0
    if not (counts and rows["output"][0]):
        return Program(sku, [], 0)
    for name, sizes in rows.items():
        places.append(Rows(name, *sizes, end))
        end += aligned(counts[-1] * sizes[0])

    def steps(count: int) -> tuple[Sequence[Step], int]:
        program = dense(count)
        return program.launches, weight_bytes + program.operations

    *inputs, output = places
    step = ByExpert(routing.experts, slots, routing.fan_out, dict(routing.strides), inputs, output, end, counts, steps)
    return Program(sku, [step.call], slots * dense(1).operations, end + max(dense(one).scratch_bytes for one in counts))

"""The job of GPTQ's loop: round one input feature after another, each making up for the errors before it.

Matrices have a row for each input feature, so neighbouring lanes hold neighbouring outputs, and never interact.
"""

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, Lanes, broadcast, constant, f32, i64, u8
from quantplan_kernels.dsl.primitives import at_most, loop, where

_UNROLLED = 8  # terms whose loads are in flight together


class ErrorFeedback:
    """Matrices of `features` × `outputs`. So many `bisections` find a rank from 0 to `highest`."""

    def apply(self, p: Arguments, output: Lanes, lanes: int) -> None:
        """Round every weight of `lanes` outputs, from number `output` on."""

        def place(feature: Lanes) -> Lanes:
            index: Lanes = feature * p.outputs + output
            return index

        def round_feature(feature: Lanes, _: None) -> None:
            def add_term(earlier: Lanes, total: Lanes) -> Lanes:
                factor = memory.load(p.feedback + (feature * p.features + earlier) * 4, f32)
                return total + factor * memory.load(p.error + place(earlier) * 4, f32, lanes)

            def add_terms(first: Lanes, total: Lanes) -> Lanes:
                for step in range(_UNROLLED):
                    total = add_term(first + step, total)
                return total

            matrices = p.input, p.carried, p.scale, p.offset
            weight, carried, scale, offset = (memory.load(one + place(feature) * 4, f32, lanes) for one in matrices)
            rest, carried = loop(constant(0, i64), feature & -_UNROLLED, _UNROLLED, add_terms, carried)
            carried = loop(rest, feature, 1, add_term, carried)[1]
            rank = _nearest(p, (weight + carried - offset) / scale)
            memory.store(p.output + place(feature), rank.to(u8))
            memory.store(p.error + place(feature) * 4, weight - (_level(p, rank) * scale + offset))

        loop(constant(0, i64), p.features, 1, round_feature, None)


def _level(p: Arguments, rank: Lanes) -> Lanes:
    return memory.gather(p.levels + rank * 4, f32)


def _nearest(p: Arguments, steps: Lanes) -> Lanes:
    """Return how many midpoints of neighbouring levels lie below `steps`, by bisection."""

    def halve(turn: Lanes, rank: Lanes) -> Lanes:
        higher = at_most(rank + (constant(1, i64) << p.bisections - 1 - turn), p.highest)
        return where(steps > (_level(p, higher - 1) + _level(p, higher)) * 0.5, higher, rank)

    return loop(constant(0, i64), p.bisections, 1, halve, broadcast(constant(0, i64), len(steps)))[1]


def error_feedback() -> ErrorFeedback:
    return ErrorFeedback()

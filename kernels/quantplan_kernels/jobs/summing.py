"""Sums over each scale block."""

from typing import TypeAlias

from quantplan_kernels.dsl.lanes import Lanes

Sums: TypeAlias = tuple[Lanes, ...]


def add(a: Sums, b: Sums) -> Sums:
    return tuple(map(Lanes.__add__, a, b))

"""Experts on the CPU, where the ids can simply be read: each expert's rows are gathered for a dense GEMM."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from quantplan.runtime import cpu
from quantplan.runtime.launch import Call, Execute, Step, Words, host_array

_BYTE, _ID = np.dtype(np.uint8), np.dtype(np.uint32)


class Rows(NamedTuple):
    """An operand that has something for each token, and the place in the workspace for a batch of those."""

    name: str
    row_bytes: int
    element_bytes: int  # 0 if its rows cannot be padded
    start: int


class ByExpert(NamedTuple):
    experts: int
    slots: int
    slots_per_row: int
    strides: Mapping[str, int]
    inputs: Sequence[Rows]
    output: Rows
    scratch_start: int  # of the dense GEMM's own workspace
    counts: Sequence[int]  # of rows: enough to meet every kernel. The last is the most in a batch
    dense: Callable[[int], tuple[Sequence[Step], int]]  # for so many rows: the steps, and their effort

    @property
    def call(self) -> Call:
        return Call(self._prepare)

    def _prepare(self, names: tuple[str, ...], index: int) -> Execute:
        @cache
        def ready(count: int) -> Execute:
            steps, effort = self.dense(count)
            return cpu.prepare(steps, names, effort)

        for count in self.counts:
            ready(count)
        return partial(self._execute, names, ready)

    def _execute(
        self, names: tuple[str, ...], ready: Callable[[int], Execute], given: Words, _: int, owners: object
    ) -> None:
        def whole(one: Rows, count: int) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
            return host_array(
                word[one.name], _BYTE, count, one.row_bytes, word.get(f"{one.name}_padding", 0) * one.element_bytes
            )

        word = dict(zip(names, given, strict=False))
        workspace, ids = word["workspace"], host_array(word["expert_ids"], _ID, 1, self.slots)[0].copy()
        inputs = {
            one: whole(one, self.slots // self.slots_per_row) for one in self.inputs if word[one.name] and one.row_bytes
        }
        output, batch = whole(self.output, self.slots), {**word, "workspace": workspace + self.scratch_start}
        for one in (*inputs, self.output):
            batch |= {one.name: workspace + one.start} | ({f"{one.name}_padding": 0} if one.element_bytes else {})
        output[ids >= self.experts] = 0
        for expert, slots in self._batches(ids):
            for one, rows in inputs.items():
                host_array(batch[one.name], _BYTE, len(slots), one.row_bytes)[...] = rows[slots // self.slots_per_row]
            batch |= {name: word[name] and word[name] + expert * stride for name, stride in self.strides.items()}
            ready(len(slots))([*batch.values(), 0], 0, owners)
            output[slots] = host_array(batch["output"], _BYTE, len(slots), self.output.row_bytes)

    def _batches(self, ids: np.ndarray[tuple[int, ...], np.dtype[np.uint32]]) -> Iterable[tuple[int, np.ndarray]]:
        order, most = ids.argsort(stable=True), self.counts[-1]
        for expert, first, count in zip(*np.unique(ids[order], return_index=True, return_counts=True), strict=True):
            for start in range(0, count if expert < self.experts else 0, most):
                yield int(expert), order[first + start : first + min(start + most, count)]

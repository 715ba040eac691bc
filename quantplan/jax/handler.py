"""What XLA calls to run a plan, on its own buffers and its own stream.

A call carries its whole problem as text, so a program that is cached or exported runs in any process.
"""

import json
from functools import lru_cache, partial
from typing import Any, NamedTuple

from quantplan.core.binding import word_names
from quantplan.core.op import op_of
from quantplan.core.operands import Operand
from quantplan.core.plan import Plan, read_descriptor, select
from quantplan.core.shortcut import WORKSPACE_ALIGNMENT, WORKSPACE_WORD
from quantplan.core.sku import PlanPreference
from quantplan.jax import xla
from quantplan.runtime.errors import WorkspaceTooSmallError
from quantplan.runtime.float_mode import in_default_mode
from quantplan.runtime.launch import Execute

TARGET = "quantplan"
_MOST_CALLS = 4096


class Problem(NamedTuple):
    """All of a call but its arrays."""

    descriptor: Any
    preference: PlanPreference
    arrays: tuple[str, ...]  # the inputs that are given as arrays
    numbers: tuple[tuple[str, int], ...]  # those that are given as numbers, with their bits

    def outputs(self) -> dict[str, Operand]:
        op = op_of(self.descriptor)
        assert op.function
        operands = op.operands(self.descriptor)
        return {name: one for name in op.function.results if (one := operands.get(name)) and one.role == "output"}

    def plan(self, device: str) -> Plan[Any, Any]:
        plan: Plan[Any, Any] = select(self.descriptor, self.preference, device=device)
        return plan

    def text(self, workspace_size: int) -> str:
        models = self.descriptor.model_dump_json(), self.preference.model_dump_json()
        return json.dumps([workspace_size, *models, self.arrays, self.numbers])

    def __repr__(self) -> str:
        """As a jaxpr shows it."""
        return repr(self.descriptor)


class _Ready(NamedTuple):
    execute: Execute
    words: list[int]  # with no addresses yet
    places: list[int]  # of each of XLA's buffers among them


@lru_cache(_MOST_CALLS)
@in_default_mode
def _ready(text: bytes, device: str) -> _Ready:
    workspace_size, descriptor, preference, arrays, numbers = json.loads(text)
    problem = Problem(read_descriptor(descriptor), PlanPreference.model_validate_json(preference), arrays, numbers)
    plan = problem.plan(device)
    if plan.workspace_size > workspace_size:  # the program was made for another kind of device
        raise WorkspaceTooSmallError("workspace", plan.workspace_size, workspace_size)
    values = {name: operand._rules.absent for name, operand in plan.operands.items()} | dict(numbers)
    names, words = word_names(plan.operands), [0] * len(values) + [*values.values(), 0, 0]
    buffers = *arrays, *problem.outputs(), *["workspace"] * bool(workspace_size)
    return _Ready(plan._execute, words, [*map(names.index, buffers)])


def _run(on_gpu: bool, frame: xla.CallFrame) -> None:
    device, stream = (f"cuda:{frame.device_ordinal()}", frame.stream()) if on_gpu else ("cpu", 0)
    execute, blank, places = _ready(frame.text(), device)
    words = blank.copy()
    for place, address in zip(places, frame.addresses(), strict=True):
        words[place] = address
    words[WORKSPACE_WORD] += -words[WORKSPACE_WORD] % WORKSPACE_ALIGNMENT
    execute(words, stream, None)


xla.register(TARGET, "cpu", partial(_run, False))
xla.register(TARGET, "CUDA", partial(_run, True))

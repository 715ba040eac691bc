"""Running a plan on either back end from NumPy inputs, with sentinels around what it writes."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from quantplan.core.operands import Operand
from quantplan.core.plan import Plan
from quantplan.interop.copies import copy_on
from quantplan.interop.elements import ElementKind
from quantplan.interop.tensor_ref import TensorRef
from quantplan.reference.dispatch import Array
from quantplan.verification.samples import dtype_of

SENTINEL, MARGIN = 0xA5, 64


class StrayWriteError(Exception):
    """A kernel wrote outside its output."""


def outputs_of(plan: Plan[Any, Any], inputs: Mapping[str, Any], offsets: Mapping[str, int]) -> dict[str, Array]:
    """`offsets` moves operands that many elements off their alignment."""
    written: dict[str, tuple[Array, Array, Array]] = {}
    with ExitStack() as stack:

        def place(name: str, operand: Operand) -> Any:
            values, dtype = inputs.get(name), dtype_of(operand.element)
            if operand.role == "input" and not isinstance(values, np.ndarray):
                return values
            margin = MARGIN * (operand.role == "output")
            shape = operand.shape if margin or values is None else values.shape
            start, size = margin + offsets.get(name, 0) * dtype.itemsize, int(np.prod(shape)) * dtype.itemsize
            content = np.full(start + size + margin, SENTINEL, np.uint8)
            body = content[start : start + size].view(dtype).reshape(shape)
            if margin:
                written[name] = body, content[:start], content[start + size :]
            else:
                np.copyto(body, inputs[name], "no")
            address = stack.enter_context(copy_on(plan.device, content)) + start
            return TensorRef(address, size, shape, None, operand.element, plan.device)

        args = plan._op.args(**{**inputs, **{name: place(name, one) for name, one in plan.operands.items()}})
        scratch = Operand((plan.workspace_size,), ElementKind.U8, "output")
        plan.run(args, workspace=place("workspace", scratch) if plan.workspace_size else None)
    for name, (_, *margins) in written.items():
        if any((margin != SENTINEL).any() for margin in margins):
            raise StrayWriteError(f"a write outside {name}")
    return {name: body for name, (body, _, _) in written.items() if name != "workspace"}

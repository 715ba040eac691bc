"""The op that multiplies by a weight format. All of it follows from the format."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from quantplan.core.op import Backward, Fields, Function, Gradient, Like, Op, Probes, every
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.selection import SelectContext
from quantplan.interop.devices import Device
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import cpu, dequant_blas, fused
from quantplan.ops.gemm.problem import GemmProblem
from quantplan.planning.weights import weight_operands
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.formats.weights.format import Plane, WeightFormat

_CANDIDATES = (*fused.CANDIDATES, *dequant_blas.CANDIDATES, *cpu.CANDIDATES)
_ROWS, _BIAS = OperandRules(any_rows=True), OperandRules("bias")


def define_gemm(
    name: str, plan: type[Any], decoding: Op, format_of: Callable[[Fields], WeightFormat], settings: Sequence[Fields]
) -> Op:
    """Each of the `settings`, which are the format's own fields, has kernels of its own."""
    planes = tuple(plane.name for plane in format_of(settings[0]).planes)

    def operands(desc: Any) -> dict[str, Operand]:
        return {
            "activation": Operand((desc.m, desc.k), desc.element, "input", False, _ROWS),
            **weight_operands(format_of(vars(desc)), (desc.n, desc.k), "input"),
            "bias": Operand((desc.n,), desc.element, "input", True, _BIAS),
            "output": Operand((desc.m, desc.n), desc.element, "output", False, _ROWS),
        }

    def make_problem(desc: Any, context: SelectContext) -> GemmProblem:
        return GemmProblem(format_of(vars(desc)), desc.element, desc.m, desc.n, desc.k, context)

    def probes(element: ElementKind, device: Device) -> list[Probes]:
        rows = [37, *(each * device.sm_count - 3 for each in (32, 56, 64, 112, 128, 224) if device.sm)]
        return [Probes(settings, every(m=[1, 5, 13, 21, 33, 60], n=rows, k=[768]))]

    def infer(given: Fields, activation: Like | None, weight: Like | None, *others: Like | None) -> Fields:
        if not (activation and activation.shape and weight and weight.shape):
            lacking = "weight" if activation and activation.shape else "activation"
            raise InvalidProblemError(f"{lacking}: expected an array with at least one axis")
        fields = {"element": activation.dtype, "m": prod(activation.shape[:-1]), "k": activation.shape[-1], **given}
        return fields if "n" in fields else {**fields, "n": _rows(format_of(fields), weight, fields["k"])}

    def gradient(backward: Backward) -> Fields:
        dy, found = backward.dy, {}
        n, k = dy.shape[-1], backward.shapes["activation"][-1]
        if "activation" in backward.wanted:
            packed = {"input" if plane == "weight" else plane: one for plane, one in backward.saved.items()}
            own = {field: value for field, value in backward.fields.items() if field in settings[0]}
            found["activation"] = dy @ backward.call(decoding, packed, {**own, "element": dy.dtype, "shape": (n, k)})
        if "bias" in backward.wanted:
            found["bias"] = dy.reshape(prod(dy.shape[:-1]), n).sum(0)
        return found

    differentiated = Gradient(gradient, lambda fields: planes)
    function = Function(("activation", *planes, "bias"), infer=infer, gradient=differentiated, linear=True)
    return Op(name, plan, operands, make_problem, lambda desc: _CANDIDATES, probes, function)


def _rows(format: WeightFormat, weight: Like, k: int) -> int:
    codes = format.planes[0]
    if k == 0 or (codes.flat and k < codes.weights):
        raise InvalidProblemError(f"n: expected a number, as the weight's size does not tell it where k is {k}")
    if not codes.flat and (row := _other_row(weight.shape, codes, k)):
        raise InvalidProblemError(f"weight: expected rows of {k} weights, as the activation has, got rows of {row}")
    return prod(weight.shape) * codes.weights // (k * codes.items)


def _other_row(shape: tuple[int, ...], codes: Plane, k: int) -> int | None:
    """The weights in a row, if the shape shows rows that are not `k` long. Flat bytes and single blocks show none."""
    blocks, rest = shape[-1] // codes.items, shape[-1] % codes.items
    if rest or blocks < 2 or prod(shape[:-1]) == 1:
        return None
    if any(prod(shape[axis:]) * codes.weights == k * codes.items for axis in range(len(shape))):
        return None
    return blocks * codes.weights

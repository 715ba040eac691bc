"""What `experts` adds to any GEMM's operands and to its function."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from quantplan.core.op import Fields, Like
from quantplan.core.operands import Operand, OperandRules
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm.descriptor import AnyGemm
from quantplan.runtime.errors import InvalidProblemError

OF_TOKENS = "activation", "activation_scale", "activation_zero_point", "expert_ids", "routing_weights"

_IDS, _WEIGHTS = (OperandRules(holds, any_rows=True, axes_of="activation") for holds in ("count", "scale"))


def routed_operands(desc: AnyGemm, dense: dict[str, Operand]) -> dict[str, Operand]:
    """Return a GEMM's operands, given those of one expert's."""
    if desc.experts is None:
        return dense
    by_slot = {"activation": not desc.shared_activation, "output": not desc.sum_experts}

    def shape(one: Operand) -> tuple[int, ...]:
        if one._rules.axes_of == "weight":
            return desc.experts or 0, *one.shape
        return (one.shape[0], desc.top_k, *one.shape[1:]) if one.shape and by_slot[one._rules.axes_of] else one.shape

    operands = {name: replace(one, shape=shape(one)) for name, one in dense.items()}
    operands["expert_ids"] = Operand((desc.m, desc.top_k), ElementKind.I32, "input", False, _IDS)
    if desc.sum_experts:
        operands["routing_weights"] = Operand((desc.m, desc.top_k), ElementKind.F32, "input", False, _WEIGHTS)
    return operands


def infer_routed(
    infer: Callable[[Fields, dict[str, Like | None]], Fields],
    inputs: tuple[str, ...],
    given: Fields,
    *likes: Like | None,
) -> Fields:
    """Return a function's fields, where `infer` gives those of one expert's GEMM."""
    named = dict.fromkeys(inputs) | dict(zip(inputs, likes, strict=False))
    activation, weight, ids = named["activation"], named["weight"], named["expert_ids"]
    if given.get("variable_m"):
        raise InvalidProblemError("variable_m: expected it only of a plan, as a function takes any rows anyway")
    if ids is None or activation is None:
        return infer(given, named)
    if not ids.shape or activation.shape[:-1] not in (ids.shape[:-1], ids.shape):
        raise InvalidProblemError(
            f"expert_ids: expected the activation's leading axes and then top_k, or just those axes, got shape "
            f"{ids.shape} beside {activation.shape}"
        )
    if weight is None or len(weight.shape) < 2:
        raise InvalidProblemError("weight: expected a leading axis of experts, as there are expert_ids")
    of_one = {
        name: like if name in OF_TOKENS else like and like._replace(shape=like.shape[1:])
        for name, like in named.items()
    }
    routing = {
        "m": prod(ids.shape[:-1]),
        "experts": weight.shape[0],
        "top_k": ids.shape[-1],
        "shared_activation": len(activation.shape) == len(ids.shape),
        "sum_experts": named["routing_weights"] is not None,
    }
    return {**infer(given, of_one), **routing, **given}

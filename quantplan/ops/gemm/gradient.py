"""The gradients of a GEMM's activation, bias and routing weights. The weight and all scales are constants."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from quantplan.core.op import Backward, Fields, Op
from quantplan.ops.gated import GATED_ACTIVATION_BACKWARD
from quantplan.ops.gemm.descriptor import Gemm

_GATE_FIELDS = "gated", "gate", "alpha", "limit"


def saved_for(inputs: tuple[str, ...], fields: Fields, given: Mapping[str, Any]) -> tuple[str, ...]:
    """A gate and the routing weights need the sums, which are computed again from the activation and the bias."""
    recomputes = fields.get("gated") or given.get("routing_weights") is not None
    return inputs if recomputes else _constants(inputs)


@cache
def _constants(inputs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(one for one in inputs if one not in ("activation", "bias"))


def gradients(op: Op, backward: Backward) -> Fields:
    found: dict[str, Any] = {}
    dy, saved, fields = backward.dy, backward.saved, backward.fields
    unsummed = {**saved, "routing_weights": None}, {**fields, "sum_experts": False}
    if (weights := saved.get("routing_weights")) is not None:
        dy = dy[..., None, :]
        if "routing_weights" in backward.wanted:
            found["routing_weights"] = (
                backward.cast(backward.call(op, *unsummed), weights) * backward.cast(dy, weights)
            ).sum(-1)
        dy = backward.cast(dy * weights[..., None], dy)
    if fields.get("gated"):
        sums = backward.call(
            op, unsummed[0], {name: value for name, value in unsummed[1].items() if name not in _GATE_FIELDS}
        )
        gate = {"kind": fields["gated"]} | {name: fields[name] for name in _GATE_FIELDS[1:] if name in fields}
        dy = backward.call(GATED_ACTIVATION_BACKWARD, {"x": sums, "dy": dy}, gate)
    ids = saved.get("expert_ids")
    if "bias" in backward.wanted:
        found["bias"] = backward.sum_rows(dy, *() if ids is None else (ids, saved["weight"].shape[0]))
    if "activation" in backward.wanted and saved.get("activation_scale") is None and issubclass(op.descriptor, Gemm):
        found["activation"] = _of_activation(op, backward, dy)
    return found


def _of_activation(op: Op, backward: Backward, dy: Any) -> Any:
    """Multiply by the transposed weight, and undo a `column_order` and the sharing of a row among its experts."""
    shape, transposed, ids = (
        backward.shapes["activation"],
        backward.fields.get("transposed"),
        backward.saved.get("expert_ids"),
    )
    own = {field: value for field, value in backward.fields.items() if field not in Gemm.model_fields}
    n, k = (shape[-1], dy.shape[-1]) if transposed else (dy.shape[-1], shape[-1])
    operands = {**backward.saved, "activation": dy, "bias": None, "routing_weights": None}
    order = operands.pop("column_order", None)
    dx = backward.call(op, operands, {**own, "n": n, "k": k, "transposed": not transposed})
    if order is not None:
        dx = backward.scatter_add(dx, order if ids is None else order[ids.clip(0, order.shape[0] - 1)])
    return dx if ids is None or len(shape) == len(dy.shape) else dx.sum(-2)

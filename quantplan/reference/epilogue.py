"""What the references of all GEMMs share: a gate on the sums, the routing of experts, and the sum over those."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantplan.ops.gated import GatedActivationDescriptor
from quantplan.ops.gemm.descriptor import AnyGemm
from quantplan.reference import gated
from quantplan.reference.dispatch import Array

_STEEPEST_GATE = 1.2  # no gate's slope is over this


class Truth(NamedTuple):
    value: Array
    magnitude: Array  # of the terms: what `max_relative_error` is relative to

    def error(self, output: Array) -> float:
        """The largest relative error of a kernel's output. Where every term is 0, any error is infinite."""
        distance = np.abs(output.astype(np.float64) - self.value)
        with np.errstate(all="ignore"):
            return float(np.where(distance == 0, 0, distance / self.magnitude).max(initial=0))


def with_epilogue(linear: Callable[..., Truth], desc: AnyGemm, routing_weights: Any = None, **inputs: Any) -> Truth:
    """Return a GEMM's truth, given what computes one expert's sums."""

    def dense(one: AnyGemm, **own: Any) -> Truth:
        return _gated(one, linear(one, **own)) if one.gated else linear(one, **own)

    if not desc.experts:
        return dense(desc, **inputs)
    value, magnitude = routed(dense, desc, **inputs)
    if not desc.sum_experts:
        return Truth(value, magnitude)
    weights = weights_in_use(desc, inputs["expert_ids"], routing_weights)
    return Truth((weights * value).sum(1), (np.abs(weights) * magnitude).sum(1))


def _gated(desc: Any, sums: Truth) -> Truth:
    """The magnitude bounds what the errors of the two halves can do to their product."""
    fields = {"gate": desc.gate, "alpha": desc.alpha, "limit": desc.limit}
    activation = GatedActivationDescriptor(kind=desc.gated, element="f32", shape=sums.value.shape, **fields)
    (up, gate), (a, b) = gated.functions(activation), gated.places(activation)
    opened, of_up = gate.value(sums.value[:, b]), sums.magnitude[:, a] + (desc.gated == "swiglu_clamped")
    return Truth(up.value(sums.value[:, a]) * opened, of_up * (np.abs(opened) + _STEEPEST_GATE * sums.magnitude[:, b]))


def weights_in_use(desc: Any, expert_ids: Array, routing_weights: Array) -> Any:
    """Return the routing weights in f64, with an axis for the columns. That of an id out of range counts as 0."""
    return np.where((expert_ids >= 0) & (expert_ids < desc.experts), routing_weights.astype(np.float64), 0)[..., None]


def of_one_expert(desc: Any, m: int) -> Any:
    return desc.model_copy(
        update={"m": m, "experts": None, "top_k": 1, "shared_activation": True, "sum_experts": False}
    )


def routed(dense: Callable[..., Sequence[Array]], desc: Any, expert_ids: Array, **inputs: Any) -> list[Array]:
    """The results of `dense(desc, **inputs)`, expert by expert. Where there is none, they are 0."""
    results: list[Array] = []
    for expert in range(desc.experts):
        tokens, places = np.nonzero(expert_ids == expert)
        rows = tokens if desc.shared_activation else (tokens, places)
        own = {
            name: one[rows if name.startswith("activation") else expert] if np.ndim(one) else one
            for name, one in inputs.items()
        }
        parts = dense(of_one_expert(desc, len(tokens)), **own)
        results = results or [np.zeros((*expert_ids.shape, part.shape[1]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[tokens, places] = part
    return results


def plausible_ids(desc: Any, rng: np.random.Generator) -> Array:
    """Some are out of range at either end, but not the first."""
    ids = rng.integers(-1, desc.experts + 1, (desc.m, desc.top_k), np.int32)
    ids.flat[:1] = desc.experts - 1
    return ids

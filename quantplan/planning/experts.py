"""What `experts` adds to any GEMM's descriptor, its operands and its function."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from quantplan.core.op import Backward, Fields, Like
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.schema import MAX_ELEMENTS, Integer, Model, PositiveExtent, Since
from quantplan.interop.elements import ElementKind
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.jobs.experts import MOST_EXPERTS

MOST_SLOTS = 2**26  # with their padding, the kernels count them in 31 bits


class Experts(Model):
    """The fields of a GEMM whose weight may be a stack."""

    experts: Annotated[Annotated[Integer, Field(gt=0, le=MOST_EXPERTS)] | None, Since("0.2")] = None
    """If given, the weight, the bias and all that describes the weight have a leading axis of so many, up to 4096."""
    top_k: Annotated[PositiveExtent, Since("0.2")] = 1
    """With `experts`: how many each row meets. `output[i, j]` is row `i` times expert `expert_ids[i, j]`."""
    shared_activation: Annotated[bool, Since("0.2")] = True
    """With `experts`: if false, the activation is `(m, top_k, k)`, with a row for each entry of `expert_ids`."""

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        m, n, k = (vars(self)[name] for name in "mnk")
        if self.experts is None:
            if self.top_k != 1 or not self.shared_activation:
                raise ValueError("top_k and shared_activation need experts")
        elif m * self.top_k > MOST_SLOTS:
            raise ValueError(f"m {m} times top_k {self.top_k} is past the limit of 2^26")
        elif max(self.experts * n * k, m * self.top_k * max(n, k)) > MAX_ELEMENTS:
            raise ValueError(
                f"experts {self.experts} and top_k {self.top_k} make an array past the limit of 2^40 elements"
            )
        return self


def routed_operands(desc: Any, dense: dict[str, Operand]) -> dict[str, Operand]:
    """From those of one expert's GEMM. The names of all that have something for each token start with `activation`."""
    if desc.experts is None:
        return dense

    def shape(name: str, own: tuple[int, ...]) -> tuple[int, ...]:
        if name != "output" and not name.startswith("activation"):
            return desc.experts, *own
        for_each_slot = own and (name == "output" or not desc.shared_activation)
        return (own[0], desc.top_k, *own[1:]) if for_each_slot else own

    operands = {name: replace(one, shape=shape(name, one.shape)) for name, one in dense.items()}
    ids = Operand((desc.m, desc.top_k), ElementKind.I32, "input", False, OperandRules("count", any_rows=True))
    return {**operands, "expert_ids": ids}


def infer_routed(infer: Callable[..., Fields], inputs: tuple[str, ...], given: Fields, *likes: Like | None) -> Fields:
    """A function's fields, where `infer` gives those of one expert's GEMM. `expert_ids` is the last of its inputs."""
    dense, ids = likes[: len(inputs) - 1], dict(zip(inputs, likes, strict=False)).get("expert_ids")
    activation, weight = dense[:2]
    if ids is None or activation is None:
        return infer(given, *dense)
    if not ids.shape or activation.shape[:-1] not in (ids.shape[:-1], ids.shape):
        raise InvalidProblemError(
            f"expert_ids: expected the activation's leading axes and then top_k, or just those axes, got shape "
            f"{ids.shape} beside {activation.shape}"
        )
    if weight is None or len(weight.shape) < 2:
        raise InvalidProblemError("weight: expected a leading axis of experts, as there are expert_ids")
    of_one = (
        like and (like if name.startswith("activation") else like._replace(shape=like.shape[1:]))
        for name, like in zip(inputs, dense, strict=False)
    )
    shared = len(activation.shape) == len(ids.shape)
    routing = {
        "m": prod(ids.shape[:-1]),
        "experts": weight.shape[0],
        "top_k": ids.shape[-1],
        "shared_activation": shared,
    }
    return {**infer(given, *of_one), **routing, **given}


def bias_gradient(backward: Backward) -> Any:
    """It needs the weight and any `expert_ids` to have been saved."""
    ids = backward.saved["expert_ids"]
    return backward.sum_rows(backward.dy, *() if ids is None else (ids, backward.saved["weight"].shape[0]))

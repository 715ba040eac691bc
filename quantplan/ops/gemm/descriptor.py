"""What the descriptors and the Args of all GEMMs have."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from quantplan.core.accepts import Accepts, default
from quantplan.core.moved import GrownArgs
from quantplan.core.schema import (
    MAX_ELEMENTS,
    AnyCase,
    Extent,
    FloatElement,
    Integer,
    Model,
    PositiveExtent,
    Since,
    StoredElement,
)
from quantplan.interop.elements import ElementKind, ElementLike
from quantplan.ops.gated import Alpha, GatedActivationKind, GatedKindLike, GatePlace, Limit, fill_in_parameters
from quantplan_kernels.jobs.gemm.routing import MOST_EXPERTS

CODES = ElementKind.S8, ElementKind.FP8E4M3  # that the 8-bit tensor cores multiply

_MOST_SLOTS = 2**26  # with their padding, the kernels count them in 31 bits
_MOST_SUMMED = 1024  # experts of one token, whose sum is one chain of roundings


class AnyGemm(Model):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    element: FloatElement
    """Of the bias, the output and an activation that is not codes: f16, bf16 or f32."""
    m: Extent
    """The rows of the activation and of the output: the tokens."""
    n: Extent
    """The rows of the weight: the output features."""
    k: Extent
    """The columns of the activation and of the weight: the input features."""
    experts: Annotated[Annotated[Integer, Field(gt=0, le=MOST_EXPERTS)] | None, Since("0.2")] = None
    """If given, the weight, the bias and all that describes the weight have a leading axis of so many, up to 4096."""
    top_k: Annotated[PositiveExtent, Since("0.2")] = 1
    """With `experts`: how many each row meets. `output[i, j]` is row `i` times expert `expert_ids[i, j]`."""
    shared_activation: Annotated[bool, Since("0.2")] = True
    """With `experts`: if false, the activation is `(m, top_k, k)`, with a row for each entry of `expert_ids`."""
    sum_experts: Annotated[bool, Since("0.3")] = False
    """With `experts`: if true, a row's results are added up in order under its `routing_weights`, to give `(m, n)`."""
    gated: Annotated[Accepts[GatedKindLike | None, GatedActivationKind | None], Since("0.3")] = default(None)
    """A gated activation that is applied to the sums, which leaves the output with `n / 2` columns."""
    gate: Annotated[GatePlace, AnyCase, Since("0.3")] = "second"
    """With `gated`: whether the gates are the weight's second half of rows, its first, or its even rows."""
    alpha: Annotated[Alpha, Since("0.3")] = None
    """For `swiglu_clamped`, as in `GatedActivation`."""
    limit: Annotated[Limit, Since("0.3")] = None
    """For `swiglu_clamped`, as in `GatedActivation`."""
    constant_weight: Annotated[bool, Since("0.3")] = False
    """A promise that nothing queued on the stream writes the weight or its scales, so a kernel may fetch them early."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        m, n, k, experts, top_k = self.m, self.n, self.k, self.experts, self.top_k
        if max(m * n, m * k, n * k) > MAX_ELEMENTS:
            raise ValueError(f"m {m}, n {n} and k {k} make a matrix past the limit of 2^40 elements")
        if experts is None:
            if top_k != 1 or not self.shared_activation or self.sum_experts:
                raise ValueError("sum_experts, top_k and shared_activation need experts")
        elif m * top_k > _MOST_SLOTS:
            raise ValueError(f"m {m} times top_k {top_k} is past the limit of 2^26")
        elif max(experts * n * k, m * top_k * max(n, k)) > MAX_ELEMENTS:
            raise ValueError(f"experts {experts} and top_k {top_k} make an array past the limit of 2^40 elements")
        elif self.sum_experts and top_k > _MOST_SUMMED:
            raise ValueError(f"top_k {top_k} is past sum_experts' limit of {_MOST_SUMMED}")
        return self

    @model_validator(mode="after")
    def _check_gate(self) -> Self:
        if self.gated is None and self.gate != "second":
            raise ValueError("gate needs gated")
        if self.gated and self.n % 2:
            raise ValueError(f"gated splits the weight's rows in halves, so n must be even, not {self.n}")
        fill_in_parameters(self, self.gated)
        return self


class Gemm(AnyGemm):
    """A GEMM on a packed weight."""

    variable_m: Annotated[bool, Since("0.2")] = False
    """If true, the plan runs any number of rows from 0 to `m`, and `select` loads every kernel for that range."""
    transposed: Annotated[bool, Since("0.2")] = False
    """If true, `output[m, k] = activation[m, n] @ weight[n, k] + bias[k]`, which is the gradient of the activation."""
    activation_quantized: Annotated[Accepts[ElementLike | None, StoredElement | None], Since("0.3")] = default(None)
    """s8 or fp8e4m3, if the activation is such codes. Weights are then rounded to that type: see `row_scale`."""

    @model_validator(mode="after")
    def _check_operands(self) -> Self:
        if self.activation_quantized not in (None, *CODES):
            raise ValueError(f"activation_quantized must be one of {', '.join(CODES)}, not {self.activation_quantized}")
        if self.transposed and self.gated:
            raise ValueError("gated pairs the weight's rows, and so does not go with transposed")
        if self.transposed and self.activation_quantized and self.experts:
            raise ValueError("a transposed GEMM with experts takes no activation_quantized")
        return self


@dataclass(kw_only=True, slots=True)
class AnyGemmArgs(GrownArgs):
    activation: Any
    """`m` rows of `k` floats or codes, under any leading axes, and any one distance apart."""
    weight: Any
    """The weight, as it is stored."""
    bias: Any = None
    """`n` floats."""
    output: Any
    """Gets `m` rows of `n` floats, likewise."""
    expert_ids: Any = None
    """With `experts`: `m` rows of `top_k` i32, which are read on the device. One out of range gives a row of zeros."""
    routing_weights: Any = None
    """With `sum_experts`: an f32 for each of the `expert_ids`."""


@dataclass(kw_only=True, slots=True)
class GemmArgs(AnyGemmArgs):
    activation_scale: Any = None
    """With `activation_quantized`: an f32 for each row of the activation."""
    row_scale: Any = None
    """With `activation_quantized`: an f32 for each row of the weight, such as its largest magnitude over 127 or 448.

    A `transposed` GEMM sums along those rows, so it multiplies by the codes alone: multiply the activation by
    `row_scale` before quantizing it.
    """

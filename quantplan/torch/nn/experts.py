"""An MoE's whole feed-forward layer, on stacks of packed experts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from quantplan.core.plan import Descriptor
from quantplan.interop.torch_private import is_transforming
from quantplan.ops.gated import GatedActivationBackwardDescriptor, GatedActivationDescriptor, GatedKindLike
from quantplan.ops.gemm.problem import token_buckets
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.functions.activations import gated_activation
from quantplan.torch.nn.base import making_state
from quantplan.torch.nn.grouped import grouped_linear
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.nn.stacks import MixedStack, stack_of
from quantplan.torch.weights.packed_weight import PackedWeight
from quantplan.torch.weights.product import descriptors

_UNGATED = "relu2"


class LowRank(NamedTuple):
    """An adapter, which adds `b[e] @ a[e]` to the weight of expert `e`."""

    is_down: bool  # or else it has the rows of gate and up, in the order of the layer's `gate`
    a: Tensor
    b: Tensor


class Original(Protocol):
    """Another library's dense module, for which a `PackedExperts` stands. Weights go by their names in that module."""

    def holding(self, packed: "PackedExperts", dtype: torch.dtype | None) -> nn.Module:
        """Return such a module with the decoded weights."""

    def like(self, packed: "PackedExperts", name: str) -> Tensor:
        """Return a tensor with a weight's shape, type and device, which takes no memory."""

    def hollow(self, packed: "PackedExperts") -> nn.Module:
        """Return such a module whose weights are only like its own."""

    def low_rank(self, packed: "PackedExperts", name: str, left: Tensor, right: Tensor) -> LowRank:
        """Return the adapter that does what adding `left @ right` to a weight would."""


class PackedExperts(nn.Module):
    """`down(up * g(gate))` for each token's experts, summed under its routing weights.

    `gate_up` is a stack whose rows are both, in the order that `gate` tells; or else a stack for each, gate first.
    `kind`, `alpha` and `limit` are those of `gated_activation`, but any kind takes a `limit`, which bounds gate from
    above and up on both sides. With `kind="relu2"` there is no gate: `gate_up` is only up, and the layer is
    `down(relu(up) ** 2)`. `top_k` is only for `warm`.
    """

    def __init__(
        self,
        gate_up: PackedLinear | tuple[PackedLinear, PackedLinear],
        down: PackedLinear,
        *,
        kind: GatedKindLike | Literal["relu2"] = "swiglu",
        gate: Literal["first", "second", "even"] = "first",
        alpha: float | None = None,
        limit: float | None = None,
        top_k: int | None = None,
    ) -> None:
        super().__init__()
        given = gate_up if isinstance(gate_up, tuple) else (gate_up,)
        names = ("up",) if kind == _UNGATED else ("gate", "up") if isinstance(gate_up, tuple) else ("gate_up",)
        if len(given) != len(names):
            raise InvalidProblemError(f"gate_up: expected a stack for {' and one for '.join(names)}, got {len(given)}")
        for name, stack in (stacks := {"down": down, **dict(zip(names, given, strict=True))}).items():
            if not isinstance(stack, PackedLinear | MixedStack) or not stack.experts:
                raise InvalidProblemError(f"{name}: expected a stack of packed layers, got {stack!r}")
            inner = down.in_features * (2 if name == "gate_up" else 1)
            if stack is not down and stack._shape != (expected := (down.experts, inner, down.out_features)):
                raise InvalidProblemError(f"{name}: expected weights of shape {expected}, got {stack._shape}")
        if "gate_up" not in stacks and gate != "first":
            raise InvalidProblemError(f"gate: expected first, as gate and up are not in one stack, got {gate!r}")
        self._gating = _checked_gating(kind, gate, alpha, limit)
        is_packed = all(isinstance(one, PackedLinear) for one in stacks.values())
        self._is_plain = is_packed and kind != _UNGATED and not _clamps_first(self._gating)
        self.num_experts, self.top_k = down.experts, top_k
        for name in "gate_up", "gate", "up", "down":
            self.register_module(name, stacks.get(name))

    gate_up: PackedLinear | None
    gate: PackedLinear | None
    up: PackedLinear | None
    down: PackedLinear
    original: Original | None = None
    _is_plain = True  # whether it is packed GEMMs around a gated activation, and nothing else

    @classmethod
    def from_layers(
        cls, gate: Sequence[nn.Linear], up: Sequence[nn.Linear], down: Sequence[nn.Linear], **options: Any
    ) -> Self:
        """From three layers for each expert. Gate and up become one GEMM, unless a scale or order forbids it.

        Experts may differ in format, and some may be dense. Each format then takes a GEMM of its own.
        """
        gates, ups, downs = (stack_of(layers) for layers in (gate, up, down))
        return cls(joined(gates, ups), downs, **options)

    def settings(self) -> dict[str, Any]:
        """Its keywords, in plain values."""
        return {**self._gating, "top_k": self.top_k}

    def forward(
        self, hidden: Tensor, expert_ids: Tensor, routing_weights: Tensor, adapters: Sequence[LowRank] = ()
    ) -> Any:
        """Ids and weights have the leading axes of `hidden`, and then `top_k`. An id out of range adds nothing."""
        if expert_ids.shape != routing_weights.shape or expert_ids.shape[:-1] != hidden.shape[:-1]:
            shapes = f"{tuple(expert_ids.shape)} and {tuple(routing_weights.shape)}"
            raise InvalidProblemError(
                f"expert_ids and routing_weights: expected the leading axes of hidden, {tuple(hidden.shape[:-1])}, and "
                f"then top_k, got {shapes}"
            )
        ids = expert_ids.clamp(-1, self.num_experts).int() if expert_ids.dtype == torch.int64 else expert_ids
        tracked = (hidden, routing_weights, *self.parameters()) if torch.is_grad_enabled() else ()
        if adapters or not self._is_plain or is_transforming() or any(one.requires_grad for one in tracked):
            return self._in_steps(hidden, ids, routing_weights, adapters)
        if self.gate_up is None:
            inner = activate(
                torch.cat([stack(hidden, ids) for stack in (self.gate, self.up) if stack is not None], -1), self._gating
            )
        else:
            inner = self.gate_up(hidden, ids, **self._fused)
        return self.down(inner, ids, routing_weights.float())

    @property
    def _fused(self) -> dict[str, Any]:
        """The fields of a GEMM that applies the gate itself."""
        return {"gated" if name == "kind" else name: value for name, value in self._gating.items()}

    def _in_steps(self, hidden: Tensor, ids: Tensor, routing_weights: Tensor, adapters: Sequence[LowRank]) -> Tensor:
        """Work from the stacks' plain products, so that anything can come between them, and autograd can keep them."""

        def adapted(product: Tensor, input: Tensor, is_down: bool) -> Tensor:
            own = (grouped_linear(input, ids, one.a, one.b) for one in adapters if one.is_down == is_down)
            return sum(own, product)

        parts = [stack(hidden, ids) for stack in (self.gate_up, self.gate, self.up) if stack is not None]
        inner = adapted(torch.cat(parts, -1) if len(parts) > 1 else parts[0], hidden, False)
        inner = activate(inner, self._gating)
        each = adapted(self.down(inner, ids), inner, True)
        return (routing_weights.to(each.dtype).unsqueeze(-2) @ each).squeeze(-2)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings().items())

    def _descriptors(self, tokens: int, dtype: torch.dtype, backward: bool) -> Iterator[Descriptor[Any]]:
        if self.top_k is None:
            raise InvalidProblemError("top_k: expected one, as the kernels depend on it")
        yield from self._calls(tokens, self.top_k, dtype, backward)

    def _calls(self, tokens: int, top_k: int, dtype: torch.dtype, backward: bool) -> Iterator[Descriptor[Any]]:
        for name, stack in self.named_modules():
            if not isinstance(stack, PackedLinear):
                continue
            routing = {"top_k": top_k, "shared_activation": not name.startswith("down")}
            fused = {"down": {"sum_experts": True}, "gate_up": self._fused}.get(name) if self._is_plain else None
            if fused:
                yield from descriptors(stack.packed, tokens, dtype, False, **routing, **fused)
            if backward or not fused:
                yield from descriptors(stack.packed, tokens, dtype, backward, **routing)
        gating = self._gating | ({"limit": None} if _clamps_first(self._gating) else {})
        for m in token_buckets(tokens) if gating["kind"] != _UNGATED else ():
            fields: Any = {"element": dtype, "shape": (m, top_k, 2 * self.down.in_features), **gating}
            yield from (GatedActivationDescriptor(**fields), GatedActivationBackwardDescriptor(**fields))[
                : 1 + backward
            ]


def activate(inner: Tensor, settings: Mapping[str, Any]) -> Any:
    """Return the input of `down` from the rows of gate and up, for a `PackedExperts` with these settings."""
    gating = {name: value for name, value in settings.items() if name != "top_k"}
    if gating["kind"] == _UNGATED:
        return inner.relu().square()
    if _clamps_first(gating):
        limit, places = gating.pop("limit"), torch.arange(inner.shape[-1], device=inner.device)
        is_first = places % 2 == 0 if gating["gate"] == "even" else places < len(places) // 2
        is_gate = is_first != (gating["gate"] == "second")
        inner = inner.clamp(max=limit).where(is_gate, inner.clamp(-limit, limit))
    return gated_activation(inner, **gating)


def _clamps_first(gating: Mapping[str, Any]) -> bool:
    return "limit" in gating and gating["kind"] != "swiglu_clamped"


def _checked_gating(kind: Any, gate: Any, alpha: float | None, limit: float | None) -> dict[str, Any]:
    """Return the settings of the activation, in plain values and with its defaults."""
    if kind == _UNGATED:
        if (alpha, limit) != (None, None):
            raise InvalidProblemError(f"alpha and limit: expected None, as {kind} has neither")
        return {"kind": kind}
    common: Any = {"element": "f32", "shape": (2,), "gate": gate}
    desc = GatedActivationDescriptor(kind=kind, alpha=alpha, **common)
    if limit is not None:
        limit = GatedActivationDescriptor(kind="swiglu_clamped", limit=limit, **common).limit
    fields = {
        "kind": str(desc.kind),
        "gate": desc.gate,
        "alpha": desc.alpha,
        "limit": desc.limit if limit is None else limit,
    }
    return {name: value for name, value in fields.items() if value is not None}


def joined(gate: PackedLinear, up: PackedLinear) -> PackedLinear | tuple[PackedLinear, PackedLinear]:
    """One stack with the rows of both, if that can have just their values."""
    if isinstance(gate, MixedStack) or isinstance(up, MixedStack) or (gate.bias is None) != (up.bias is None):
        return gate, up
    with making_state():
        try:
            weight = PackedWeight.cat([gate.packed, up.packed])
        except InvalidProblemError:
            return gate, up
        bias = None if gate.bias is None else torch.cat([gate.bias, up.get_parameter("bias")], 1)
    return gate.from_packed(weight, bias).train(gate.training)

"""auto-round's own format, in which a layer is laid out as GPTQ or AWQ would have it."""

from collections.abc import Mapping
from typing import Any

from quantplan.checkpoints.awq import Awq
from quantplan.checkpoints.gptq import Gptq, TransposedIntegers
from quantplan.checkpoints.scheme import expect, matches
from quantplan.checkpoints.stored import Stored
from quantplan.torch import AffineLinear

_PACKINGS = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq", "auto"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], "awq"),
}


class AutoRound(TransposedIntegers):
    method = "auto-round"
    harmless = "backend"  # a choice of kernel
    bits: int
    group_size: int
    sym: bool
    packing_format: str = "auto_round:auto_gptq"
    extra_config: dict[str, dict[str, Any]] = {}  # noqa: RUF012  # for layers that differ, by their names or patterns

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        expect("packing_format", self.packing_format, *_PACKINGS)

    def layer(self, stored: Stored, name: str) -> AffineLinear:
        rule = {key: value for key, value in self._rule(stored.prefix[:-1], name).items() if value is not None}
        own = AutoRound.model_validate(self.model_dump(exclude={"extra_config"}) | rule)
        if (packing := _PACKINGS[own.packing_format]) == "awq":
            return Awq(bits=own.bits, group_size=own.group_size, zero_point=not own.sym).layer(stored, name)
        return Gptq(bits=own.bits, group_size=own.group_size, sym=own.sym, format=packing).layer(stored, name)

    def _rule(self, *names: str) -> Mapping[str, Any]:
        """A layer's own name counts before a pattern."""
        rules = self.extra_config
        matched = (one for one in rules if rules[one] and any(matches(f".*(?:{one})", name) for name in names))
        return next((rules[one] for found in (names, matched) for one in found if one in rules), {})

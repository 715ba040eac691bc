"""Moving an MLP's activation into the epilogue of its GEMM of gate and up.

That saves a launch, and lets the GEMM of down fetch its weights while the other still runs.
"""

from collections.abc import Iterator
from inspect import signature
from operator import getitem
from typing import Any

from torch import fx, nn

from quantplan.ops.gated import GatedKindLike
from quantplan.torch import PackedLinear


def fuse_gates(model: nn.Module) -> Iterator[Any]:
    """Do it wherever that leaves the MLP's result the same, and yield each `FusedLinear` that now has a gate."""
    for mlp in [*model.modules()]:
        fused = getattr(getattr(mlp, "gate_up_proj", None), "fused", None)
        if fused is None or len(fused.parts) > 1 or not isinstance(fused.parts[0], PackedLinear):
            continue
        for name, kind in [(name, _kind_of(one)) for name, one in mlp.named_modules()]:
            if kind and only_activates(mlp, name):
                fused.gate = {"gated": kind, "gate": "first"}
                mlp.set_submodule(name, nn.Identity())
                yield fused


def _kind_of(activation: Any) -> GatedKindLike | None:
    from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

    if type(activation) is GeluAndMul:
        return "geglu_tanh" if activation.approximate == "tanh" else "geglu"
    return "swiglu" if type(activation) is SiluAndMul else None


class _Tracer(fx.Tracer):
    """It looks into no module but those that wrap the activation."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = activation

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not self.activation.startswith(f"{module_qualified_name}.")


def only_activates(mlp: nn.Module, activation: str) -> bool:
    """Tell whether the module of that name takes just the output of `gate_up_proj`, and nothing else reads that.

    Some models scale the gate in between. A `forward` that has options or cannot be traced might do anything.
    """
    if len(signature(mlp.forward).parameters) != 1:
        return False
    try:  # as a child, since fx would pass over a `forward` that vLLM has set on the instance
        graph = _Tracer(f"0.{activation}").trace(nn.Sequential(mlp))
    except Exception:
        return False
    outputs, calls = (graph.find_nodes(op="call_module", target=f"0.{name}") for name in ("gate_up_proj", activation))
    if getattr(mlp.gate_up_proj, "return_bias", True):
        outputs = [part for pair in outputs for part in pair.users if part.users]
        if any((part.target, part.args[1:]) != (getitem, (0,)) for part in outputs):
            return False
    return len(outputs) == len(calls) == 1 and [*outputs[0].users] == calls

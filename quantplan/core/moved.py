"""Where the things that stored pickles name are now. Only pickles need this: nothing imports the old modules."""

import sys
from dataclasses import fields
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_LAYERS = "AffineLinear GgufLinear MxLinear Nf4Linear ScaledLinear"
_ERRORS = "BufferTooSmall Driver InvalidProblem MisalignedOperand QuantPlan Unsupported WorkspaceTooSmall "
_FUNCTIONS = (
    "compute_scale dequantize dynamic_quantize fake_quantize gated_activation gated_quantize gguf_dequantize gguf_gemm "
    "mx_dequantize mx_quantize nf4_dequantize nf4_gemm nf4_quantize quantize unary"
)
_MOVED = [  # within `quantplan`: the old module, the new one, and the names
    ("catalogue", "core.catalogue", "list_skus"),
    ("elements", "interop.elements", "ElementKind"),
    ("errors", "runtime.errors", _ERRORS.replace(" ", "Error ")),
    ("operands", "core.operands", "Operand"),
    ("operands", "core.moved", "Leeway"),
    ("plan", "core.plan", "Plan _select read_descriptor select"),
    ("selection", "core.selection", "Cost"),
    ("sku", "core.sku", "KernelSku PlanPreference PrecisionGuarantee"),
    ("tensor_ref", "interop.tensor_ref", "TensorRef"),
    ("vocabulary", "core.vocabulary", "ArchSku BackendKind MathPrecision OpCategory QuantizeKind"),
    ("torch.distributed", "torch.integrations.ddp", "_StopBroadcasts"),
    ("torch.embedding", "torch", "PackedEmbedding"),
    ("torch.experts", "torch", "PackedExperts"),
    ("torch.functions", "torch", _FUNCTIONS),
    ("torch.linear", "torch", "GgufLinear Nf4Linear swap_linears"),
    ("torch.modules", "torch", "FakeQuantize"),
    ("torch.quantized", "torch", "AffineLinear MxLinear"),
    ("torch.readers.bitsandbytes", "torch.readers", "read_bitsandbytes"),
    ("torch.readers.compressed_tensors", "torch.readers", "read_compressed_tensors"),
    ("torch.readers.fp8", "torch.readers", "read_fp8"),
    ("torch.readers.gguf", "torch.readers", "read_gguf"),
    ("torch.readers.gptq", "torch.readers", "read_awq read_gptq"),
    ("torch.scaled", "torch", "ScaledLinear"),
    ("torch.scaled", "core.moved", "_Scheme"),
    ("torch.sharding", "torch", "shardable"),
    ("torch.swapping", "torch", "swap_linears"),
    ("torch.training", "torch.qat.linear", "FakeQuantizedLinear MxRounding"),
    ("torch.warming", "torch", "warm"),
    ("transformers.adapters", "torch.integrations.peft", "_merge_into_dense"),
    ("transformers.layers", "torch", _LAYERS),
    ("transformers.methods", "torch.integrations.methods", "OwnMethod"),
]
_STILL_THERE = "torch.functions", "transformers.layers"  # which take `former_name` as their `__getattr__`


class Leeway:
    """What an `Operand` of 0.1.0 holds, and nothing reads."""

    def __new__(cls, *fields: Any) -> "Leeway":
        return super().__new__(cls)


class _Scheme:
    """The settings of a `ScaledLinear` of 0.2.0."""


def former_name(module: str, name: str) -> Any:
    for old, new, names in _MOVED:
        if f"quantplan.{old}" == module and name in names.split():
            return getattr(import_module(f"quantplan.{new}"), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def let_pickles_open() -> None:
    """`pickle` asks `sys.modules` first, and then the module for the name."""
    for old in {f"quantplan.{old}" for old, _, _ in _MOVED if old not in _STILL_THERE}:
        vars(sys.modules.setdefault(old, ModuleType(old)))["__getattr__"] = partial(former_name, old)


class GrownArgs:
    """Args that have gained a field. A pickle from before that gets its default."""

    __slots__ = ()

    def __setstate__(self: Any, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        for name, value in {**{one.name: one.default for one in fields(self)}, **(state[0] or {}), **state[1]}.items():
            setattr(self, name, value)

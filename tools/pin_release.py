"""Write `tests/releases/<version>/`. Run `python -m tools.pin_release` at a release.

Each saved object is stored with its source: the expression that builds it anew, from promised names.
"""

import io
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.ops.gemm import Gemm
from quantplan.reference import gemm, gptq, learnable, scaled_gemm
from quantplan.transformers import QuantplanConfig
from quantplan.verification.findings import gemm_inputs
from tools.public_interface import build, commands, describe, interface, parameters, promised, schemas

RELEASES = Path(__file__).parent.parent / "tests/releases"
GPUS = "sm_80", "sm_89", "sm_90"

FLOATS = "element='f32', shape=(4, 64)"
SIZES = "element='f32', m=4, n=8, k=64"
OPS = {  # a key's first word names the op
    "Quantize": f"kind='per_group', group_size=32, quantized='u4', {FLOATS}",
    "Dequantize": f"kind='per_block', block_shape=(2, 32), {FLOATS}",
    "FakeQuantize": f"kind='per_channel', axis=0, {FLOATS}",
    "QuantizeBackward": f"kind='per_tensor', q_min=-7, q_max=7, {FLOATS}",
    "DequantizeBackward": "kind='per_token', scale_element='f16', element='f16', shape=(4, 64)",
    "FakeQuantizeBackward": f"kind='per_tensor', division='reciprocal', {FLOATS}",
    "ComputeScale": f"kind='per_channel', axis=0, {FLOATS}",
    "DynamicQuantize": f"kind='per_token', quantized='u8', mode='asymmetric', {FLOATS}",
    "GatedQuantize": f"kind='per_tensor', {FLOATS}",
    "MxQuantize": f"format='mxfp4', {FLOATS}",
    "MxDequantize": f"format='mxfp4', {FLOATS}",
    "Unary": f"kind='elu', params=(0.5,), {FLOATS}",
    "UnaryBackward": f"kind='gelu', {FLOATS}",
    "GatedActivation": f"kind='swiglu', {FLOATS}",
    "GatedActivationBackward": f"kind='glu', axis=0, {FLOATS}",
    "Nf4Quantize": "block_size=32, element='f16', shape=(4, 64)",
    "Nf4Dequantize": FLOATS,
    "GgufDequantize": "format='Q4_K', element='f32', shape=(2, 256)",
    "Nf4Gemm": SIZES,
    "GgufGemm": f"format='Q8_0', {SIZES}",
    "AffineGemm": f"kind='per_group', group_size=32, quantized='u4', {SIZES}",
    "MxGemm": f"format='mxfp4', {SIZES}",
    "ScaledGemm": SIZES,
    "Nf4Gemm with experts": f"experts=3, top_k=2, levels='fp4', variable_m=True, {SIZES}",
    "GgufGemm transposed": f"format='Q4_0', transposed=True, {SIZES}",
    "GgufQuantize": f"format='Q8_0', {FLOATS}",
    "MxFakeQuantize": f"format='nvfp4', {FLOATS}",
    "RmsNormQuantize": f"kind='per_token', {FLOATS}",
    "LearnableFakeQuantizeBackward": f"kind='per_token', {FLOATS}",
    "Quantize stochastic": f"kind='per_token', rounding='stochastic', {FLOATS}",
    "GatedActivation clamped": f"kind='swiglu_clamped', gate='even', {FLOATS}",
    "GatedActivation with tanh": f"kind='geglu_tanh', {FLOATS}",
    "GgufGemm in s8": f"format='Q4_0', activation_quantized='s8', constant_weight=True, {SIZES}",
    "MxGemm gated": f"format='mxfp4', gated='swiglu_clamped', gate='even', alpha=1.5, limit=6.0, {SIZES}",
    "Nf4Gemm summing experts": f"experts=3, top_k=2, sum_experts=True, shared_activation=False, {SIZES}",
    "ScaledGemm gated": f"gated='reglu', gate='first', {SIZES}",
    "Gptq": "element='f32', n=8, k=16, level_count=15",
}
DESCRIPTORS = {op: f"qp.{op.split()[0]}Descriptor({fields})" for op, fields in OPS.items()}
NF4 = "qt.Nf4Linear.from_linear(Linear(64, 64))"
Q4_0 = "qt.GgufLinear.from_linear(Linear(64, 64), format='Q4_0')"
U4 = "qt.AffineLinear.from_linear(Linear(64, 64), quantized='u4', group_size=32)"
EXPERTS = f"qt.PackedExperts.from_layers(*[[{NF4} for _ in range(3)] for _ in range(3)])"
STACK = f"qt.PackedLinear.stack([{Q4_0} for _ in range(3)])"
MIXTURES = [
    EXPERTS,
    f"qt.quantize_activations({EXPERTS}, min_tokens=0)",
    f"qt.PackedExperts.from_layers(*[[{NF4}, {Q4_0}, Linear(64, 64)] for _ in range(3)], kind='geglu_tanh', limit=0.5)",
    f"qt.PackedExperts({STACK}, {STACK}, kind='relu2')",
]
EMBEDDING = f"qt.PackedEmbedding({NF4})"
LAYERS = [
    "qt.FakeQuantize(axis=0)",
    "qt.FakeQuantize(axis=0, momentum=0.25, channels=4)",
    "qt.FakeQuantize(axis=0, channels=4, learnable=True)",
    "qt.FakeQuantizedLinear(64, 8, weight={'axis': 0}, activation={'kind': 'per_token'})",
    "qt.GgufLinear.from_linear(Linear(64, 8), format='Q4_0')",
    "qt.AffineLinear.from_linear(Linear(64, 8), quantized='u4', group_size=32)",
    "qt.MxLinear.from_linear(Linear(64, 8), format='nvfp4')",
    "qt.ScaledLinear.from_linear(Linear(64, 8))",
    "qt.ScaledLinear.from_linear(Linear(64, 8), quantized='fp8e4m3', activation_scale=0.01)",
    NF4,
    f"qt.quantize_activations({U4}, 's8', min_tokens=0, backward=True)",
    f"qt.quantize_activations({Q4_0}, 'fp8e4m3', min_tokens=2)",
    *MIXTURES,
    EMBEDDING,
]
WEIGHTS = [
    *(f"{layer}.packed" for layer in (NF4, Q4_0, STACK)),
    f"{U4}.packed.rows(8, 24).columns(32, 64)",
    "qt.MxLinear.from_linear(Linear(64, 8), format='nvfp4').packed",
    "qt.PackedWeight.cat([qt.ScaledLinear.from_linear(Linear(64, 8)).packed for _ in range(2)])",
    f"qt.quantize_activations({U4}, min_tokens=0).packed",
]
MOE_SIZES = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
SAVED_MODELS = {  # a type of model, its weights' format, and any activations' type
    "llama in w4a16": {},
    "llama in w8a8": {},
    "llama in Q4_0 with s8": {},
    "qwen3_moe in mxfp4": MOE_SIZES,
    "qwen3_moe in nf4 with s8": MOE_SIZES,
}
MODEL_SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
VALUES = [
    "qp.PlanPreference()",
    "qp.PlanPreference(max_workspace_bytes=64, allow_sm90a=False, prefer_backend='cuda', variant='dot')",
    "qp.Cost(1024, 256)",
    f"qp.Nf4GemmDescriptor(activation_quantized='fp8e4m3', {SIZES})",
    "qp.Operand((4, 64), qp.ElementKind.F32, 'input', True)",
    "qp.TensorRef(4096, 1024, (4, 64), (64, 1), 'f32', 'cpu')",
    "qp.BufferTooSmallError('input', 8, 4)",
    "qp.WorkspaceTooSmallError('workspace', 8, 0)",
    "qt.Nf4Linear.from_linear",
    "qtf.QuantplanConfig('w4a16', '*.down_proj', group_size=64)",
]


def problems() -> Iterator[tuple[str, tuple[str, ...]]]:
    """Sources of lists of descriptors, and their devices. Few are for the CPU, where selecting compiles."""
    for source in DESCRIPTORS.values():
        yield f"[{source}]", ("cpu", *GPUS)
    for element in ("f16", "bf16", "f32"):
        yield f"[qp.Nf4GemmDescriptor(element={element!r}, m=m, n=8, k=64) for m in (1, 4096)]", ("cpu",)
    rows = 1, *(edge + step for edge in (4, 8, 28, 48, 64, 128) for step in (-1, 0, 1)), 512, 4096
    weights = [("Nf4", f"block_size={size}, k={k}") for size in (32, 64) for k in (63, 64, 4096, 4097, 4098)]
    weights += [("Gguf", f"format={one!r}, k={k}") for one in ("Q4_0", "Q4_K", "Q6_K", "IQ2_XS") for k in (256, 4096)]
    weights += [("Affine", "kind='per_group', group_size=128, quantized='u4', k=4096")]
    weights += [("Mx", "format='nvfp4', k=4096"), ("Nf4", "experts=8, top_k=2, k=4096")]
    weights += [("Scaled", f"quantized={one!r}, k=4096") for one in ("s8", "fp8e4m3")]
    weights += [("Nf4", f"activation_quantized={one!r}, k=4096") for one in ("s8", "fp8e4m3")]
    weights += [("Nf4", "experts=8, top_k=2, sum_experts=True, k=4096")]
    for (stem, fields), element, n in product(weights, ("f16", "bf16", "f32"), (7, 256, 4096, 32768)):
        yield f"[qp.{stem}GemmDescriptor({fields}, element={element!r}, n={n}, m=m) for m in {rows}]", GPUS
    for element in ("f16", "bf16", "f32"):
        yield f"[qp.Nf4GemmDescriptor(gated='swiglu', element={element!r}, n=8192, k=4096, m=m) for m in {rows}]", GPUS


def guarantees() -> dict[str, Any]:
    """For each source and device, an index into `distinct` for each descriptor."""
    distinct: dict[Any, int] = {}
    found: dict[str, Any] = {}
    for source, devices in problems():
        for device in devices:
            given = [qp.select(desc, device=device).precision_guarantee for desc in build(source)]
            found.setdefault(source, {})[device] = [distinct.setdefault(one, len(distinct)) for one in given]
    return {"distinct": [one.model_dump(mode="json") for one in distinct], **found}


def pickles(operand: qp.Operand) -> bool:
    """Some of those that may be given as a number do not."""
    with suppress(AttributeError, pickle.PicklingError):
        return bool(pickle.dumps(operand))
    return False


def values() -> Iterator[str]:
    """The source of each kind of public thing that pickles, plans and modules aside."""
    yield from (*VALUES, *DESCRIPTORS.values())
    for name, thing in promised().items():
        if callable(thing):
            yield name
        if not isinstance(thing, type):
            continue
        if issubclass(thing, Enum):
            yield f"tuple({name}[member] for member in {list(thing.__members__)})"
        elif issubclass(thing, Exception) and "parameters" not in describe(thing):
            yield f"{name}('a message')"
        elif issubclass(thing, tuple) or name.endswith("Args"):
            yield f"{name}({', '.join(f'{field}={place}' for place, field in enumerate(parameters(thing)))})"
    for source in DESCRIPTORS.values():
        plan = qp.select(build(source), device="sm_90")
        for name, operand in plan.operands.items():
            if pickles(operand):
                yield f"qp.select({source}, device='sm_90').operands[{name!r}]"
    yield f"qp.KernelSku(**{plan.sku.model_dump(mode='json')})"
    yield f"qp.PrecisionGuarantee(**{plan.precision_guarantee.model_dump(mode='json')})"


def sample(name: str, operand: qp.Operand, rng: np.random.Generator) -> Any:
    """Floats are at most 2 in size, and bytes are too low to make an infinite scale."""
    dtype = np.dtype({"f32": "f4", "f16": "f2", "s8": "i1", "u8": "u1", "i32": "i4", "i64": "i8"}[operand.element])
    if operand.role == "output":
        return np.zeros(operand.shape, dtype)
    if "scale" in name or name == "absmax":
        low, high = (0.01, 0.2) if dtype.kind == "f" else (120, 135)
    else:
        low, high = (-2, 2) if dtype.kind == "f" else (0, 4 if name == "zero_point" else 64)
    return np.array(rng.uniform(low, high, operand.shape)).astype(dtype)


def tolerance(plan: Any, inputs: dict[str, Any], name: str, output: Any) -> Any:
    """How far apart two results may lie if both keep the guarantee, or `None` if they have the same bits."""
    desc, guarantee = plan.descriptor, plan.precision_guarantee
    if guarantee.max_ulp == 0 and name == "output":
        return None
    if guarantee.max_relative_error and name != "d_input":
        truth: Any = scaled_gemm.truth if isinstance(desc, qp.ScaledGemmDescriptor) else gemm.truth
        terms = truth(desc, **inputs) if name == "output" else learnable.sums(desc, **inputs)[name]
        return 2 * guarantee.max_relative_error * terms.magnitude
    if not guarantee.max_ulp:
        return None
    if output.dtype.kind != "f":
        return 2 * guarantee.max_ulp
    # A gate's error is scaled by up to two other inputs, and the result is rounded once more.
    return 2 * ((2 * guarantee.max_ulp + 1) * np.spacing(abs(output)) + 4 * (guarantee.max_abs_error or 0))


def plan_case(op: str) -> dict[str, Any]:
    plan, rng = qp.select(build(DESCRIPTORS[op]), device="cpu"), np.random.default_rng(0)
    left_out = "scale_ub", "valid_rows", "column_order", "importance"  # they hide the data, or start a search
    arrays = {name: sample(name, one, rng) for name, one in plan.operands.items() if name not in left_out}
    arrays |= gemm_inputs(rng, plan.descriptor) if isinstance(plan.descriptor, Gemm) else {}
    arrays |= gptq.plausible_inputs(plan.descriptor, rng) if op == "Gptq" else {}
    plan.run(build(f"qp.{op.split()[0]}Args")(**arrays), workspace=np.empty(plan.workspace_size, np.uint8))
    inputs = {name: one for name, one in arrays.items() if plan.operands[name].role == "input"}
    outputs = {name: (one, tolerance(plan, inputs, name, one)) for name, one in arrays.items() if name not in inputs}
    return {"source": DESCRIPTORS[op], "plan": pickle.dumps(plan, 4), "inputs": inputs, "outputs": outputs}


def saved_by_torch(thing: Any) -> bytes:
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


@torch.no_grad()
def model_case(source: str) -> dict[str, Any]:
    torch.manual_seed(0)
    layer, x, others = build(source), torch.randn(4, 64), []
    if source in MIXTURES:
        others = [torch.randint(3, (4, 2)), torch.rand(4, 2)]
    x = torch.arange(4) if source == EMBEDDING else x
    layer(x.flip(0) * 2, *others)  # for a running range to see
    model = torch.nn.Sequential(layer).eval()
    output = layer(x, *others).numpy()
    return {
        "model": saved_by_torch(model),
        "state": saved_by_torch(model.state_dict()),
        "attributes": {name: one for name, one in vars(layer).items() if not name.startswith("_")},
        "input": x.numpy(),
        "others": [one.numpy() for one in others],
        "output": (output, None if isinstance(layer, qt.FakeQuantize | qt.PackedEmbedding) else after_sums(output)),
    }


@torch.no_grad()
def weight_case(source: str) -> dict[str, Any]:
    torch.manual_seed(0)
    weight = build(source)
    x, ids = torch.randn(4, weight.shape[-1]), torch.randint(3, (4, 2)) if len(weight.shape) == 3 else None
    output = qt.packed_linear(x, weight, expert_ids=ids).numpy()
    return {
        "weight": saved_by_torch(weight),  # torch cannot read FP8 tensors from a plain pickle
        "values": weight.dequantize().numpy(),
        "input": x.numpy(),
        "expert_ids": None if ids is None else ids.numpy(),
        "output": (output, after_sums(output)),
    }


def after_sums(output: Any) -> Any:
    """A tolerance far above what the order of f32 sums changes, and far below what a misread weight does."""
    return 1e-3 * abs(output).max()


@torch.no_grad()
def folder_case(name: str) -> dict[str, Any]:
    """What `save_pretrained` writes for a model that was quantized while loading."""
    torch.manual_seed(0)
    (model_type, format, *activations), tokens = name.split()[::2], torch.tensor([[3, 14, 15, 9]])
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
    config = AutoConfig.for_model(model_type, **MODEL_SIZES, **heads, **SAVED_MODELS[name])
    with TemporaryDirectory() as dense, TemporaryDirectory() as packed:
        AutoModelForCausalLM.from_config(config).save_pretrained(dense)  # type: ignore[no-untyped-call]
        model = AutoModelForCausalLM.from_pretrained(dense, quantization_config=QuantplanConfig(format))
        if activations:
            qt.quantize_activations(model, *activations, min_tokens=0)
        model.save_pretrained(packed)
        files, logits = {one.name: one.read_bytes() for one in Path(packed).iterdir()}, model(tokens).logits.numpy()
    return {"files": files, "input": tokens.numpy(), "output": (logits, after_sums(logits))}


def as_json(entries: dict[str, Any]) -> bytes:
    """A line for each entry."""
    lines = (f"{json.dumps(name)}: {json.dumps(one, separators=(',', ':'))}" for name, one in entries.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def main() -> None:
    folder = RELEASES / qp.__version__
    if folder.exists():
        raise SystemExit(f"{folder} exists: a release is pinned once")
    if missing := {name.removesuffix("Descriptor") for name in qp.__all__ if name.endswith("Descriptor")} - set(OPS):
        raise SystemExit(f"add to OPS: {', '.join(sorted(missing))}")
    # The outer pickles hold only builtins and NumPy arrays, so each inner one opens or fails by itself.
    files = {
        "interface.json": as_json(dict(interface())),
        "commands.json": as_json(commands()),
        "schemas.json": as_json(schemas()),
        "descriptors.json": as_json({source: build(source).model_dump_json() for source in DESCRIPTORS.values()}),
        "guarantees.json": as_json(guarantees()),
        "values.pickle": pickle.dumps({source: pickle.dumps(build(source), 4) for source in values()}, 4),
        "plans.pickle": pickle.dumps({op: plan_case(op) for op in OPS}, 4),
        "models.pickle": pickle.dumps({source: model_case(source) for source in LAYERS}, 4),
        "weights.pickle": pickle.dumps({source: weight_case(source) for source in WEIGHTS}, 4),
        "folders.pickle": pickle.dumps({name: folder_case(name) for name in SAVED_MODELS}, 4),
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    print(f"pinned {Path(qp.__file__).parent} in {folder}")


if __name__ == "__main__":
    main()

"""Write `tests/releases/<version>/` for the quantplan that is imported. Run `python tools/pin_release.py` at a release.

Only promised names are used. Each saved object is stored with its source: the expression that builds it anew.
"""

import argparse
import inspect
import io
import json
import pickle
import runpy
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import product
from pathlib import Path
from typing import Any, get_args
from unittest import mock

import numpy as np
import torch
from pydantic import BaseModel

import quantplan as qp
import quantplan.torch as qt

RELEASES = Path(__file__).parent.parent / "tests/releases"
MODULES = {"qp": qp, "qp.functional": qp.functional, "qt": qt, "qt.compat": qt.compat}
GPUS = "sm_80", "sm_89", "sm_90"
REQUIRED, OPTIONAL = "required", "optional"  # in place of a default's `repr`

FLOATS = "element='f32', shape=(4, 64)"
OPS = {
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
    "Nf4Gemm": "element='f32', m=4, n=8, k=64",
    "GgufGemm": "format='Q8_0', element='f32', m=4, n=8, k=64",
}
DESCRIPTORS = {op: f"qp.{op}Descriptor({fields})" for op, fields in OPS.items()}
LAYERS = [
    "qt.FakeQuantize(axis=0)",
    "qt.FakeQuantize(axis=0, momentum=0.25, channels=4)",
    "qt.Nf4Linear(64, 8)",
    "qt.GgufLinear(64, 8, format='Q8_0')",
]
VALUES = [
    "qp.PlanPreference()",
    "qp.PlanPreference(max_workspace_bytes=64, allow_sm90a=False, prefer_backend='cuda', variant='dot')",
    "qp.Cost(1024, 256)",
    "qp.Operand((4, 64), qp.ElementKind.F32, 'input', True)",
    "qp.TensorRef(4096, 1024, (4, 64), (64, 1), 'f32', 'cpu')",
    "qp.BufferTooSmallError('input', 8, 4)",
    "qp.WorkspaceTooSmallError('workspace', 8, 0)",
    "qt.Nf4Linear.from_linear",
]


def build(source: str) -> Any:
    return eval(source, {"qp": qp, "qt": qt})


def promised() -> dict[str, Any]:
    return {f"{prefix}.{name}": getattr(one, name) for prefix, one in MODULES.items() for name in one.__all__}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("quantplan")


def shown(default: Any) -> str:
    if default is inspect.Parameter.empty:
        return REQUIRED
    return default.__name__ if callable(default) else repr(default.value if isinstance(default, Enum) else default)


def parameters(function: Any) -> dict[str, list[str]]:
    """Each parameter's kind and default, in order. A model's fields and the keys of `**fields` count as keywords."""
    if isinstance(function, type) and issubclass(function, BaseModel):
        return {
            name: ["KEYWORD_ONLY", REQUIRED if one.is_required() else shown(one.get_default(call_default_factory=True))]
            for name, one in function.model_fields.items()
        }
    found = {}
    for name, one in inspect.signature(function).parameters.items():
        if one.kind is one.VAR_KEYWORD and get_args(one.annotation):
            (keys,) = get_args(one.annotation)
            for key in keys.__annotations__:
                found[key] = ["KEYWORD_ONLY", REQUIRED if key in keys.__required_keys__ else OPTIONAL]
        elif name != "self" and not name.startswith("_"):
            variadic = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            found[name] = [one.kind.name, OPTIONAL if variadic else shown(one.default)]
    return found


def attributes(kind: type) -> list[str]:
    """The public names that quantplan's own classes define or declare."""
    names = {name for base in filter(is_ours, kind.__mro__) for name in vars(base) | inspect.get_annotations(base)}
    return sorted(name for name in names if not name.startswith("_"))


def describe(thing: Any) -> dict[str, Any]:
    about: dict[str, Any] = {}
    if isinstance(thing, type):
        public = [base for base in thing.__mro__[1:-1] if not is_ours(base) or base in promised().values()]
        about["bases"] = [base.__name__ for base in public if base.__name__ not in ("Generic", "ReprEnum")]
        about["attributes"] = attributes(thing)
        if issubclass(thing, Enum):
            about["attributes"] = [name for name in about["attributes"] if name not in thing.__members__]
            return about | {"members": {name: member.value for name, member in thing.__members__.items()}}
        if issubclass(thing, tuple):
            about["length"] = len(parameters(thing))
    if callable(thing):
        with suppress(ValueError):  # a plain exception has no signature
            about["parameters"] = parameters(thing)
    return about


def interface() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, thing in promised().items():
        yield name, (about := describe(thing))
        for attribute in about.get("attributes", ()):
            if callable(method := getattr(thing, attribute, None)):
                yield f"{name}.{attribute}", describe(method)


def commands() -> dict[str, dict[str, list[str]]]:
    """The arguments of the command and of each subcommand, in the form that `parameters` has."""
    catch = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with catch as parse, suppress(SystemExit):
        runpy.run_module("quantplan", run_name="__main__")
    parsers, found = [parse.call_args.args[0]], {}
    for parser in parsers:
        arguments = found[parser.prog] = {}
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
                continue
            for name in action.option_strings or [f"#{sum(name.startswith('#') for name in arguments)}"]:
                takes = 1 if action.nargs is None else action.nargs
                arguments[name] = [f"takes {takes}", REQUIRED if action.required else OPTIONAL]
    return found


def schemas() -> dict[str, str]:
    ours = (one for one in torch._C._jit_get_all_schemas() if one.name.startswith("quantplan::"))
    return dict(sorted((one.name.removeprefix("quantplan::"), str(one)) for one in ours))


def problems() -> Iterator[tuple[str, tuple[str, ...]]]:
    """Sources of lists of descriptors, and their devices. Few are for the CPU, where selecting compiles."""
    for source in DESCRIPTORS.values():
        yield f"[{source}]", ("cpu", *GPUS)
    for element in ("f16", "bf16", "f32"):
        yield f"[qp.Nf4GemmDescriptor(element={element!r}, m=m, n=8, k=64) for m in (1, 4096)]", ("cpu",)
    rows = 1, *(edge + step for edge in (4, 8, 28, 48, 64, 128) for step in (-1, 0, 1)), 512, 4096
    weights = [("Nf4", f"block_size={size}, k={k}") for size in (32, 64) for k in (63, 64, 4096, 4097, 4098)]
    weights += [("Gguf", f"format={one!r}, k={k}") for one in ("Q4_0", "Q4_K", "Q6_K", "IQ2_XS") for k in (256, 4096)]
    for (stem, fields), element, n in product(weights, ("f16", "bf16", "f32"), (7, 256, 4096, 32768)):
        yield f"[qp.{stem}GemmDescriptor({fields}, element={element!r}, n={n}, m=m) for m in {rows}]", GPUS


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


def product_tolerance(desc: Any, activation: Any, weight: Any, bias: Any, absmax: Any = None) -> Any:
    if absmax is None:
        decoded = qp.functional.gguf_dequantize(weight, format=desc.format, shape=(desc.n, desc.k))
    else:
        decoded = qp.functional.nf4_dequantize(weight, absmax, block_size=desc.block_size, shape=(desc.n, desc.k))
    bound = qp.select(desc, device="cpu").precision_guarantee.max_relative_error
    return 2 * bound * (abs(activation) @ abs(decoded).T + abs(bias))


def tolerance(plan: Any, inputs: dict[str, Any], output: Any) -> Any:
    """How far apart two results may lie if both keep the guarantee, or `None` if they have the same bits."""
    guarantee = plan.precision_guarantee
    if guarantee.max_relative_error:
        return product_tolerance(plan.descriptor, **inputs)
    if not guarantee.max_ulp:
        return None
    if output.dtype.kind != "f":
        return 2 * guarantee.max_ulp
    # A gate's error is scaled by up to two other inputs, and the result is rounded once more.
    return 2 * ((2 * guarantee.max_ulp + 1) * np.spacing(abs(output)) + 4 * (guarantee.max_abs_error or 0))


def plan_case(op: str) -> dict[str, Any]:
    plan, rng = qp.select(build(DESCRIPTORS[op]), device="cpu"), np.random.default_rng(0)
    limits = "scale_ub", "valid_rows"  # they would hide the data
    arrays = {name: sample(name, one, rng) for name, one in plan.operands.items() if name not in limits}
    plan.run(build(f"qp.{op}Args")(**arrays), workspace=np.empty(plan.workspace_size, np.uint8))
    inputs = {name: one for name, one in arrays.items() if plan.operands[name].role == "input"}
    outputs = {name: (one, tolerance(plan, inputs, one)) for name, one in arrays.items() if name not in inputs}
    return {"source": DESCRIPTORS[op], "plan": pickle.dumps(plan, 4), "inputs": inputs, "outputs": outputs}


def saved_by_torch(thing: Any) -> bytes:
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


@torch.no_grad()
def model_case(source: str) -> dict[str, Any]:
    torch.manual_seed(0)
    layer, x, allowed = build(source), torch.randn(4, 64), None
    if hasattr(layer, "from_linear"):
        layer = layer.from_linear(torch.nn.Linear(64, 8))
        tensors = {name: one.numpy() for name, one in layer.state_dict().items() if name != "layout"}
        desc = build(DESCRIPTORS[type(layer).__name__.replace("Linear", "Gemm")])
        allowed = product_tolerance(desc, x.numpy(), **tensors)
    model = torch.nn.Sequential(layer)
    model(torch.randn(4, 64))  # for a running range to see
    model.eval()
    return {
        "model": saved_by_torch(model),
        "state": saved_by_torch(model.state_dict()),
        "attributes": {name: one for name, one in vars(layer).items() if not name.startswith("_")},
        "input": x.numpy(),
        "output": (model(x).numpy(), allowed),
    }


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
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    print(f"pinned {Path(qp.__file__).parent} in {folder}")


if __name__ == "__main__":
    main()

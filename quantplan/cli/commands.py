"""What each subcommand finds out, as data and as text."""

import platform
import random
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice, zip_longest
from math import prod
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate
from tqdm import tqdm

from quantplan import __version__
from quantplan.cli.quantize import quantize_file
from quantplan.cli.quantize.mixtures import CHOICES
from quantplan.core.catalogue import Entry, entries
from quantplan.core.plan import Descriptor, Plan, read_descriptor, select
from quantplan.core.saved import MOST_BYTES
from quantplan.core.sku import KernelSku, PlanPreference, PrecisionGuarantee
from quantplan.interop.devices import device_name, open_device
from quantplan.ops.unary import UnaryDescriptor
from quantplan.runtime import cache, cublas, cuda, driver
from quantplan.runtime.errors import InvalidProblemError, QuantPlanError, UnsupportedError
from quantplan.runtime.threads import thread_count
from quantplan_kernels.dsl.cpu.machine import host_cpu

_MOST_JOBS_ON_A_GPU = 12  # each has a context of half a gigabyte
_SM_WITH_NO_GPU = 90
_SCHEMES = {
    "compressed-tensors": "It is compressed-tensors, which vLLM and transformers open.",
    "quantplan": "It is in quantplan's own scheme, so vLLM and transformers open it only with quantplan. {reason}.",
    "dense": "It is dense, as the model was.",
}


class Report(NamedTuple):
    data: Any
    text: Callable[[], str]
    breached: bool = False


def info(options: Namespace) -> Report:
    """Show versions, devices and the cache, try each compiler, and say what to install if CUDA is unusable."""
    packages = "numpy", "pydantic", "gguf", *cuda.TOOLS, "cuda-bindings", "nvmath-python", "torch"
    versions = {"quantplan": __version__, "python": platform.python_version(), **cache.versions(packages)}
    devices = {"cpu": f"{host_cpu().name}, {thread_count()} threads"}
    sm = _SM_WITH_NO_GPU
    try:
        devices |= {f"cuda:{index}": driver.describe(index) for index in range(driver.call("cuDeviceGetCount"))}
        sm, lack = open_device(device_name("cuda")).sm, None
    except QuantPlanError as error:
        lack = str(error)
    compilers = {"cpu": _compiler_fault("cpu"), "cuda": _compiler_fault(f"sm_{sm}")}
    lack = lack or compilers["cuda"]
    state = f"unusable: {lack}" if lack else cublas.absence() or "usable"
    verdicts = {name: f"unusable: {fault}" if fault else "usable" for name, fault in compilers.items()}
    sizes = [entry.stat().st_size for entry in cache.directory().glob("*") if entry.is_file()]
    stored = {"directory": str(cache.directory()), "kernels": len(sizes), "bytes": sum(sizes)}
    rows = [*versions.items(), *devices.items(), ("CPU compiler", verdicts["cpu"]), ("CUDA compiler", verdicts["cuda"])]
    rows += [("CUDA", state), ("cache", "{directory}: {kernels} kernels, {bytes:,} bytes".format(**stored))]
    data = {"versions": versions, "devices": devices, "compilers": verdicts, "cuda": state, "cache": stored}
    return Report(data, partial(_table, rows))


def skus(options: Namespace) -> Report:
    """List the kernels and their guarantees, or with no filter a summary. --device sm_90 needs no GPU."""
    device = _device(options)
    found = [entry.sku for entry in _entries(options, device)]
    if not (options.json or options.op or options.element or options.category or options.match):
        return Report(None, partial(_summary, found, device))
    rows = ([s.id, s.backend, s.precision_guarantee.math_precision, _in_words(s.precision_guarantee)] for s in found)
    text = partial(_table, rows, "SKU", "Back end", "Arithmetic", "Guarantee")
    return Report([sku.model_dump(mode="json") for sku in found] if options.json else None, text)


def explain(options: Namespace) -> Report:
    """Show the plan for a descriptor saved as JSON: its kernel, the other candidates, operands, workspace and cost."""
    plan = select(_read(options.file), _preference(options), device=_device(options))
    operands = {
        name: {"shape": one.shape, "element": one.element, "role": one.role, "optional": one.optional}
        for name, one in plan.operands.items()
    }
    data = {
        "descriptor": plan.descriptor.model_dump(mode="json"),
        "device": plan.device,
        "sku": plan.sku.model_dump(mode="json"),
        "candidates": [
            {"variant": one.variant, "method": one.method, "outcome": one.text(plan.sku.variant)}
            for one in plan._outcomes()
        ],
        "operands": operands,
        "workspace_size": plan.workspace_size,
        "cost": asdict(plan.cost),
    }
    rows = [[name, str(o.shape), o.element, "optional " * o.optional + o.role] for name, o in plan.operands.items()]
    figures = [
        ("Guarantee", _in_words(plan.precision_guarantee)),
        ("Workspace", f"{plan.workspace_size:,} bytes"),
        ("Cost", f"{plan.cost.bytes_moved:,} bytes moved, {plan.cost.operations:,} operations"),
    ]
    parts = plan.explain(), _table(rows, "Operand", "Shape", "Element", "Role"), _table(figures)
    return Report(data, partial("\n\n".join, parts))


def verify(options: Namespace) -> Report:
    """Run SKUs against the NumPy reference, and exit with 1 on a breach. Each takes a second or two to compile."""
    from quantplan.verification.findings import examine

    device = _device_that_runs(options)
    if not (chosen := _spread(_entries(options, device), options.sample)):
        raise InvalidProblemError("no SKU passes these filters")
    jobs = options.jobs or (thread_count() if device == "cpu" else min(thread_count(), _MOST_JOBS_ON_A_GPU))
    results = _in_processes(partial(examine, device=device), chosen, min(jobs, len(chosen)))
    data = [
        {
            "id": sku.id,
            "guarantee": _in_words(sku.precision_guarantee),
            "measured": one.measured,
            "kept": one.share <= 1,
        }
        for one, (sku, _, _) in zip(tqdm(results, "Verifying", len(chosen), unit="SKU"), chosen, strict=True)
    ]
    rows = [[row["id"], row["guarantee"], row["measured"], "ok" if row["kept"] else "BREACH"] for row in data]
    breaches = sum(not row["kept"] for row in data)
    summary = f"{len(data) - breaches} of {len(data)} SKUs kept their guarantee on {device}."
    return Report(data, lambda: f"{_table(rows, 'SKU', 'Guarantee', 'Measured', '')}\n\n{summary}", breaches > 0)


def warm(options: Namespace) -> Report:
    """Fill the disk cache for saved descriptors, so that a server never compiles. --device sm_90 needs no GPU."""
    descs, device = [_read(file) for file in options.files], _device(options)
    cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache.directory()).close()  # to fail before the first compile
    data = []
    for file, desc in zip(tqdm(options.files, "Compiling", unit="file"), descs, strict=True):
        with cache.filling(cache.directory()):
            plan = _compile(desc, _preference(options), device)
        data.append({"file": str(file), "id": plan.sku.id})
    return Report(data, lambda: f"{_table([[*row.values()] for row in data], 'File', 'SKU')}\n\nIn {cache.directory()}")


def quantize(options: Namespace) -> Report:
    """Quantize a dense model: a folder or a hub name to a folder, or a GGUF file to another."""
    source, target = options.source, options.target
    is_gguf = source.is_file() or (source.suffix.lower() == ".gguf" and not source.is_dir())
    if target.suffix.lower() == ".gguf" and not is_gguf:
        if source.is_absolute() or len(source.parts) != 2:  # which is no hub name
            source.stat()
        raise InvalidProblemError(
            f"{source}: expected a GGUF file, as the output is one: "
            "make it with llama.cpp's convert_hf_to_gguf.py, or name a folder as the output"
        )
    for flag in ("group_size", "skip", "include") if is_gguf else ("importance", "tensor_type"):
        if getattr(options, flag):
            raise InvalidProblemError(
                f"--{flag.replace('_', '-')}: expected this only for a {'folder' if is_gguf else 'GGUF file'}"
            )
    if options.calibration:
        options.calibration.stat()  # to fail before the model is read
    return _quantize_gguf(options) if is_gguf else _about_folder(target, _models().quantize_folder(options))


def compare(options: Namespace) -> Report:
    """Measure what a model has lost against a reference: KL divergence, agreement on the top token, and perplexity."""
    figures = _models().compare_models(options)
    return Report(figures, lambda: _about_quality(figures, "tokens"))


def merge(options: Namespace) -> Report:
    """Merge a PEFT adapter into a model, which stays in its format. This needs peft."""
    return _about_folder(options.target, _models("peft").merge_adapter(options))


def _models(*others: str) -> Any:
    if missing := [name for name in ("torch", "transformers", "accelerate", *others) if not find_spec(name)]:
        raise UnsupportedError(
            f"this needs {missing[0]}: pip install 'quantplan[transformers]' {' '.join(others)}".strip()
        )
    return import_module("quantplan.cli.models")


def _about_size(target: Path, size: int, weights: int) -> str:
    return f"{target}: {size / 2**20:,.1f} MiB of tensors, {8 * size / weights:.2f} bits for each weight."


def _about_folder(target: Path, found: dict[str, Any]) -> Report:
    size = _about_size(target, found["bytes"], found["weights"])
    if found["scheme"] != "dense":
        size += f" What stays dense takes {found['dense_bytes'] / 2**20:,.1f} MiB of that."
    if "group_size" in found:
        size += f" Groups have {found['group_size']} weights."
    lines = [size, _SCHEMES[found["scheme"]].format_map(found)]
    return Report(found, lambda: "\n".join([*lines, _about_quality(found)] if "kl" in found else lines))


def _about_quality(figures: dict[str, Any], tokens: str = "tokens that were held back") -> str:
    return (
        "On {tokens:,} {0}, the KL divergence is {kl:.4f} and the top token agrees at {top1:.1%}. "
        "The perplexity is {perplexity:.2f}, where the reference has {reference_perplexity:.2f}."
    ).format(tokens, **figures)


def _quantize_gguf(options: Namespace) -> Report:
    source, target, device = options.source, options.target, _device_that_runs(options)
    if (choice := options.format.upper()) not in CHOICES:
        raise InvalidProblemError(
            f"--format: expected one of {', '.join(CHOICES)} for a GGUF file, got {options.format!r}"
        )
    if options.calibration and target.exists() and target.samefile(options.calibration):
        raise InvalidProblemError(f"{target}: expected an output that is not one of the inputs")
    calibration = _models().GgufCalibration(options) if options.calibration else None
    calibrate = calibration.blocks if calibration else None
    written = quantize_file(source, target, choice, options.tensor_type, options.importance, device, calibrate)
    rows = [[one.name, " × ".join(map(str, one.shape)), one.format, f"{one.error:.2%}"] for one in written]
    size, weights = sum(one.bytes for one in written), sum(prod(one.shape) for one in written)
    text = f"{_table(rows, 'Tensor', 'Shape', 'Format', 'RMS error')}\n\n{_about_size(target, size, weights)}"
    tensors = [one._asdict() for one in written]
    if not calibration:
        return Report(tensors, lambda: text)
    found = {"tensors": tensors, "bytes": size, "weights": weights, **calibration.figures()}
    return Report(found, lambda: f"{text}\n{_about_quality(found)}")


def _compile(desc: Descriptor[Any], preference: PlanPreference | None, device: str) -> Plan[Any, Any]:
    plan: Plan[Any, Any] = select(desc, preference, device=device)
    if device.startswith("sm_"):
        plan._compile_for_the_cache()
    return plan


def _compiler_fault(device: str) -> str | None:
    """What goes wrong in compiling a small kernel, which an empty cache makes sure of."""
    try:
        with tempfile.TemporaryDirectory() as folder, cache.filling(Path(folder)):
            _compile(UnaryDescriptor(kind="neg", element="f32", shape=(1,)), None, device)
    except QuantPlanError as error:
        return str(error)
    return None


def _summary(every: list[KernelSku], device: str) -> str:
    by_op = defaultdict(list)
    for sku in every:
        by_op[sku.category, sku.op].append(sku)
    rows = (
        [op, category, f"{len(found):,}", _distinct(s.element for s in found), _distinct(s.variant for s in found)]
        for (category, op), found in sorted(by_op.items())
    )
    total = f"{len(every):,} SKUs of {len(by_op)} ops on {device}."
    hint = "To list them, give --op, --element, --category, --match or --json."
    return f"{_table(rows, 'Op', 'Category', 'SKUs', 'Elements', 'Variants')}\n\n{total} {hint}"


def _distinct(names: Iterable[str]) -> str:
    return " ".join(sorted(set(names)))


def _device(options: Namespace) -> str:
    if options.device is not None:
        return device_name(options.device)
    try:
        return open_device(device_name("cuda")).name
    except UnsupportedError:
        return "cpu"


def _device_that_runs(options: Namespace) -> str:
    if (device := _device(options)).startswith("sm_"):
        raise InvalidProblemError(f"device: expected cpu or a GPU that is here, as {device} can only be inspected")
    return open_device(device).name


def _entries(options: Namespace, device: str) -> list[Entry]:
    found = entries(device, options.op, options.element, options.category)
    return [entry for entry in found if options.match.lower() in entry.sku.id]


def _spread(every: list[Entry], count: int | None) -> list[Entry]:
    """A fixed choice, in which the ops take turns, and with them the variants of each."""
    groups = defaultdict(list)
    for entry in random.Random(0).sample(every, len(every)):
        groups[entry.sku.op, entry.sku.variant].append(entry)
    in_turn = filter(None, chain.from_iterable(zip_longest(*groups.values())))
    return sorted(islice(in_turn, count), key=lambda entry: entry.sku.id)


def _in_processes(function: Callable[[Entry], Any], items: list[Entry], jobs: int) -> Iterator[Any]:
    if jobs == 1:
        yield from map(function, items)
        return
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        yield from pool.map(function, items)


def _read(file: Path) -> Descriptor[Any]:
    with file.open("rb") as stream:
        try:
            return read_descriptor(stream.read(MOST_BYTES + 1))
        except InvalidProblemError as error:
            raise InvalidProblemError(f"{file}: {error}") from None


def _preference(options: Namespace) -> PlanPreference:
    limit, variant = options.max_workspace_bytes, options.variant
    return PlanPreference(max_workspace_bytes=limit, variant=variant, allow_sm90a=not options.only_sm80)


def _in_words(guarantee: PrecisionGuarantee) -> str:
    if guarantee.max_relative_error:
        return f"relative error {guarantee.max_relative_error:.1e}"
    bound = f"{guarantee.max_ulp} ulp" if guarantee.max_ulp else "a search" if guarantee.max_ulp is None else "exact"
    bound += f" or {guarantee.max_abs_error:.1e}" if guarantee.max_abs_error else ""
    return bound + ", same bits on CPU and GPU" * guarantee.bit_exact_across_backends


def _table(rows: Iterable[Sequence[Any]], *headings: str) -> str:
    return str(tabulate(list(rows), headings, "simple" if headings else "plain", disable_numparse=True))

"""Each GGUF encoder's speed and error, beside libggml's."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import quantplan as qp
from benchmarks.encoding import libggml
from benchmarks.precompile import Rehearsal
from benchmarks.rows import Notes, Options, Row, Target, at_least, verdict
from benchmarks.timing import cpu_times, gpu_time
from quantplan import functional as F
from quantplan.interop.gguf_files import GgufModel
from quantplan.reference.gguf import NORMAL_ERRORS, relative_error
from quantplan.runtime.threads import thread_count

_GPU_SHAPE, _CPU_SHAPE = (4096, 4096), (256, 4096)
_REAL_ROWS = 32  # from each layer's down projection


def _formats(options: Options) -> list[qp.GgufBlockFormat]:
    return [format for format in libggml.FORMATS if options.wants(format)]


def _is_searched(format: str) -> bool:
    return format.startswith("IQ") or format.endswith("_K")


def _plan(format: qp.GgufBlockFormat, device: str) -> qp.Plan:
    shape, element = (_CPU_SHAPE, "f32") if device == "cpu" else (_GPU_SHAPE, "bf16")
    return qp.select(qp.GgufQuantizeDescriptor(format=format, element=element, shape=shape), device=device)


def rehearsals(section: str, options: Options) -> Iterator[Rehearsal]:
    return (Rehearsal((section, format), partial(_plan, format, options.device)) for format in _formats(options))


def measure(section: str, options: Options) -> Iterator[Row]:
    if section == "encode-error":
        return _errors(options)
    return (_speed(format, options) for format in _formats(options))


def _speed(format: qp.GgufBlockFormat, options: Options) -> Row:
    plan, notes, on_cpu = _plan(format, options.device), Notes(), options.device == "cpu"
    x = torch.randn(plan.descriptor.shape, dtype=torch.float32 if on_cpu else torch.bfloat16, device=plan.device)
    output = torch.empty(plan.operands["output"].shape, dtype=torch.uint8, device=plan.device)
    (ours := partial(plan.run, qp.GgufQuantizeArgs(input=x, output=output)))()
    if relative_error(format, output[-64:].cpu().numpy(), x[-64:].float().cpu().numpy()) > 1.02 * NORMAL_ERRORS[format]:
        notes.faults.append("a wrong result")
    if not on_cpu:
        speed, least = x.numel() / gpu_time([ours], 2, 5) / 1e3, 0.5 if format[:3] in ("IQ1", "IQ2", "IQ3") else 5
        targets = [Target(f"{least} G weights/s", speed >= least)] * _is_searched(format)
        return {"case": format.name, "G weights/s": speed} | verdict(targets, notes)
    theirs = partial(libggml.quantize, options.ggml, format, x.numpy(), threads=thread_count())
    contenders = {"ours": [ours]} | ({"libggml": [theirs]} if notes.attempt("libggml", lambda: theirs().size) else {})
    speeds = {name: x.numel() / time for name, time in cpu_times(contenders, rounds=3).items()}
    gain = speeds["ours"] / speeds["libggml"] if "libggml" in speeds else None
    row = {"case": format.name, "M weights/s": speeds["ours"], "libggml": speeds.get("libggml"), "over libggml": gain}
    return row | verdict([at_least(gain, 0.5 if format == "Q3_K" else 2, "libggml")] * _is_searched(format), notes)


def _errors(options: Options) -> Iterator[Row]:
    if not options.ggml:
        yield {"case": "every format"} | verdict([]) | {"notes": "not measured: it needs --ggml"}
        return
    rng = np.random.default_rng(0)
    samples = {"heavy-tailed": rng.standard_t(4, (256, 2048)).astype(np.float32) * 0.02}
    for file in options.models:
        downs = [one.mapped.data for name, one in GgufModel(str(file)).tensors.items() if "ffn_down.weight" in name]
        samples[file.stem] = np.concatenate([one[:_REAL_ROWS] for one in downs]).astype(np.float32)
    for name, x in samples.items():
        for importance in None, rng.lognormal(0, 1.5, x.shape[1]).astype(np.float32):
            case = name + ", with importance" * (importance is not None)
            yield from (_error(f"{format}, {case}", format, x, importance, options) for format in _formats(options))


def _error(
    case: str, format: qp.GgufBlockFormat, x: np.ndarray, importance: np.ndarray | None, options: Options
) -> Row:
    blocks, notes = F.gguf_quantize(x, importance, format=format), Notes()
    if not np.array_equal(libggml.dequantize(options.ggml, format, blocks), F.gguf_dequantize(blocks, format=format)):
        notes.faults.append("libggml decodes other values")
    their_blocks = libggml.quantize(options.ggml, format, x, importance, thread_count())
    ours, theirs = (relative_error(format, one, x, importance) for one in (blocks, their_blocks))
    most = 0.99 if _is_searched(format) else 1
    row = {"case": case, "error": f"{ours:.3%}", "libggml": f"{theirs:.3%}", "of libggml's": f"{ours / theirs:.3f}"}
    return row | verdict([Target(f"{most}× libggml's error", ours <= most * theirs)], notes)

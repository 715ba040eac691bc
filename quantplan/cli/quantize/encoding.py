"""From a tensor of a file to its bytes in another format, a matrix at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from math import prod, sqrt
from typing import Any, TypeAlias

import gguf
import numpy as np

from quantplan import functional as F
from quantplan.core.names import GgufBlockFormat
from quantplan.core.plan import select
from quantplan.interop.copies import copy_on
from quantplan.interop.elements import TRAITS
from quantplan.interop.gguf_files import FLOATS, StoredTensor
from quantplan.interop.tensor_ref import TensorRef
from quantplan.ops.gguf import GgufQuantizeArgs, GgufQuantizeDescriptor
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError

Array: TypeAlias = np.ndarray[Any, Any]

_LARGEST_WEIGHT = 65504  # which every format's f16 scales can reach
_SAMPLE = 2**20  # weights, for the error: on the host, all of them would take longer than a GPU's search


def byte_shape(shape: tuple[int, ...], format: str) -> tuple[int, ...]:
    in_bytes: tuple[int, ...] = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[format])
    return in_bytes


def copied(name: str, tensor: StoredTensor) -> Array:
    data = tensor.read()
    if tensor.kind in FLOATS:
        _refuse_beyond(name, data.view(TRAITS[FLOATS[tensor.kind]].dtype), float(np.finfo(np.float32).max))
    return data


def encoded(
    name: str,
    tensor: StoredTensor,
    format: str,
    importance: Array | None,
    device: str,
    done: Callable[[int], Any],
    ready: dict[tuple[str, int], Array],
) -> tuple[Array, float]:
    """Its bytes, and their RMS error over the weights' RMS. `done` hears of the weights as they are encoded.

    A matrix whose blocks are `ready`, under the tensor's name and its own number, takes them out of there.
    """
    matrices, (rows, width) = prod(tensor.shape[:-2]), tensor.shape[-2:]
    output = np.empty(byte_shape((matrices, rows, width), format), np.uint8)
    step, lost, total = ceil_div(matrices * rows * width, _SAMPLE), 0.0, 0.0
    for index, blocks in enumerate(output):
        weights = tensor.read(index, matrices).view(TRAITS[FLOATS[tensor.kind]].dtype).reshape(rows, width)
        _refuse_beyond(name, weights, _LARGEST_WEIGHT)
        if format in FLOATS:
            values = blocks.view(TRAITS[FLOATS[format]].dtype)
            np.copyto(values, weights, "unsafe")
            restored = values[::step].astype(np.float32)
        else:
            if (name, index) in ready:
                blocks[:] = ready.pop((name, index))
            else:
                _encode(
                    GgufBlockFormat(format), weights, None if importance is None else importance[index], blocks, device
                )
            restored = F.gguf_dequantize(blocks[::step], format=GgufBlockFormat(format))
        sample = weights[::step].astype(np.float32)
        lost, total = lost + _squares(restored - sample), total + _squares(sample)
        done(weights.size)
    return output, sqrt(lost / total) if total else 0.0


def _encode(format: GgufBlockFormat, weights: Array, importance: Array | None, output: Array, device: str) -> None:
    plan = select(GgufQuantizeDescriptor(format=format, element=weights.dtype, shape=weights.shape), device=device)
    with ExitStack() as stack:

        def placed(name: str, array: Array | None) -> TensorRef | None:
            if array is None:
                return None
            address = stack.enter_context(copy_on(plan.device, array, read_back=name == "output"))
            return TensorRef(address, array.nbytes, array.shape, None, plan.operands[name].element, plan.device)

        arrays = {"input": weights, "importance": importance, "output": output}
        plan.run(GgufQuantizeArgs(**{name: placed(name, array) for name, array in arrays.items()}))


def _refuse_beyond(name: str, values: Array, limit: float) -> None:
    if not (amax := float(F.compute_scale(values, q_min=-1, q_max=1).scale)) <= limit:
        expected = f"weights within ±{limit}" if np.isfinite(amax) else "finite weights"
        raise InvalidProblemError(f"{name}: expected {expected}, got {amax}")


def _squares(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())

"""Devices, from the ways that callers and frameworks name them."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from quantplan.runtime import driver
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

OLDEST_SM = 80
# A typical card's SMs, and the KiB of shared memory that every card of the architecture has.
_TYPICAL_CARDS = {
    80: (108, 163),
    87: (16, 163),
    89: (128, 99),
    90: (132, 227),
    100: (148, 227),
    103: (160, 227),
    110: (20, 227),
}


class Device(NamedTuple):
    """The CPU, a GPU, or a GPU architecture with no GPU behind it."""

    name: str
    gpu: int | None = None
    sm: int = 0
    sm_count: int = 0
    shared_bytes: int = 0  # that a CTA may ask for
    model: str = ""  # such as "NVIDIA H200"


CPU = Device("cpu")


def device_name(device: Any) -> str:
    """`"cpu"`, `"cuda:N"` or `"sm_NN"` for a name or for any framework's device object."""
    if type(device).__module__.startswith("cupy"):
        return f"cuda:{device.id}"
    name = _parse(str(device))
    return f"cuda:{driver.current_index()}" if name == "cuda" else name


@lru_cache(maxsize=64)
def _parse(text: str) -> str:
    match = re.fullmatch(r"(cpu)(?::\d+)?|(cuda(?::(?:0|[1-9]\d*))?)|(sm_\d{2,3})[af]?", text.lower(), re.ASCII)
    if not match:
        raise InvalidProblemError(f'device: expected "cpu", "cuda", "cuda:N" or the like of "sm_90", got {text!r}')
    return next(filter(None, match.groups()))


@lru_cache(maxsize=64)
def open_device(name: str) -> Device:
    if name == "cpu":
        return CPU
    if name.startswith("sm_"):
        sm = int(name.removeprefix("sm_"))
        sm_count, shared_kib = _TYPICAL_CARDS.get(sm, _TYPICAL_CARDS[89])
        device = Device(name, None, sm, sm_count, 1024 * shared_kib)
    else:
        index = int(name.removeprefix("cuda:"))
        device = Device(name, index, *driver.gpu(index)[1:])
    if device.sm < OLDEST_SM:
        raise UnsupportedError(
            f"{name} has compute capability {device.sm / 10}; kernels need {OLDEST_SM / 10} or later"
        )
    return device

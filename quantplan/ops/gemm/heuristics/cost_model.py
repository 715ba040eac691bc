"""A candidate's estimated time: a sum of named terms, each times a coefficient that is fitted for the card.

A term is in microseconds on a nominal H100, so a coefficient near 1 means that the model fits as it stands.
`tools/fit_cost_model.py` writes `coefficients.json` from a benchmark's results. Other cards take the first's, as if
their memory and their tensor cores were slower in proportion.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from math import hypot
from typing import TypeAlias

from quantplan.interop.devices import Device
from quantplan.ops.gemm.problem import GemmProblem
from quantplan_kernels.dsl.cpu.machine import cpu_has

Terms: TypeAlias = dict[str, float]

COEFFICIENTS = files(__package__) / "coefficients.json"
BYTES_PER_MICROSECOND = 2.5e6  # that a kernel reads from device memory
_DECODED_PER_MICROSECOND = 2.5e5  # weights, by one SM


@dataclass(frozen=True)
class Estimate:
    model: str  # its name in the file of coefficients
    terms: Callable[[GemmProblem], Terms]

    def __call__(self, problem: GemmProblem) -> float:
        return _microseconds(self, problem.largest) if problem.operations else 0


def card_of(device: Device) -> str:
    """Return the key of the device's coefficients."""
    cards = [card for card in _fitted() if card != "CPU"]
    return next((card for card in cards if card in device.model), min(cards, default="")) if device.sm else "CPU"


@cache
def cpu_slowness() -> int:
    """Return AVX-512's vector width over this CPU's. The CPU's terms are for one core with AVX-512."""
    return 1 if cpu_has("avx512f") else 2 if cpu_has("avx2") else 4


def decoding(problem: GemmProblem, m_tiles: float) -> Terms:
    """Return the part of decoding that depends on the format. Each family has a coefficient, and slow codes share one.

    Those are codes of 6 bits or more; or, where weights are rounded to 8 bits, any that no table of 16 serves.
    """
    is_slow = not problem.has_4_bit_codes if problem.quantized else problem.weight_bits >= 6
    kind = "slow" if is_slow else problem.weights.family
    weights = m_tiles * problem.n * problem.k / problem.context.device.sm_count
    return {f"decoding_{kind}": weights / _DECODED_PER_MICROSECOND}


def overlapped(**times: float) -> Terms:
    """Share out the time of two things that go on at once: the longer, and up to a fifth more where they are close."""
    total = hypot(*(time**2 for time in times.values())) ** 0.5
    return {name: total * (time / total) ** 4 if total else 0 for name, time in times.items()}


@cache
def _fitted() -> dict[str, dict[str, Terms]]:
    fitted: dict[str, dict[str, Terms]] = json.loads(COEFFICIENTS.read_text())
    return fitted


@lru_cache(maxsize=2**14)
def _microseconds(estimate: Estimate, problem: GemmProblem) -> float:
    coefficients = _fitted().get(card_of(problem.context.device), {}).get(estimate.model, {})
    return sum(coefficients.get(name, 1) * term for name, term in estimate.terms(problem).items())

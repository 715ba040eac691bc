"""The least speed that a GEMM should have, as a multiple of the dense one's. None is no target."""

import numpy as np

FOUR_BIT_ON_AN_H100 = {1: 2.6, 16: 2.6, 32: 2.2, 64: 1.9, 128: 1.45, 256: 1.0, 512: 0.9, 2048: 0.9}  # by m


def four_bit_mean(card: str, m: int) -> float | None:
    """For the geometric mean over the shapes. Between the table's columns it runs straight in log m."""
    if card == "H100":
        return float(np.interp(np.log(m), np.log([*FOUR_BIT_ON_AN_H100]), [*FOUR_BIT_ON_AN_H100.values()]))
    return (1.0 if m <= 128 else 0.75) if card == "H200" else None


def four_bit_shape(card: str, m: int) -> float | None:
    mean = four_bit_mean(card, m)
    return mean and 0.85 * mean


def other_formats(card: str, m: int) -> float | None:
    return (1.0 if m <= 64 else 0.8) if card == "H100" else None


def f32_activations(card: str, m: int) -> float | None:
    return 1.0 if card == "H100" and m <= 64 else None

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


_BLOCK = {  # for u4 by m: with float activations up to 32 tokens, and with s8 from 64
    "H100": {1: 3.0, 8: 2.8, 16: 2.6, 32: 2.2, 64: 1.9, 128: 1.7, 256: 1.45, 512: 1.45, 2048: 1.55},
    "H200": {1: 2.45, 8: 2.3, 16: 2.1, 32: 1.8, 64: 1.5, 128: 1.45, 256: 1.45, 512: 1.45, 2048: 1.55},
}
_MIXTURE = {"H100": {1: 0.5, 16: 0.72, 64: 0.72, 4096: 0.65}, "H200": {1: 0.4, 16: 0.58, 64: 0.58, 4096: 0.65}}


def block(
    card: str, format: str, m: int, activations: str | None, constant_weight: bool, is_four_bit: bool
) -> float | None:
    if card not in _BLOCK or not is_four_bit:
        return 1.3 if activations and card in _BLOCK else None
    if m <= 32:
        return (
            1 if activations else _BLOCK[card][m] * (1 if format == "u4" else 0.87) * (1 if constant_weight else 0.93)
        )
    return (
        _BLOCK[card][m] * (1 if format == "u4" else 0.93) * (1 if activations == "s8" else 0.85)
        if activations
        else None
    )


def mixture(card: str, m: int, activations: str | None, routing: str) -> float | None:
    """Up to 64 tokens it is a share of the copy's bandwidth."""
    return (1 if activations else _MIXTURE[card][m]) * (1 if routing == "even" else 0.85) if card in _MIXTURE else None

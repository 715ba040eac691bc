"""Philox-4×32 with seven rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from quantplan_kernels.dsl.lanes import Lanes, constant, u32, u64

_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 7


def philox(counter: Lanes, key: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Four u32 words for each lane of `counter`. Both arguments are 64 bits wide."""
    (a, b), (low, high), c = _halves(counter), _halves(key), constant([0] * len(counter), u32)
    d = c
    for _ in range(_ROUNDS):
        (d_next, over_a), (b_next, over_c) = (_halves(x.to(u64) * m) for x, m in zip((a, c), _MULTIPLIERS, strict=True))
        a, b, c, d = over_c ^ b ^ low, b_next, over_a ^ d ^ high, d_next
        low, high = low + _KEY_STEPS[0], high + _KEY_STEPS[1]
    return a, b, c, d


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    return x.to(u32), (x.bits >> 32).to(u32)

"""Random shapes and alignments."""

import quantplan as qp


def granularity(rng, *, even=False):
    """The `kind`, `shape` and block fields of a random descriptor, with extents that leave every sort of tail."""
    kind = str(rng.choice(list(qp.QuantizeKind)))
    rank = rng.integers(2 if kind == "per_block" else 1, 5)
    shape = [int(rng.choice([1, 2, 3, 5, 8, 9, 16, 33])) for _ in range(rank - 1)]
    shape.append(int(rng.choice([1, 2, 6, 7, 16, 18, 64, 96, 127, 130, 256])))
    shape[-1] += even and shape[-1] % 2

    def block():
        return int(rng.choice([1, 2, 3, 7, 8, 16, 20, 32, 128]))

    fields = {"kind": kind, "shape": tuple(shape)}
    if kind in ("per_channel", "per_group"):
        fields["axis"] = int(rng.choice([-1, rng.integers(-rank, rank)]))
    if kind == "per_group":
        fields["group_size"] = block()
    if kind == "per_block":
        fields["block_shape"] = block(), block()
    return fields


def misalign(rng, names):
    """Offsets for `harness.run`: half of the time, none."""
    return {name: int(rng.choice([0, 0, 1, 3, 8])) for name in names} if rng.random() < 0.5 else {}

"""Random descriptors of every type."""

from contextlib import suppress

from pydantic import ValidationError

import quantplan as qp
from tests.support.harness import FLOATS
from tests.support.shapes import granularity
from tests.support.unary_samples import PARAMS

TYPES = [getattr(qp, name) for name in qp.__all__ if name.endswith("Descriptor")]
CHOICES = {
    "element": FLOATS,
    "quantized": ["s8", "u8", "s4", "u4", "i32", "fp8e4m3", "fp8e5m2"],
    "scale_element": [None, *FLOATS],
    "division": ["exact", "reciprocal"],
    "mode": ["symmetric", "asymmetric"],
    "activation": ["silu", "gelu", "gelu_tanh", "relu"],
    "rounding": ["nearest", "stochastic"],
    "learnable": [False, True],
    "dynamic": [False, True],
    "format": [*["mxfp8", "mxfp4", "nvfp4"] * 8, *qp.GgufBlockFormat],
    "scale_rounding": [None, "floor", "rceil"],
    "block_size": [32, 64, 512, 4096],
    "levels": ["nf4", "fp4"],
    "gate": ["second", "first", "even"],
    "zero_point_element": ["i32", "u8"],
    "activation_kind": ["per_tensor", "per_token", "per_group"],
    "weight_kind": ["per_tensor", "per_channel", "per_block"],
    "m": [0, 1, 2, 9, 17, 33, 70, 300, 5000],
    "n": [0, 1, 100, 1024, 4096, 6144, 9001, 14336, 28672, 128256],
    "k": [0, 33, 96, 256, 4096, 14336],
}


def random_fields(rng, kind):
    """They often make no sense together."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    fields = granularity(rng) | {name: pick(choices) for name, choices in CHOICES.items()}
    if rng.random() < 0.3:
        fields |= {"experts": pick([2, 8, 128]), "top_k": pick([1, 2, 8])}
    if rng.random() < 0.3:
        fields["shape"] = tuple(extent * pick([0, 1, 1, 1, 8, 300]) for extent in fields["shape"])
    if "quantized" not in kind.model_fields:
        fields["kind"] = pick([*qp.GatedActivationKind] if "axis" in kind.model_fields else [*qp.UnaryKind])
        fields["params"] = PARAMS.get(fields["kind"])
    return {name: value for name, value in fields.items() if name in kind.model_fields}


def random_descriptors(rng, count, types=TYPES):
    for number in range(count):
        kind, desc = types[number % len(types)], None
        while desc is None:
            with suppress(ValidationError):
                desc = kind(**random_fields(rng, kind))
        yield desc

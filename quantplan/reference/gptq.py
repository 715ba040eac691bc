"""The reference for GPTQ's loop."""

import numpy as np

from quantplan.ops.gptq import GptqDescriptor
from quantplan.reference.dispatch import Array, rule


@rule.register
def _(
    desc: GptqDescriptor, input: Array, carried: Array, feedback: Array, levels: Array, scale: Array, offset: Array
) -> dict[str, Array]:
    """Each error is passed on to all later features at once."""
    midpoints, carried = (levels[:-1] + levels[1:]) / 2, carried.copy()
    ranks, errors = np.empty(input.shape, np.uint8), np.empty_like(input)
    for j in range(desc.k):
        steps = (input[j] + carried[j] - offset[j]) / scale[j]
        ranks[j] = (midpoints[:, None] < steps).sum(axis=0)
        errors[j] = input[j] - (levels[ranks[j]] * scale[j] + offset[j])
        carried[j + 1 :] += np.outer(feedback[j + 1 :, j], errors[j])
    return {"output": ranks, "error": errors}


def plausible_inputs(desc: GptqDescriptor, rng: np.random.Generator) -> dict[str, Array]:
    """The levels are uneven, some scales are negative or 0, and a few outputs have a weight that is not finite."""
    shape = desc.k, desc.n
    special = rng.choice([np.nan, np.inf, -np.inf], shape)
    inputs = {
        "input": np.where(rng.random(shape) * desc.k < 0.1, special, rng.normal(0, 1, shape)),
        "carried": rng.normal(0, 0.1, shape),
        "feedback": rng.normal(0, 0.1, (desc.k, desc.k)),
        "levels": np.sort(rng.normal(0, 1, desc.level_count)),
        "scale": rng.uniform(0.5, 2, shape) * rng.choice([1, -1, 0], shape, p=[0.6, 0.38, 0.02]),
        "offset": rng.normal(0, 0.2, shape),
    }
    return {name: one.astype(np.float32) for name, one in inputs.items()}

"""From a descriptor to its reference."""

from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


@singledispatch
def rule(desc: object, **inputs: Any) -> dict[str, Array]:
    raise TypeError(f"there is no reference for {type(desc).__name__}")


def evaluate(desc: object, **inputs: Any) -> dict[str, Array]:
    """The outputs of a plan for `desc`, by name and as stored, from its inputs by name."""
    with np.errstate(all="ignore"):
        return {name: np.asarray(output) for name, output in rule(desc, **inputs).items()}

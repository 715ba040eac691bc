"""Fit the GEMMs' cost model to the published times of the benchmark's `gemm-select`, for each card that has some."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gemm import choices
from benchmarks.report import RESULTS
from quantplan.core.op import op_of
from quantplan.core.selection import SelectContext, named
from quantplan.interop.devices import open_device
from quantplan.ops.gemm.heuristics import cost_model

_STIFFNESS = 0.05  # how hard a coefficient is drawn towards 1, which settles those that the times say little about


class Sample(NamedTuple):
    terms: cost_model.Terms
    time: float
    weight: float = 1  # less for a candidate that was far from the best, whose time decides no choice


def samples_in(path: Path, device: str) -> dict[str, list[Sample]]:
    """Return for each model a sample of every candidate that was measured."""
    by_name, found = {choice.name: choice for choice in choices.on(device)}, defaultdict(list)
    with path.open(encoding="utf-8") as file:
        rows = [*csv.DictReader(file)]
    for row in rows:
        choice = by_name[row["case"]]
        op, context = op_of(choice.descriptor), SelectContext(open_device(device), choice.preference())
        problem = op.make_problem(choice.descriptor, context).largest
        times = {name.removesuffix(" µs"): float(time) for name, time in row.items() if name.endswith(" µs") and time}
        for variant, time in times.items():
            estimate: Any = named(op.candidates(choice.descriptor), variant, context).estimate
            found[estimate.model].append(Sample(estimate.terms(problem), time, min(times.values()) / time))
    return found


def fit(samples: list[Sample]) -> cost_model.Terms:
    """Minimise the squares of the relative errors. A term that would count against the time is left out."""
    names = sorted({name for one in samples for name, term in one.terms.items() if term})
    shares = np.array([[weight * terms.get(name, 0) / time for name in names] for terms, time, weight in samples])
    coefficients, free = np.zeros(len(names)), np.ones(len(names), bool)
    while True:
        matrix = np.vstack([shares[:, free], _STIFFNESS * np.eye(free.sum())])
        coefficients[free] = np.linalg.lstsq(matrix, np.r_[[one.weight for one in samples], [_STIFFNESS] * free.sum()])[
            0
        ]
        if coefficients.min() >= 0:
            return dict(zip(names, coefficients.round(3).tolist(), strict=True))
        free[worst := coefficients.argmin()], coefficients[worst] = False, 0


def main() -> None:
    fitted = {}
    for path in sorted(RESULTS.glob("*/gemm-select.csv")):
        card = path.parent.name.upper()
        models = samples_in(path, "cpu" if card == "CPU" else "sm_90")
        fitted[card] = {model: fit(samples) for model, samples in sorted(models.items())}
    Path(str(cost_model.COEFFICIENTS)).write_text(json.dumps(fitted, indent=1) + "\n")


if __name__ == "__main__":
    main()

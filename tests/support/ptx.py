"""Compile a plan's kernels with no GPU, and check what they are made of."""

import re
from itertools import cycle

import pytest

import quantplan as qp
from quantplan.core.selection import sm_number
from quantplan.runtime.launch import launches_in
from quantplan_kernels.compile.cuda import compile_ptx, link

WIDE_ACCESS = r"\b(ld|st)\.global\S*\.(v4\.[bufs]32|v2\.[bufs]64)\b|\bcp\.async\.cg\b"


def on_alternate_architectures(cases):
    return [pytest.param(*case.values, sm, id=f"{case.id}-sm_{sm}") for case, sm in zip(cases, cycle([80, 90]))]


def checked_ptx(desc, preference, sm, wide=True):
    """The PTX of each kernel, which links, has no local memory, and has no f64 unless the data is f64."""
    plan, texts = qp.select(desc, preference, device=f"sm_{sm}"), []
    for launch in launches_in(plan._program.launches):
        text = compile_ptx(launch.recipe, launch.layout, sm_number(plan.sku.arch), "kernel")
        assert link(text, sm).startswith(b"\x7fELF")
        assert ".local" not in text
        assert desc.element == "f64" or ".f64" not in text
        texts.append(text)
    assert not wide or re.search(WIDE_ACCESS, texts[-1 if getattr(desc, "experts", None) else 0])
    return texts

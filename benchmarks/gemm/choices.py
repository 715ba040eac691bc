"""The problems on which `select` is judged, and to whose times the cost model is fitted. It imports no torch."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import quantplan as qp
from benchmarks.gemm.points import gemm_of

BLOCK = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # Llama-8B's qkv, o, gate and up, and down
_OTHERS = (1024, 1024), (2560, 9728), (5760, 2880), (17408, 5120)
_MIXTURES = (128, 1536, 2048, 8), (128, 2048, 768, 8), (32, 5760, 2880, 4), (8, 4096, 14336, 2)


class Choice(NamedTuple):
    format: str
    descriptor: Any
    allow_sm90a: bool = True

    @property
    def name(self) -> str:
        desc = self.descriptor
        notes = {
            f"{getattr(desc, 'activation_quantized', None)} activations": getattr(desc, "activation_quantized", None),
            f"top {desc.top_k} of {desc.experts}": desc.experts,
            "constant": desc.constant_weight,
            "sm_80": not self.allow_sm90a,
        }
        return ", ".join(
            [f"{self.format} in {desc.element}", f"{desc.m} × {desc.n} × {desc.k}", *filter(notes.get, notes)]
        )

    def preference(self, variant: str | None = None) -> qp.PlanPreference:
        return qp.PlanPreference(allow_sm90a=self.allow_sm90a, variant=variant)


def _grid(
    format: str,
    tokens: Iterable[int],
    shapes: Iterable[tuple[int, ...]],
    element: str = "bf16",
    sm90a: bool = True,
    **more: Any,
) -> Iterator[Choice]:
    stem, fields = ("Scaled", {}) if format == "w8a8" else gemm_of(format, element)
    for shape, m in product(shapes, tokens):
        sizes = dict(zip(("n", "k") if len(shape) == 2 else ("experts", "n", "k", "top_k"), shape, strict=True))
        yield Choice(
            format, getattr(qp, f"{stem}GemmDescriptor")(element=element, m=m, **sizes, **fields, **more), sm90a
        )


def on(device: str) -> list[Choice]:
    if device == "cpu":
        return [
            *_grid("Q4_K", (1, 4, 8, 16, 24, 32, 64, 256), [BLOCK[1]], "f32"),
            *_grid("IQ2_XS", (4, 16, 32), [BLOCK[1]], "f32"),
            *_grid("Q4_0", (1, 4, 8, 32, 128), [BLOCK[1]], "f32", activation_quantized="s8"),
        ]
    whole_groups = [one for one in _OTHERS if one[1] % 128 == 0]
    return [
        *_grid("u4", (1, 4, 8, 16, 32), (*BLOCK, *whole_groups), constant_weight=True),
        *_grid("u4", (1, 4, 8, 16, 64, 256, 2048), BLOCK),
        *_grid("NF4", (1, 4, 8, 16, 32, 128, 512), (*BLOCK[1:], *_OTHERS)),
        *_grid("Q4_K", (1, 8, 16, 64, 1000), BLOCK[1:]),
        *_grid("Q6_K", (1, 8, 256, 2048), BLOCK[1:3]),
        *_grid("mxfp4", (1, 4, 8, 16, 256), BLOCK[1:]),
        *_grid("Q4_0", (4, 8), (*BLOCK, (1024, 4096))),
        *_grid("NF4", (1, 4, 16, 32, 64, 256), BLOCK[1:3], "f32"),
        *_grid("NF4", (4, 8, 16), [(14336, 4099), (14336, 4104)]),
        *_grid("u4", (1, 8, 16, 32, 128, 512), BLOCK[1:], sm90a=False),
        *_grid("Q4_K", (8, 16, 32), BLOCK[1:], sm90a=False),
        *_grid("NF4", (8, 16, 32), BLOCK[1:], sm90a=False),
        *_grid("Q6_K", (1, 8, 16), BLOCK[1:], sm90a=False),
        *_grid("u4", (1, 16, 128, 512, 1000, 2048, 4096), BLOCK[1:], activation_quantized="s8"),
        *_grid("Q6_K", (128, 512, 2048), BLOCK[1:], activation_quantized="s8"),
        *_grid("u4", (128, 256, 512, 2048), BLOCK[1:], activation_quantized="fp8e4m3"),
        *_grid("w8a8", (1, 8, 16, 32, 128), (*BLOCK[1:], *_OTHERS[:2])),
        *_grid("w8a8", (8, 16, 32, 64), BLOCK[1:3], sm90a=False),
        *_grid("NF4", (1, 2, 4, 8, 64), _MIXTURES),
        *_grid("u4", (1, 2, 4, 8, 16), _MIXTURES[:2]),
        *_grid("w8a8", (1, 8, 64, 512), _MIXTURES[::3]),
    ]

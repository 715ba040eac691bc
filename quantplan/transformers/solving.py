"""Gathering the Hessians of one block's layers after another's, and putting each matrix through GPTQ."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize
from transformers.utils.logging import tqdm

import quantplan.torch as qt
from quantplan.calibration.blocks import BlockRunner
from quantplan.calibration.gptq import gptq
from quantplan.calibration.hessian import Hessian
from quantplan.calibration.scales import Encode
from quantplan.checkpoints.stored import blaming
from quantplan.torch.nn.experts import activate
from quantplan.transformers import experts
from quantplan.transformers.running import blocks_of, running
from quantplan.transformers.samples import random_like

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_NAMED = 8  # of the matrices that a warning is about

# Most heads attend to a sample's first token, the attention sink, so an error there reaches every other token. Yet its
# inputs are often the smallest. So it is added again, with this share of the whole sample's sum of squares.
_SINK_SHARE = 0.1


class Source(NamedTuple):
    """Whose input a matrix multiplies: a linear layer's, or that of one expert's `gate_up` or `down`."""

    module: str
    part: str = ""
    expert: int = 0


class Matrix(NamedTuple):
    name: str
    source: Source
    read: Callable[[], Tensor]
    encode: Encode
    write: Callable[[qt.PackedWeight], None]  # it is not called if the samples never reach the matrix


@torch.no_grad()
def solve_by_block(model: Any, matrices: Sequence[Matrix], samples: Sequence[Tensor], device: torch.device) -> None:
    """The Hessians are those of the dense `model`, on the samples and on some random tokens.

    GPTQ moves its errors to the inputs that it has not seen, which another kind of text may have. Random tokens show it
    many of those, but do not count as reaching a matrix.
    """
    blocks, unreached = blocks_of(model), list[str]()
    numbers = {module: number for number, block in enumerate(blocks) for module in block.modules()}
    by_block = defaultdict(list)
    for matrix in matrices:
        by_block[numbers.get(model.get_submodule(matrix.source.module))].append(matrix)

    def solve(matrices: Sequence[Matrix], run: Callable[[BlockRunner], object]) -> None:
        with _Observer(model, {matrix.source.module for matrix in matrices}) as hessians:
            run(on_text)
            reached = {source for source, hessian in hessians.items() if not hessian.is_empty}
            run(on_random)
        for matrix in matrices:
            if matrix.source not in reached:
                unreached.append(matrix.name)
                continue
            with blaming(matrix.name):
                matrix.write(gptq(matrix.read().to(device), hessians[matrix.source], matrix.encode))

    text, random = (_batches(one, _BATCH_TOKENS[device.type]) for one in (samples, random_like(samples, model)))
    with running(model, text, device) as on_text, running(model, random, device) as on_random:
        for number in tqdm(range(len(blocks)), desc="Calibrating", unit="block", leave=False):
            solve(by_block[number], partial(BlockRunner.run, number=number))
        if others := by_block[None]:
            solve(others, lambda runner: deque(runner.outputs(), 0))
    if unreached:
        names = ", ".join(unreached[:_NAMED]) + f" and {len(unreached) - _NAMED} more" * (len(unreached) > _NAMED)
        warnings.warn(f"rounded to nearest, as the calibration data never reaches them: {names}", stacklevel=5)


def _batches(samples: Sequence[Tensor], tokens: int) -> list[Tensor]:
    """Only samples of one length share a batch, so none is padded."""
    by_length = defaultdict(list)
    for sample in samples:
        by_length[len(sample)].append(sample)
    return [one for length, rows in by_length.items() for one in torch.stack(rows).split(max(1, tokens // length))]


class _Observer:
    """While it is entered, it adds each layer's inputs to its Hessian. Layers that read the same tensor share one."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._layers, self._hooks = {name: model.get_submodule(name) for name in names}, ExitStack()
        self._hessians: dict[Source, Hessian] = {}
        self._latest: tuple[Tensor, Hessian] | None = None

    def __enter__(self) -> dict[Source, Hessian]:
        for name, layer in self._layers.items():
            hook = partial(self._of_experts if experts.is_mixture(layer) else self._of_layer, name)
            self._hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        return self._hessians

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        self._latest = None

    def _add(self, source: Source, x: Tensor) -> None:
        if source not in self._hessians:
            self._hessians[source] = Hessian(x.shape[-1], x.device)
        self._hessians[source].add(x)

    def _of_layer(self, name: str, layer: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        x, *_ = *args, *keywords.values()
        seen, hessian = self._latest or (None, None)
        if hessian and seen is x and self._hessians.setdefault(Source(name), hessian) is hessian:
            return
        self._add(Source(name), x)
        if x.dim() == 3:
            norms = torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.promote_types(x.dtype, torch.float32))
            self._add(Source(name), normalize(x[:, 0].float()) * norms[:, None] * _SINK_SHARE**0.5)
        self._latest = x, self._hessians[Source(name)]

    def _of_experts(self, name: str, dense: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """A token counts as much as its routing weight makes it count in the output."""
        hidden, ids, routing_weights = experts.routing_of(dense, *args, *keywords.values())
        settings, (end, part) = experts.settings_for(dense), next(iter(experts.weights_of(dense).items()))
        weights, biases = experts.as_rows(dense, getattr(dense, end)), getattr(dense, f"{end}_bias", None)
        routed = ids.flatten().argsort(stable=True).split(ids.flatten().bincount().tolist())
        for expert, (slots, weight) in enumerate(zip(routed, weights, strict=False)):
            if len(slots):
                x, share = hidden[slots // ids.shape[1]], routing_weights.flatten()[slots, None].to(hidden.dtype)
                both = linear(x, weight, None if biases is None else biases[expert])
                self._add(Source(name, part, expert), x * share)
                self._add(Source(name, "down", expert), activate(both, settings) * share)

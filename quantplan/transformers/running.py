"""Running a model of transformers one block at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.calibration.blocks import BlockRunner
from quantplan.runtime.errors import UnsupportedError
from quantplan.transformers.loading import usable_device


def working_device(device: Any) -> torch.device:
    """Return the device that is named, or else a GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return usable_device(device)


def blocks_of(model: Any) -> list[nn.Module]:
    """Return the decoder's layers: of its lists of modules, the one that holds the most."""
    lists = [one for one in model.get_decoder().modules() if isinstance(one, nn.ModuleList)]
    return [*max(lists, key=lambda one: len([*one.modules()]), default=[])]


@contextmanager
def running(model: Any, batches: Sequence[Tensor], device: torch.device) -> Iterator[BlockRunner]:
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise UnsupportedError(f"model: expected one that reads token ids alone, got a {type(model).__name__}")
    call = partial(model, use_cache=False)
    with evaluating(model), BlockRunner(model, blocks_of(model), call, batches, device) as runner:
        yield runner


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training

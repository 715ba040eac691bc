"""Letting `save_pretrained` see packed layers that were put into a model by hand, or by `swap_linears`."""

import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from quantplan.torch.nn.linear import PackedLinear


@cache
def _import_adapter() -> None:
    with suppress(ImportError):  # a transformers that is too old for it could not open the model in any case
        import_module("quantplan.transformers")


def _on_placing(owner: nn.Module, attribute: str, module: nn.Module | None) -> None:
    if isinstance(module, PackedLinear) and "transformers.modeling_utils" in sys.modules:
        _import_adapter()


def watch_for_transformers() -> None:
    register_module_module_registration_hook(_on_placing)

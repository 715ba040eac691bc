"""Putting packed layers into a model."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.formats.nf4 import Nf4Linear
from quantplan.torch.nn.hooks import carry_hooks, current_weight, refuse_own_forward
from quantplan.torch.nn.linear import PackedLinear, linear_with
from quantplan.torch.nn.unpacking import remember_conv1d

M = TypeVar("M", bound=nn.Module)

_ADAPTER = re.compile(r"(^|[._])(lora|adapters?)($|[._\d])", re.IGNORECASE)


def swap_linears(
    model: M,
    convert: Callable[[nn.Linear], nn.Module] = Nf4Linear.from_linear,
    *,
    skip: str | Iterable[str] = (),
    conv1d: bool = False,
) -> M:
    """Replace each `nn.Linear` within `model` by `convert` of it, and return `model`. If one fails, none is replaced.

    `skip` has names such as `"lm_head"`, or patterns such as `"*.gate"`. With `conv1d`, transformers' `Conv1D`, which
    GPT-2 has, counts as a linear layer. Subclasses of `nn.Linear` are left alone, since their owners may read their
    weights, as `nn.MultiheadAttention` does. An adapter's layers that train, such as `lora_A`, are never packed.
    Forward and backward hooks pass to the new layers.
    """
    if isinstance(model, nn.Linear):
        raise InvalidProblemError("model: expected a module that holds linear layers, got one of them: convert it")
    found = _linear_layers(model, [skip] if isinstance(skip, str) else skip)
    chosen = {name: one for name, one in found.items() if conv1d or not _is_conv1d(one)}
    converted: dict[nn.Module, nn.Module] = {}
    for name, dense in chosen.items():
        try:
            if dense not in converted:
                converted[dense] = convert(_as_linear(dense))
        except Exception as error:
            error.add_note(f"while converting {name}")
            raise
    for name, dense in [*chosen.items()]:
        if _ADAPTER.search(name) and dense.weight.requires_grad and isinstance(converted[dense], PackedLinear):
            del chosen[name]  # packed, it could not train
    gone = {name: one for name, one in chosen.items() if one not in converted[one].modules()}
    frozen = {name: one for name, one in gone.items() if getattr(converted[one], "weight", None) is not one.weight}
    for name, dense in gone.items():
        refuse_own_forward(name, dense)
    for concern in _concerns(model, found, chosen, frozen):
        warnings.warn(f"swap_linears {concern}", stacklevel=2)
    for dense in dict.fromkeys(gone.values()):
        carry_hooks(dense, converted[dense])
        remember_conv1d(converted[dense], type(dense) if _is_conv1d(dense) else None)
    for name, dense in chosen.items():
        model.set_submodule(name, converted[dense])
    return name_layers(model)


def name_layers(model: M) -> M:
    """Tell each packed layer its name in `model`, so that its errors can give it."""
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            layer._path = name
    return model


def _linear_layers(model: nn.Module, skip: Iterable[str]) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    found = {name: one for name, one in modules if name and (type(one) is nn.Linear or _is_conv1d(one))}
    skipped = set()
    for pattern in skip:
        if not (matches := [name for name in found if fnmatchcase(name, pattern)]):
            raise InvalidProblemError(f"skip: expected names of linear layers, and none matches {pattern!r}")
        skipped.update(matches)
    return {name: one for name, one in found.items() if name not in skipped}


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _as_linear(dense: Any) -> Any:
    """With its weight up to date. A `Conv1D` holds the transpose."""
    weight = current_weight(dense)
    if weight.is_meta and "forward" in vars(dense):
        raise UnsupportedError("weight: expected its values, got a layer that fetches them when called: swap it first")
    if not _is_conv1d(dense):
        return dense
    linear = linear_with(weight.T).requires_grad_(weight.requires_grad)
    linear.bias = dense.bias
    return linear.train(dense.training)


def _concerns(
    model: nn.Module, found: Mapping[str, Any], chosen: Mapping[str, Any], frozen: Mapping[str, Any]
) -> Iterator[str]:
    """What is allowed, but seldom meant. Replacements do not hold the weights of the `frozen`."""
    if passed := [name for name, one in found.items() if name not in chosen and _is_conv1d(one)]:
        yield f"leaves the Conv1D {_some(passed)} dense: pass conv1d=True, or skip it"
    elif not chosen:
        yield "found no layer to swap: only plain nn.Linear counts, and no subclass"
    owners = Counter(id(one) for module in model.modules() for one in module.parameters(recurse=False))
    if tied := [name for name, one in frozen.items() if owners[id(one.weight)] > 1]:
        yield f"unties the weight of {_some(tied)}, which saves no memory, and tie_weights() would break it: skip it"


def _some(names: list[str]) -> str:
    return names[0] + f" (and {len(names) - 1} more)" * (len(names) > 1)

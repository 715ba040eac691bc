"""From the names in a checkpoint to those in the model, which transformers may have changed since."""

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming


def renamer(model: Any) -> Callable[[str], str]:
    """As `from_pretrained` renames. A checkpoint may be of the base model alone, and so may `model` be."""
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    modules, base = {name for name, _ in model.named_modules(remove_duplicate=False)}, f"{model.base_model_prefix}."

    def depth(name: str) -> int:
        return len(owner_of(name, modules))

    def rename(key: str) -> str:
        renamed = key
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        return max((renamed, key, base + renamed, renamed.removeprefix(base)), key=lambda one: depth(one) - len(one))

    return rename


def rearranger(model: Any) -> Callable[[str], bool]:
    """It tells whether `from_pretrained` splits, joins or permutes the tensor of a name."""
    converters = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightConverter)]
    return lambda name: any(one.rename_source_key(name)[1] for one in converters)


def owner_of(key: str, modules: Container[str]) -> str:
    """The name of the innermost module that a tensor's name starts with."""
    while key and key not in modules:
        key = key.rpartition(".")[0]
    return key


class Ends(NamedTuple):
    """The names of a model's embedding and head. One that it lacks is empty."""

    embedding: str
    head: str


def ends_of(model: Any) -> Ends:
    """A module's last name counts: a tied head comes first as a part of its embedding."""
    names = {module: name for name, module in model.named_modules(remove_duplicate=False)}
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    return Ends(names.get(embedding, ""), names.get(model.get_output_embeddings(), ""))


def some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + f" (and {len(others)} more)" * bool(others)

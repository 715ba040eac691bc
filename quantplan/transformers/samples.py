"""From texts or token ids to the batches that a model is run on."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import AutoTokenizer

from quantplan.checkpoints.opening import locate
from quantplan.runtime.errors import InvalidProblemError

Data: TypeAlias = str | Iterable[str] | Tensor

LENGTH = 2048  # tokens in a sample that is cut from a text
_MOST_RANDOM = 8192  # tokens


def tokenizer_of(name: str, gguf_file: str | None = None) -> Any:
    """Return the tokenizer of a folder, a hub name or a GGUF file, or of `gguf_file` within one of the first two."""
    (repository, gguf_file), lack = locate(name, gguf_file, {}), f"{name or 'model'}: expected a tokenizer with it"
    source = {"gguf_file": gguf_file} if gguf_file else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(repository.name, trust_remote_code=False, **source)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InvalidProblemError(f"{lack}: {str(error).partition(chr(10))[0]}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # as transformers makes it where it finds no files
        raise InvalidProblemError(f"{lack}, got none")
    return tokenizer


def samples_of(data: Data, model: Any, *, joined: bool) -> list[Tensor]:
    """Return the token ids of each sample. Texts are cut to the model's context, after they are `joined` if told."""
    if not isinstance(data, Tensor):
        texts = [data] if isinstance(data, str) else [*data] if isinstance(data, Iterable) else [data]
        if strays := [type(text).__name__ for text in texts if not isinstance(text, str)]:
            raise InvalidProblemError(f"data: expected texts or a tensor of token ids, got a {strays[0]}")
        tokenizer = tokenizer_of(model.name_or_path, getattr(model, "_gguf_file", None))
        runs = [tokenizer(text, verbose=False).input_ids for text in texts if text.strip()]
        runs = [[token for run in runs for token in run]] if joined else runs
        return checked([one for run in runs for one in cut(run, tokenizer, context_of(model))], model)
    if data.dim() != 2 or data.is_floating_point() or data.is_complex() or data.dtype == torch.bool:
        raise InvalidProblemError(
            f"data: expected a row of token ids for each sample, got {data.dtype} {(*data.shape,)}"
        )
    return checked([*data.long().cpu()], model)


def random_like(samples: Sequence[Tensor], model: Any) -> list[Tensor]:
    """Return up to half as many samples, with the same lengths and first tokens, and otherwise seeded random tokens.

    Low ids are the likeliest, since most tokenizers number their tokens from the commonest.
    """
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    count = min(len(samples) // 2, max(1, _MOST_RANDOM // max(map(len, samples))))
    draws = (
        torch.rand(len(one) - 1, generator=generator, dtype=torch.float64, device="cpu") for one in samples[:count]
    )
    return [torch.cat([one[:1], (vocabulary * draw**4).long()]) for one, draw in zip(samples, draws, strict=False)]


def context_of(model: Any, length: int = LENGTH) -> int:
    return min(length, _positions(model) or length)


def _positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def cut(ids: Sequence[int], tokenizer: Any, length: int) -> list[Tensor]:
    """If the tokenizer starts a text with a special token then so does each sample, as models depend on that."""
    start = [first for first in tokenizer("a").input_ids[:1] if first == tokenizer.bos_token_id]
    ids, step = ids[len(start) :] if [*ids[:1]] == start else ids, length - len(start)
    return [torch.tensor([*start, *ids[first : first + step]]) for first in range(0, len(ids), step)]


def checked(samples: list[Tensor], model: Any) -> list[Tensor]:
    """Return those that have a token to predict."""
    if not (samples := [one for one in samples if len(one) > 1]):
        raise InvalidProblemError("data: expected a sample of at least 2 tokens, got none")
    ids, vocabulary = torch.cat(samples), model.config.get_text_config().vocab_size
    if len(strays := ids[(ids < 0) | (ids >= vocabulary)]):
        raise InvalidProblemError(f"data: expected token ids from 0 to {vocabulary - 1}, got {int(strays[0])}")
    if (longest := max(map(len, samples))) > context_of(model, longest):
        raise InvalidProblemError(
            f"data: expected at most the model's {_positions(model)} tokens in a row, got {longest}"
        )
    return samples

"""`compare`: how far one language model's predictions are from another's."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from quantplan.runtime.errors import InvalidProblemError
from quantplan.transformers.running import blocks_of, evaluating, running, working_device
from quantplan.transformers.samples import Data, checked, samples_of

_POSITIONS = 256  # whose probabilities are held at once


class Comparison(NamedTuple):
    """What `compare` finds."""

    kl: float
    """The mean of KL(reference ‖ model) over all positions, in nats."""
    top1: float
    """The share of positions at which both give the same token the highest probability."""
    perplexity: float
    """The model's, on each token but a sample's first."""
    reference_perplexity: float
    """The same of the reference."""


def compare(model: Any, reference: Any, data: Data, *, device: Any = None) -> Comparison:
    """Measure what a causal language model has lost beside its reference, on texts or on rows of token ids.

    Each model runs where it is. If given a `device`, each runs there instead, one block at a time.
    """
    for name, one in ("model", model), ("reference", reference):
        if not hasattr(one, "can_generate") or not one.can_generate() or one.config.is_encoder_decoder:
            raise InvalidProblemError(f"{name}: expected a causal language model, got a {type(one).__name__}")
    samples = samples_of(data, reference if reference.name_or_path else model, joined=False)
    return compared(model, reference, samples, None if device is None else working_device(device))


def compared(model: Any, reference: Any, samples: list[Tensor], device: torch.device | None) -> Comparison:
    sizes = [one.config.get_text_config().vocab_size for one in (model, reference)]
    if sizes[0] != sizes[1]:
        raise InvalidProblemError(f"model: expected the reference's vocabulary of {sizes[1]} tokens, got {sizes[0]}")
    samples, sums = checked(checked(samples, model), reference), torch.zeros(4, dtype=torch.float64)
    with ExitStack() as stack:  # which ends the second first, as the two may share modules
        ours, theirs = (stack.enter_context(closing(_logits(one, samples, device))) for one in (model, reference))
        for ids in tqdm(samples, desc="Comparing", unit="sample", leave=False):
            logits, true_logits = next(ours), next(theirs)
            for start in range(0, len(ids), _POSITIONS):
                q, p = (one[start : start + _POSITIONS].to(logits.device).float() for one in (logits, true_logits))
                sums += _sums(q.log_softmax(-1), p.log_softmax(-1), ids[start + 1 :][:_POSITIONS].to(q.device)).cpu()
    positions = sum(map(len, samples))
    return Comparison(*(sums[:2] / positions).tolist(), *(sums[2:] / (positions - len(samples))).exp().tolist())


def _sums(q: Tensor, p: Tensor, following: Tensor) -> Tensor:
    """From log probabilities, the sums of the KL divergence, of the agreement, and of each model's loss."""
    terms = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1), q.argmax(-1) == p.argmax(-1)
    losses = (-one.gather(1, following[:, None]) for one in (q, p))
    return torch.stack([one.sum(dtype=torch.float64) for one in (*terms, *losses)])


@torch.no_grad()
def _logits(model: Any, samples: Sequence[Tensor], device: torch.device | None) -> Generator[Tensor, None, None]:
    if device is None:
        for ids in samples:
            with evaluating(model):
                logits = model(ids[None].to(model.device), use_cache=False).logits[0]
            yield logits
        return
    with running(model, [ids[None] for ids in samples], device) as runner:
        for number in range(len(blocks_of(model))):
            runner.run(number)
        yield from (output.logits[0] for output in runner.outputs())

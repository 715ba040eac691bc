"""A file's special tokens, and those at which llama.cpp stops generating."""

from typing import Any

from quantplan.interop.gguf_files import GgufModel
from quantplan.runtime.errors import InvalidProblemError

_DEFAULT_EOS = {"llama": 2, "gpt2": 11}  # by the kind of tokenizer
# Each of these ends the text, whatever the metadata says.
_ENDS = """
    <|eot_id|> <|eot|> <|eom_id|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|>
    <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <|endoftext|> <|end_of_text|> </s> <eos> <EOT> _<EOT>
    [EOT] [EOS] [e~[ <\uff5cend▁of▁sentence\uff5c>
"""
# So does the token with each of these roles. If the metadata names none, it is found by its text.
_ROLES = {
    "eot": "",
    "eom": "",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
# A token ends nothing in a vocabulary where all of these others do.
_OVERRULED = [
    ("<|end|>", "<|return|> <|call|>"),
    ("<|end|>", "<|return|> <|calls|>"),
    ("<|end|>", "<|flush|> <|call|>"),
    ("<|end|>", "<|flush|> <|calls|>"),
    ("</s>", "<|tool_response>"),
]


def special_tokens(model: GgufModel, vocab_size: int) -> dict[str, int | None]:
    """Return those of a `config.json`."""
    eos = _DEFAULT_EOS.get(str(model.value("tokenizer.ggml.model")))
    return {
        "bos_token_id": _token(model, "bos", vocab_size),
        "eos_token_id": _token(model, "eos", vocab_size, eos),
        "pad_token_id": _token(model, "padding", vocab_size),
    }


def generation_config(model: GgufModel, vocab_size: int) -> dict[str, Any]:
    """The file's own `eos` comes first among the stop tokens, as `generate` pads with that."""
    config: dict[str, Any] = special_tokens(model, vocab_size)
    ids = {text: number for number, text in enumerate(model.array("tokenizer.ggml.tokens")[:vocab_size])}

    def found(texts: str) -> list[int]:
        return [ids[text] for text in texts.encode().split() if text in ids]

    roles = [_token(model, role, vocab_size, next(iter(found(texts)), None)) for role, texts in _ROLES.items()]
    idle = [one for text, others in _OVERRULED if len(found(others)) == len(others.split()) for one in found(text)]
    stops = [one for one in dict.fromkeys([config["eos_token_id"], *roles, *found(_ENDS)]) if one not in (None, *idle)]
    config["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), None)
    if suppressed := [one for one in model.array("tokenizer.ggml.suppress_tokens") if one in range(vocab_size)]:
        config["suppress_tokens"] = suppressed
    return config


def _token(model: GgufModel, role: str, vocab_size: int, default: int | None = None) -> int | None:
    """As in llama.cpp, an id beyond the vocabulary counts as none."""
    if type(named := model.value(key := f"tokenizer.ggml.{role}_token_id", -1)) is not int:
        raise InvalidProblemError(f"{key}: expected an integer, got {named!r}")
    return next((one for one in (named, default) if one is not None and 0 <= one < vocab_size), None)

"""A file of text for a model to read: plain UTF-8, or JSON Lines with `text` or chat `messages`."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from jinja2 import TemplateError

from quantplan.runtime.errors import InvalidProblemError

_MOST_CHARACTERS = 16  # for each token that is wanted: any more of a plain file is left unread


def read_tokens(path: Path, tokenizer: Any, most: int) -> list[list[int]]:
    """Return the token ids of each text from the start of the file, up to so many in all."""
    runs = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for run in _runs(file, path, tokenizer, most):
                runs.append(run[:most])
                if (most := most - len(run)) <= 0:
                    break
    except UnicodeDecodeError as error:
        raise InvalidProblemError(f"{path}: expected text in UTF-8: {error.reason}") from None
    return runs


def _runs(file: TextIO, path: Path, tokenizer: Any, most: int) -> Iterator[list[int]]:
    first = file.readline(max(most * _MOST_CHARACTERS, 2**20))
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not _record(first):
        text = (first + file.read(most * _MOST_CHARACTERS))[: most * _MOST_CHARACTERS]
        if "\0" in text:
            raise InvalidProblemError(f"{path}: expected text in UTF-8, got a zero byte")
        yield tokenizer(text if text.strip() else "", verbose=False).input_ids
        return
    for number, line in enumerate(chain([first if first.endswith("\n") else first + file.readline()], file), 1):
        try:
            match _record(line):
                case {"text": str(text)}:
                    yield tokenizer(text, verbose=False).input_ids
                case {"messages": [_, *_] as chat} if all(isinstance(one, dict) and "role" in one for one in chat):
                    text = tokenizer.apply_chat_template(chat, tokenize=False)
                    yield tokenizer(text, add_special_tokens=False, verbose=False).input_ids
                case _ if line.strip():
                    raise ValueError('expected a JSON object with "text", or with "messages" that each have a "role"')
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidProblemError(f"{path}: line {number}: {' '.join(str(error).split())}") from None


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None

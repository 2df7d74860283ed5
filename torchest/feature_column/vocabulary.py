"""Reading and checking vocabularies, and turning ids back into their entries."""

import gzip
import logging
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from torchest.core import files
from torchest.core.errors import ConfigError
from torchest.data.formats.storage import GZIP_MAGIC
from torchest.data.formats.text import DecodeError, decode_file
from torchest.feature_column.hashing import as_text

logger = logging.getLogger(__name__)

Vocabulary = tuple[str, ...] | tuple[int, ...]
_LINE_END = re.compile(r"\r*\n|\r")  # str.splitlines would also split at a form feed, and more


@dataclass(frozen=True)
class VocabularyIds:
    """Stands in for text in a traced program, which returns `ids` for its caller to look up."""

    ids: torch.Tensor
    vocabulary: np.ndarray


def decode(ids: torch.Tensor, vocabulary: np.ndarray) -> np.ndarray | VocabularyIds:
    """The entries of `vocabulary` at `ids`, or, while a model is being exported, both of them."""
    if torch.compiler.is_exporting():
        return VocabularyIds(ids, vocabulary)
    return vocabulary[ids.numpy(force=True)]


def check_vocabulary(name: str, words: Any) -> Vocabulary:
    """`words` as a tuple of distinct strings, or of distinct integers."""
    words = words.tolist() if hasattr(words, "tolist") else words
    if isinstance(words, (str, bytes, set, frozenset)) or not hasattr(words, "__len__"):
        raise ConfigError(f"{name} must be a list, whose order gives the ids, but is {words!r}.")
    if not len(words):
        raise ConfigError(f"{name} is empty. Give it at least one entry.")
    text = isinstance(next(iter(words)), (str, bytes))
    for word in words:
        if isinstance(word, bool) or not isinstance(word, (str, bytes) if text else Integral):
            raise ConfigError(f"{name} must hold only text or only integers, but holds {word!r}.")
    vocabulary = tuple(map(as_text, words)) if text else tuple(map(int, words))
    if repeat := _first_repeat(vocabulary):
        raise ConfigError(f"{name} holds {vocabulary[repeat[0]]!r} twice. Remove one.")
    return vocabulary


def read_vocabulary(path: files.PathLike, size: int | None, *, integers: bool) -> Vocabulary:
    """The first `size` lines of a file, or all of them. Spaces are part of an entry."""
    lines = _LINE_END.split(_read_text(path))
    while lines and not lines[-1].strip():
        lines.pop()
    if len(lines) < (size or 1):
        fix = f"Lower vocabulary_size, which is {size}." if lines else "Give it one entry a line."
        raise ConfigError(f"The vocabulary file {path} has {len(lines)} entries. {fix}")
    words: list[Any] = lines[:size]
    for place, line in enumerate(words):
        if not line:
            raise ConfigError(
                f"Line {place + 1} of the vocabulary file {path} is empty. Remove it or fill it: "
                "an entry's id is its line number."
            )
        if integers:
            if not re.fullmatch(r"\s*[-+]?\d{1,19}\s*", line):
                raise ConfigError(
                    f"Line {place + 1} of the vocabulary file {path} is {line!r}, which is not an "
                    "integer. Fix the line, or give the column dtype=str."
                )
            words[place] = int(line)
    if repeat := _first_repeat(words):
        first, second = repeat
        raise ConfigError(
            f"The vocabulary file {path} has {words[first]!r} on both line {first + 1} and line "
            f"{second + 1}. Remove one."
        )
    if not integers and (spaced := next((word for word in words if word != word.strip()), None)):
        logger.warning(
            "Line %d of the vocabulary file %s is %r. Its spaces are part of the entry, so it will "
            "not match a value without them.",
            words.index(spaced) + 1,
            path,
            spaced,
        )
    return tuple(words)


def _read_text(path: files.PathLike) -> str:
    try:
        data = files.read(path)
        text = decode_file(gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data)
        if "\0" in text:  # UTF-16 without a byte-order mark decodes, but no entry would match
            raise DecodeError(text.count("\n", 0, text.index("\0")) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"The vocabulary file {path} cannot be read: {error}") from error
    except DecodeError as error:
        raise ConfigError(
            f"Line {error.line} of the vocabulary file {path} is not UTF-8 text. Save it as UTF-8."
        ) from None
    return text


def _first_repeat(words: Sequence[Any]) -> tuple[int, int] | None:
    places: dict[Any, int] = {}
    for place, word in enumerate(words):
        if places.setdefault(word, place) != place:
            return places[word], place
    return None

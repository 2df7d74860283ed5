"""`WarmStartSettings` and `VocabInfo`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from torchest.core import files
from torchest.core.checks import check_choice, check_int
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.feature_column.vocabulary import check_vocabulary, read_vocabulary

Words = files.PathLike | Sequence[str] | Sequence[int]


@dataclass(frozen=True)
class VocabInfo:
    """How the vocabulary behind one axis of a variable has changed. Each word keeps its weights.

    Args:
        new_vocab: The model's vocabulary: a file with one word a line, or a list.
        new_vocab_size: How many of its words count. -1 means all.
        num_oov_buckets: The entries that follow the words on that axis.
        old_vocab: The vocabulary that the checkpoint was trained with.
        old_vocab_size: How many of its words count. -1 means all.
        backup_initializer: Fills the weights of new words and of the buckets in place, as
            `nn.init.zeros_` does. By default they stay as the model made them.
        axis: The axis of the model's own tensor that has one entry per word: 0 or 1.
    """

    new_vocab: Words
    new_vocab_size: int
    num_oov_buckets: int
    old_vocab: Words
    old_vocab_size: int = -1
    backup_initializer: Callable[[torch.Tensor], Any] | None = None
    axis: int = 0

    def __post_init__(self) -> None:
        for name in ("new_vocab_size", "old_vocab_size"):
            if getattr(self, name) != -1:
                check_int(name, getattr(self, name))
        check_int("num_oov_buckets", self.num_oov_buckets, 0)
        if self.axis not in (0, 1):
            raise ConfigError(f"axis must be 0 or 1, but is {self.axis!r}.")
        if not (self.backup_initializer is None or callable(self.backup_initializer)):
            raise ConfigTypeError(
                "backup_initializer must be a function such as torch.nn.init.zeros_, but is "
                f"{self.backup_initializer!r}."
            )

    def read_vocabularies(self) -> tuple[list[str], list[str]]:
        """The old words and the new ones."""
        old = _words("old_vocab", self.old_vocab, self.old_vocab_size)
        return old, _words("new_vocab", self.new_vocab, self.new_vocab_size)

    def old_ids_and_size(self) -> tuple[torch.Tensor, int]:
        """The old id of each new one, or -1 if it had none, and the number of old words."""
        old, new = self.read_vocabularies()
        ids = {word: number for number, word in enumerate(old)}
        found = [ids.get(word, -1) for word in new]
        return torch.tensor(found + [-1] * self.num_oov_buckets), len(old)


def _words(name: str, given: Words, size: int) -> list[str]:
    limit = None if size == -1 else size
    if isinstance(given, (str, os.PathLike)):
        return list(map(str, read_vocabulary(given, limit, integers=False)))
    words = check_vocabulary(name, given)
    if size > len(words):
        raise ConfigError(f"{name}_size is {size}, but {name} has {len(words)} words. Lower it.")
    return list(map(str, words[:limit]))


@dataclass(frozen=True)
class WarmStartSettings:
    """Where a model's first weights come from, while its `model_dir` has no checkpoint.

    A variable is named by its `state_dict` key. The weights of one feature column are named
    `<layer>/<column>`, as in `linear/color`. Ready-made estimators also take TensorFlow's names.

    Args:
        ckpt_to_initialize_from: A torchest or TensorFlow checkpoint, a folder of either, or a
            safetensors file.
        vars_to_warm_start: A regular expression, or a list of them, for the start of the names
            to load. None loads only those in `var_name_to_vocab_info`.
        var_name_to_vocab_info: A `VocabInfo` for each variable whose vocabulary has changed.
        var_name_to_prev_var_name: The name in the checkpoint, for each that is different there.
        training_state: Whether to take over the optimizer, the schedule and the global step too.
            It needs a torchest checkpoint of the same model and optimizer.
        partition_strategy: How TensorFlow spread ids over the partitions of a table: `"div"` in
            runs, or `"mod"` in turn, as `tf.compat.v1.nn.embedding_lookup` does by default. One
            value is for every table. A dict gives it for the variables that it names.
    """

    ckpt_to_initialize_from: files.PathLike
    vars_to_warm_start: str | Sequence[str] | None = ".*"
    var_name_to_vocab_info: Mapping[str, VocabInfo] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None
    _: KW_ONLY
    training_state: bool = False
    partition_strategy: str | Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        path = self.ckpt_to_initialize_from
        if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
            raise ConfigTypeError(f"ckpt_to_initialize_from must be a path, but is {path!r}.")
        _check_mapping("var_name_to_vocab_info", self.var_name_to_vocab_info, VocabInfo)
        _check_mapping("var_name_to_prev_var_name", self.var_name_to_prev_var_name, str)
        given = self.partition_strategy
        for strategy in given.values() if isinstance(given, Mapping) else filter(None, [given]):
            check_choice("partition_strategy", strategy, ("div", "mod"))
        if not (self.compiled_patterns() or self.var_name_to_vocab_info):
            raise ConfigError("vars_to_warm_start is empty, so nothing would be loaded. Name some.")
        if not isinstance(self.training_state, bool):
            raise ConfigTypeError(
                f"training_state must be True or False, but is {self.training_state!r}."
            )
        changes = self.var_name_to_vocab_info or self.var_name_to_prev_var_name
        if self.training_state and (changes or self.vars_to_warm_start != ".*"):
            raise ConfigError(
                "training_state=True takes over the whole model as it was, so it goes with no "
                "patterns, renames or vocabularies. Remove those, or training_state."
            )

    def compiled_patterns(self) -> list[re.Pattern[str]]:
        """The regular expressions in `vars_to_warm_start`."""
        given = () if self.vars_to_warm_start is None else self.vars_to_warm_start
        patterns: Any = given if isinstance(given, (list, tuple)) else [given]
        try:
            return [re.compile(pattern) for pattern in patterns]
        except (re.error, TypeError) as error:
            raise ConfigError(
                f"vars_to_warm_start must be regular expressions, such as 'encoder.*', but is "
                f"{given!r}: {error}."
            ) from None


def _check_mapping(name: str, given: Any, kind: type) -> None:
    fits = isinstance(given, Mapping) and all(
        isinstance(key, str) and isinstance(value, kind) for key, value in given.items()
    )
    if given is not None and not fits:
        raise ConfigTypeError(f"{name} must map names to a {kind.__name__} each, but is {given!r}.")

"""Matching a model's variables with a source's, and filling them."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchest.checkpoint.reading import Checkpoint
from torchest.core import files, seeds
from torchest.core.errors import CheckpointError, ConfigError, ConfigTypeError, listing, suggest
from torchest.core.logs import warn_once
from torchest.core.shards import is_sharded, local, own_rows
from torchest.distribute.variables import is_summed
from torchest.estimator.warm_start import meaning, sources
from torchest.estimator.warm_start.copying import Copy, WarmRows
from torchest.estimator.warm_start.settings import VocabInfo, WarmStartSettings
from torchest.estimator.warm_start.sources import Stored, TensorFlowSource, TorchestSource
from torchest.estimator.warm_start.table_origins import plan_table, start_table
from torchest.estimator.warm_start.targets import OtherNames, Target, targets_of
from torchest.nn.embedding import InitialRows

logger = logging.getLogger(__name__)

# TensorFlow's names for the weights of feature columns, which it always looks up by "div".
_FEATURE_COLUMN = re.compile(r"/embedding_weights$|(^|/)linear_model/.+/weights$")


class WarmStart:
    """An estimator's `warm_start_from`. Nothing is read until it is needed.

    To evaluate or predict, it stands in for a checkpoint of step 0.

    Attributes:
        path: The source, as it was given.
        seed: The seed for building the model in that case.
    """

    step = 0
    weights_id = ""

    def __init__(
        self, given: files.PathLike | WarmStartSettings, other_names: OtherNames, seed: int | None
    ) -> None:
        if not isinstance(given, (str, os.PathLike, WarmStartSettings)):
            raise ConfigTypeError(
                f"warm_start_from must be a path or a te.WarmStartSettings, but is {given!r}."
            )
        self._settings = given if isinstance(given, WarmStartSettings) else WarmStartSettings(given)
        self._other_names = other_names
        self.path = os.fspath(self._settings.ckpt_to_initialize_from)
        self.seed = seed or 0

    def whole_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from if `training_state` is set, and otherwise None."""
        if not self._settings.training_state:
            return None
        source = sources.open_source(self.path)
        if not isinstance(source, TorchestSource):
            raise ConfigError(
                f"training_state=True needs a torchest checkpoint, and {self.path} is not one. "
                "Remove it to load the weights alone."
            )
        return source.checkpoint

    def apply(self, model: nn.Module, seed: int, rank: int = 0) -> None:
        """Fills the chosen variables of a `model` that the replica `rank` has just built."""
        source, targets = sources.open_source(self.path), list(targets_of(model, self._other_names))
        if isinstance(source, TensorFlowSource):  # TensorFlow's batch norm has no such counter
            targets = [t for t in targets if not t.key.endswith("num_batches_tracked")]
        vocabularies = self._by_target("var_name_to_vocab_info", targets)
        renames = self._by_target("var_name_to_prev_var_name", targets)
        wanted = self._matching(targets) | vocabularies.keys()
        if idle := [target.names[0] for target in renames if target not in wanted]:
            raise ConfigError(
                f"var_name_to_prev_var_name has {idle[0]!r}, which vars_to_warm_start does not "
                "match. Add it there, or remove it."
            )
        copies = {
            target: _plan(target, source, renames.get(target), vocabularies.get(target), seed)
            for target in targets
            if target in wanted
        }
        warnings: list[str | None] = []
        if isinstance(source, TorchestSource):
            comparison = meaning.SourceComparison(model, source, targets)
            as_is = wanted - vocabularies.keys() - renames.keys()
            warnings += comparison.check_vocabularies(vocabularies, renames)
            warnings.append(comparison.check_descriptions(as_is, renames.values()))
            comparison.adopt_input_types(wanted)
        elif isinstance(source, TensorFlowSource):
            warnings = [meaning.trimming_warning(model), self._partition(copies, source, targets)]
        for warning in filter(None, warnings if rank == 0 else ()):
            warn_once(__name__, warning)
        for target, copy in copies.items():
            if target.is_dynamic:
                start_table(model, target, copy, vocabularies.get(target))
            elif (table := target.remote_table) is not None:
                table.initial_rows = WarmRows.of(table.initial_rows, copy)
            elif rank and is_summed(target.owner):
                target.tensor.zero_()  # the first replica carries the whole sum
            elif is_sharded(target.tensor):
                copy.fill(local(target.tensor), own_rows(target.tensor).start)
            else:
                copy.fill(torch.atleast_1d(target.tensor.detach()))
        if rank == 0:
            message = "Warm-started %d of %d variables from %s"
            logger.info(message, len(copies), len(targets), source.path)

    def _partition(
        self, copies: dict[Target, Copy], source: TensorFlowSource, targets: Sequence[Target]
    ) -> str | None:
        """Applies `partition_strategy` to `copies`. Returns a warning if one of them needs it."""
        given, unspecified = self._settings.partition_strategy, []
        if isinstance(given, Mapping):
            strategies = self._by_target("partition_strategy", targets)
        else:
            strategies = {target: given for target in copies if target.is_table}
        for target, copy in copies.items():
            key = copy.stored.key
            if len(sizes := source.partitions(key)) < 2:
                continue
            if (strategy := strategies.get(target)) == "mod":
                if sizes != [len(range(p, sum(sizes), len(sizes))) for p in range(len(sizes))]:
                    raise CheckpointError(
                        f"{key!r} in {source.path} has partitions of {listing(sizes)} rows, which "
                        'no lookup by "mod" can have read. Give it the partition_strategy "div".'
                    )
                copies[target] = dataclasses.replace(copy, interleaved=len(sizes))
            elif strategy is None and target.is_table and not _FEATURE_COLUMN.search(key):
                unspecified.append(repr(key))
        if not unspecified:
            return None
        return (
            f"{listing(unspecified)} in {source.path} is partitioned, and its rows are loaded in "
            "the order of the partitions. If TensorFlow 1's embedding_lookup read it, which "
            'defaults to "mod", each id gets the row of another. Give WarmStartSettings a '
            'partition_strategy: "mod" or "div".'
        )

    def _matching(self, targets: Sequence[Target]) -> set[Target]:
        found: set[Target] = set()
        for pattern in self._settings.compiled_patterns():
            matches = {t for t in targets if any(map(pattern.match, (*t.names, t.key)))}
            if not matches:
                raise ConfigError(
                    f"vars_to_warm_start has {pattern.pattern!r}, which matches the start of no "
                    f"variable's name. The model has {listing((t.names[0] for t in targets), 12)}."
                )
            found |= matches
        return found

    def _by_target(self, setting: str, targets: Sequence[Target]) -> dict[Target, Any]:
        given: Mapping[str, Any] = getattr(self._settings, setting) or {}
        known = {name: target for target in targets for name in target.names}
        for name in given:
            if name not in known:
                hint = suggest(name, known)
                raise ConfigError(f"{setting} has {name!r}, which the model lacks. {hint}")
        return {known[name]: value for name, value in given.items()}


def _plan(
    target: Target,
    source: sources.WeightSource,
    old_name: str | None,
    vocabulary: VocabInfo | None,
    seed: int,
) -> Copy:
    stored = _find(target, source, old_name)
    if target.is_dynamic or stored.is_dynamic:
        return plan_table(target, source, stored, vocabulary)
    axes, old_shape = None, stored.shape
    if isinstance(source, TensorFlowSource) and target.is_kernel and len(old_shape) > 1:
        *window, inputs, outputs = range(len(old_shape))
        axes = (outputs, inputs, *window)
        old_shape = tuple(old_shape[axis] for axis in axes)
    if nn.parameter.is_lazy(target.tensor):
        target.tensor.materialize(old_shape)
    name, shape = target.names[0], target.shape
    copy = Copy(source, stored, target.rows or range(shape[0] if shape else 1), axes)
    free = vocabulary.axis if vocabulary else len(shape)
    if len(shape) != len(old_shape) or _without(shape, free) != _without(old_shape, free):
        raise CheckpointError(
            f"Cannot warm-start {name!r}: it is {list(shape)} in the model, but {list(old_shape)} "
            f"in {source.path}. Leave it out with vars_to_warm_start, or describe a changed "
            "vocabulary in var_name_to_vocab_info."
        )
    if vocabulary is None:
        return copy
    old_ids, old_words = vocabulary.old_ids_and_size()
    if free >= len(shape) or len(old_ids) != shape[free] or old_words > old_shape[free]:
        raise ConfigError(
            f"The VocabInfo of {name!r} has {len(old_ids)} new words and buckets, and {old_words} "
            f"old words, on axis {free}. But the variable is {list(shape)} in the model, and "
            f"{list(old_shape)} in {source.path}. Fix its sizes or its axis."
        )
    backup = None
    if (initializer := vocabulary.backup_initializer) is not None:
        width, dtype = math.prod(shape[1:]), target.tensor.dtype
        backup = InitialRows(shape[0], width, dtype, initializer, seeds.derive(seed, name), None)
    return dataclasses.replace(copy, old_ids=old_ids, axis=free, backup=backup)


def _find(target: Target, source: sources.WeightSource, old_name: str | None) -> Stored:
    names = target.names if old_name is None else (old_name,)
    for name in names:
        if name in source.variables:
            return source.variables[name]
    # A plain state_dict records no column offsets. If its shape matches, assume the model's.
    if target.rows and old_name is None and not isinstance(source, TorchestSource):
        whole = source.variables.get(target.key)
        if whole is not None and whole.shape == target.whole_shape:
            return Stored(whole.key, target.shape, target.rows.start)
    sought = names[-1] if isinstance(source, TensorFlowSource) else names[0]
    raise CheckpointError(
        f"Cannot warm-start {target.names[0]!r}: {source.path} has no {sought!r}. "
        f"{suggest(sought, source.variables)} Give its name there in var_name_to_prev_var_name, or "
        "leave it out with vars_to_warm_start."
    )


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def seed_of(weights: Checkpoint | WarmStart) -> int:
    """The random seed of the job that `weights` come from."""
    return weights.seed if isinstance(weights, WarmStart) else int(weights.state("call")["seed"])

"""`FeatureEncoder`: turns raw features into tensors, independently of a model."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchest.core import files, flat
from torchest.core.errors import ConfigError
from torchest.data.features import DType, Feature, VarLenFeature
from torchest.feature_column import serialization
from torchest.feature_column.blocks import TYPES, NumericBlock
from torchest.feature_column.columns import FeatureColumn, NumericColumn
from torchest.feature_column.feature_layer import FeatureLayer
from torchest.feature_column.feature_types import FeatureType
from torchest.feature_column.normalizers import TracedNormalizer
from torchest.feature_column.raw import RawBatch
from torchest.feature_column.sequence_blocks import AnyBlock
from torchest.feature_column.sequence_layout import SequenceLayout
from torchest.feature_column.table_layout import DenseLayout, LinearLayout, as_columns

FILE_NAME = "encoder.json"
FORMAT = "torchest.feature_encoder"
VERSION = 3
_DTYPES: dict[str, DType] = {"text": str, "integers": torch.int64, "floats": torch.float64}


class FeatureEncoder:
    """Turns raw features into the few tensors that the layers of feature columns work on.

    Those layers do this themselves for each batch. An encoder does it ahead of them: once for a
    whole dataset, in `Dataset.map`, or in front of an exported model. Its tensors have rows on
    their first axis, and can be shuffled, batched and split like any others.

    Args:
        dense: The columns of a `DenseFeatures`.
        linear: The columns of a `LinearModel`.
        sparse_combiner: That of the `LinearModel`.
        keep: Raw features to pass on even though a column reads them.
        sequence: The columns of a `SequenceFeatures`.
        context: Its `context_columns`.
    """

    def __init__(
        self,
        *,
        dense: Iterable[FeatureColumn] = (),
        linear: Iterable[FeatureColumn] = (),
        sparse_combiner: str = "sum",
        keep: Iterable[str] = (),
        sequence: Iterable[FeatureColumn] = (),
        context: Iterable[FeatureColumn] = (),
    ) -> None:
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        self._blocks: dict[str, AnyBlock] = {}
        self._specs: dict[str, Feature] = {}
        self._typed: set[str] = set()  # the features whose type matters to a column
        self._types: dict[str, FeatureType] = {}  # those that training saw for plain keys
        self._version = VERSION
        dense, linear = as_columns(dense), as_columns(linear)
        sequence, context = as_columns(sequence), as_columns(context)
        blocks: list[AnyBlock] = [*DenseLayout(dense).blocks] if dense else []
        blocks += LinearLayout(linear, sparse_combiner).blocks if linear else []
        blocks += SequenceLayout(sequence, context).blocks if sequence or context else []
        for block in blocks:
            self._add(serialization.key_of(block), block)

    @classmethod
    def of(cls, model: nn.Module, *, keep: Iterable[str] = ()) -> "FeatureEncoder":
        """The encoder for every `DenseFeatures`, `LinearModel` and `SequenceFeatures` in `model`.

        It converts the raw keys of crosses to the types that the model was trained on.
        """
        encoder = cls(keep=keep)
        for module in model.modules():
            if isinstance(module, FeatureLayer):
                for key, block in module.blocks:
                    encoder._add(key, block)
                encoder._add_types(module.input_types())
        return encoder

    def _add_types(self, types: Mapping[str, Any]) -> None:
        for name, given in types.items():
            known = self._types.setdefault(name, FeatureType(*given))
            if name not in self._typed:
                self._specs[name] = VarLenFeature(_DTYPES[known.kind])
            if known.kind == "text":  # a reader that guessed numbers would lose zeros and signs
                self._typed.add(name)

    def _add(self, key: str, block: AnyBlock) -> None:
        if self._blocks.setdefault(key, block) != block:
            raise ConfigError(
                "Two layers have columns that differ only in their normalizer_fn, and the "
                "functions cannot be told apart. Give both the same function, or other keys."
            )
        for column in block.columns:
            plain = {k for c in column.walk() for k in getattr(c, "keys", ()) if type(k) is str}
            for name, spec in column.needs():
                # A cross accepts a raw key of any type, so another column's spec takes priority.
                if name not in plain:
                    self._typed.add(name)
                    self._specs[name] = spec
                self._specs.setdefault(name, spec)

    @property
    def feature_spec(self) -> dict[str, Feature]:
        """The raw features that are read, each with its type."""
        return dict(self._specs)

    @property
    def dtypes(self) -> dict[str, DType]:
        """The type in which to read each raw feature from a file, where that matters."""
        return {name: spec.dtype for name, spec in self._specs.items() if name in self._typed}

    def __call__(self, features: Mapping[str, Any], labels: Any = None) -> Any:
        """`features`, with those that columns read replaced by encoded ones.

        Given `labels`, it returns them too, as a pair, so that `Dataset.map` can take an encoder.
        Encoding a second time changes nothing.
        """
        raw = RawBatch(features, self._types)
        given = flat.stored(features)
        encoded = {k: v for k, v in given.items() if k not in self._specs or k in self._keep}
        for key, block in self._blocks.items():
            if f"{key}/{block.leaves[0]}" not in features:
                leaves = block.encode(raw)
                if isinstance(block, NumericBlock) and not torch.compiler.is_exporting():
                    block.check_finite(leaves["values"], refuse=False)
                if self._version == 1:  # programs traced with version 1 have no such input
                    leaves.pop(TYPES, None)
                encoded.update({f"{key}/{name}": leaf for name, leaf in leaves.items()})
        encoded = flat.hiding_flat(encoded)
        return encoded if labels is None else (encoded, labels)

    def save(self, folder: files.PathLike) -> None:
        """Writes `encoder.json` into `folder`, and a traced program for each `normalizer_fn`."""
        contents = self.to_files()
        files.make_folder(folder)
        for name, data in contents.items():
            files.publish(files.join(folder, name), data)

    def to_files(self) -> dict[str, bytes]:
        """What `save` writes, by file name and in order."""
        contents: dict[str, bytes] = {}
        names: dict[tuple[Any, ...], str] = {}

        def store(column: NumericColumn) -> str:
            traced = id(column.normalizer_fn), column.shape, column.normalizer_dtype
            if traced not in names:
                names[traced] = f"normalizer_{len(names)}.pt2"
                contents[names[traced]] = TracedNormalizer.of(column).program
            return names[traced]

        blocks = {key: serialization.to_json(block, store) for key, block in self._blocks.items()}
        data = {"format": FORMAT, "version": self._version, "keep": self._keep, "blocks": blocks}
        return {**contents, FILE_NAME: json.dumps({**data, "types": self._types}).encode()}

    @classmethod
    def load(cls, folder: files.PathLike) -> "FeatureEncoder":
        """Reads what `save` wrote. It needs neither the columns' code nor their vocabulary files.

        A traced `normalizer_fn` is a `torch.export` file, so load only folders that you trust.
        """
        path = files.join(folder, FILE_NAME)
        return cls.from_files(lambda name: files.read(files.join(folder, name)), path)

    @classmethod
    def from_files(cls, read: Callable[[str], bytes], path: str = FILE_NAME) -> "FeatureEncoder":
        """The reverse of `to_files`. `read` returns a file's content, and `path` is for errors."""

        @functools.cache
        def fetch(asset: str) -> TracedNormalizer:
            return TracedNormalizer(read(files.split(asset)[1]))

        try:
            data = json.loads(read(FILE_NAME))
            if data["format"] != FORMAT or data["version"] > VERSION:
                raise ConfigError(
                    f"{path} is {data['format']} version {data['version']}, but this torchest "
                    f"reads {FORMAT} up to version {VERSION}. Upgrade torchest, or save it again."
                )
            encoder = cls(keep=data["keep"])
            encoder._version = data["version"]
            for key, block in data["blocks"].items():
                encoder._add(key, serialization.from_json(block, fetch))
            encoder._add_types(data.get("types", {}))
        except ConfigError:
            raise
        except Exception as error:  # torch.export.load raises errors of many kinds
            raise ConfigError(
                f"{path} or a file beside it is missing or damaged ({error!r}). Save the encoder "
                "again."
            ) from error
        return encoder

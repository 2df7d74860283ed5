"""`FeatureEncoder`: the step from raw features to tensors, apart from any model."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from torchest.core import files
from torchest.core.errors import ConfigError
from torchest.data.features import Feature
from torchest.feature_column import stored
from torchest.feature_column.blocks import Block
from torchest.feature_column.columns import FeatureColumn, NumericColumn
from torchest.feature_column.layers import FeatureLayer
from torchest.feature_column.layout import DenseLayout, LinearLayout, as_columns
from torchest.feature_column.normalizers import TracedNormalizer
from torchest.feature_column.raw import RawBatch

FILE_NAME = "encoder.json"
FORMAT = "torchest.feature_encoder"
VERSION = 1


class FeatureEncoder:
    """Turns raw features into the few tensors that `DenseFeatures` and `LinearModel` work on.

    Those layers do this themselves for each batch. An encoder does it ahead of them: once for a
    whole dataset, in `Dataset.map`, or in front of an exported model. Its tensors have rows on
    their first axis, and can be shuffled, batched and split like any others.

    Args:
        dense: The columns of a `DenseFeatures`.
        linear: The columns of a `LinearModel`.
        sparse_combiner: That of the `LinearModel`.
        keep: Raw features to pass on even though a column reads them.
    """

    def __init__(
        self,
        *,
        dense: Iterable[FeatureColumn] = (),
        linear: Iterable[FeatureColumn] = (),
        sparse_combiner: str = "sum",
        keep: Iterable[str] = (),
    ) -> None:
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        self._blocks: dict[str, Block] = {}
        self._specs: dict[str, Feature] = {}
        self._typed: set[str] = set()  # the features whose type matters to a column
        dense, linear = as_columns(dense), as_columns(linear)
        blocks = DenseLayout(dense).blocks if dense else []
        blocks += LinearLayout(linear, sparse_combiner).blocks if linear else []
        for block in blocks:
            self._add(stored.key_of(block), block)

    @classmethod
    def of(cls, model: nn.Module, *, keep: Iterable[str] = ()) -> "FeatureEncoder":
        """The encoder for every `DenseFeatures` and `LinearModel` in `model`."""
        encoder = cls(keep=keep)
        for module in model.modules():
            for key, block in module.blocks if isinstance(module, FeatureLayer) else ():
                encoder._add(key, block)
        return encoder

    def _add(self, key: str, block: Block) -> None:
        if self._blocks.setdefault(key, block) != block:
            raise ConfigError(
                "Two layers have columns that differ only in their normalizer_fn, so their encoded "
                "features cannot be told apart. Give both the same function, or other keys."
            )
        for column in block.columns:
            for name, spec in column.needs():
                # A cross takes a plain key of any type, so another column's word on it is better.
                if name not in getattr(column, "keys", ()):
                    self._typed.add(name)
                    self._specs[name] = spec
                self._specs.setdefault(name, spec)

    @property
    def feature_spec(self) -> dict[str, Feature]:
        """The raw features that are read, each with its type."""
        return dict(self._specs)

    def __call__(self, features: Mapping[str, Any], labels: Any = None) -> Any:
        """`features`, with those that columns read replaced by encoded ones.

        Given `labels`, it returns them too, as a pair, so that `Dataset.map` can take an encoder.
        Encoding a second time changes nothing.
        """
        raw = RawBatch(features)
        encoded = {k: v for k, v in features.items() if k not in self._specs or k in self._keep}
        for key, block in self._blocks.items():
            if f"{key}/{block.leaves[0]}" not in features:
                encoded.update({f"{key}/{name}": leaf for name, leaf in block.encode(raw).items()})
        return encoded if labels is None else (encoded, labels)

    def save(self, folder: files.PathLike) -> None:
        """Writes `encoder.json` into `folder`, and a traced program for each `normalizer_fn`."""
        assets: dict[NumericColumn, str] = {}

        def store(column: NumericColumn) -> str:
            if column not in assets:
                assets[column] = f"normalizer_{len(assets)}.pt2"
                files.write(files.join(folder, assets[column]), TracedNormalizer.of(column).program)
            return assets[column]

        files.make_folder(folder)
        blocks = {key: stored.to_json(block, store) for key, block in self._blocks.items()}
        data = {"format": FORMAT, "version": VERSION, "keep": self._keep, "blocks": blocks}
        files.publish(files.join(folder, FILE_NAME), json.dumps(data).encode())

    @classmethod
    def load(cls, folder: files.PathLike) -> "FeatureEncoder":
        """Reads what `save` wrote. It needs neither the columns' code nor their vocabulary files.

        A traced `normalizer_fn` is a `torch.export` file, so load only folders that you trust.
        """
        path = files.join(folder, FILE_NAME)

        def fetch(asset: str) -> bytes:
            return files.read(files.join(folder, files.split(asset)[1]))

        try:
            data = json.loads(files.read(path))
            if (data["format"], data["version"]) != (FORMAT, VERSION):
                raise ConfigError(
                    f"{path} is {data['format']} version {data['version']}, but this torchest "
                    f"reads {FORMAT} version {VERSION}. Upgrade torchest, or save it again."
                )
            encoder = cls(keep=data["keep"])
            for key, block in data["blocks"].items():
                encoder._add(key, stored.from_json(block, fetch))
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{path} is missing or damaged ({error!r}). Save the encoder again."
            ) from error
        return encoder

"""What the layers of columns share: getting a batch's encoded features, checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from torchest.core.errors import ConfigError, InputError
from torchest.core.torch_internals import uncompiled
from torchest.feature_column.blocks import TYPES, CategoricalBlock, EncodedTensors, NumericBlock
from torchest.feature_column.columns import EmbeddingColumn, FeatureColumn
from torchest.feature_column.description import describe
from torchest.feature_column.feature_types import TYPE_CODES, FeatureType, type_changed
from torchest.feature_column.raw import RawBatch
from torchest.feature_column.sequence_blocks import AnyBlock
from torchest.feature_column.serialization import key_of
from torchest.nn.descriptions import Described, Description, RowRange

_ALL = slice(None)


class Rows(NamedTuple):
    """Where a column's weights are: the `state_dict` key within its layer, and the rows there.

    The rows of a dynamic table have no numbers, so they are an empty slice.
    """

    parameter: str
    rows: slice


class FeatureLayer(nn.Module, Described):
    """A module that takes raw features, or those that a `FeatureEncoder` made of them.

    Attributes:
        columns: The columns that it encodes itself, sorted by name.
        blocks: What is encoded for it, each under its key.
        refuses_non_finite: Whether NaN or infinity in a numeric column is an error in training.
            Otherwise it draws a warning, since the layers that follow may expect it.
    """

    def __init__(
        self, columns: Sequence[FeatureColumn], blocks: Sequence[AnyBlock], **settings: Any
    ) -> None:
        super().__init__()
        self.columns = columns
        self.blocks = [(key_of(block), block) for block in blocks]
        self.refuses_non_finite = False
        self._description = {column.name: describe(column) | settings for column in columns}
        self._namings = [_naming(self.blocks)]
        if (first := _naming([(key_of(b, version=1), b) for b in blocks])) not in self._namings:
            self._namings.append(first)  # the names that version 1 encoders produce
        self._crossing = [(f"{key}/{TYPES}", b) for key, b in self.blocks if b.plain_keys]
        self._plain_keys = {key for block in blocks for key in block.plain_keys}
        self._types: dict[str, FeatureType] = {}
        self._accepted: set[tuple[Any, ...]] = set()
        self._types_settled = False
        # Tracks `to()`. It is not a buffer, because replicas broadcast buffers on every step.
        self._device_and_dtype = torch.empty(0)

    def describe(self) -> Description:
        return self._description

    def weight_rows(self) -> dict[str, Rows]:
        """Where each column's weights are, by the column's name."""
        raise NotImplementedError

    def named_rows(self) -> dict[str, RowRange]:
        tables = {c.name: c.vectors.name for c in self.columns if isinstance(c, EmbeddingColumn)}
        found = self.weight_rows().items()
        return {tables.get(name, name): (key, r.start, r.stop) for name, (key, r) in found}

    def input_types(self) -> dict[str, Any]:
        return dict(self._types)

    def adopt_input_types(self, types: Mapping[str, Any]) -> None:
        for key in self._plain_keys & types.keys():
            found = FeatureType(*types[key])
            if not (known := self._types.setdefault(key, found)).hashes_like(found):
                raise type_changed(key, known, found)
        self._accepted.clear()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self._device_and_dtype = fn(self._device_and_dtype)
        return super()._apply(fn, recurse)

    @property
    def _is_training(self) -> bool:
        return self.training or torch.is_grad_enabled()  # a frozen layer may be in eval mode

    def encoded(self, features: Mapping[str, Any], which: slice = _ALL) -> list[EncodedTensors]:
        """The leaves of each of the blocks `which`, on the layer's device."""
        given = features.keys() if isinstance(features, Mapping) else set()
        naming = None
        for keys, names in self._namings:
            if given >= keys:
                naming = names
                break
        if naming and (not self._must_check_types() or uncompiled(self._types_match)(features)):
            found = [
                {leaf: features[key] for leaf, key in names.items()} for names in naming[which]
            ]
        else:
            # torch.compile traces callees even after it has fallen back to eager here.
            found = uncompiled(self._encode)(features, which)
        return [{name: self._place(leaf) for name, leaf in leaves.items()} for leaves in found]

    def _must_check_types(self) -> bool:
        if not self._crossing or torch.compiler.is_exporting():
            return False
        # Reading values breaks a compiled graph, and makes a training step wait for a GPU.
        trains_on_gpu = self.training and not self._device_and_dtype.is_cpu
        costly = torch.compiler.is_compiling() or trains_on_gpu
        return not (costly and self._types_settled)

    def _types_match(self, features: Mapping[str, Any]) -> bool:
        """Whether crosses were encoded with the trained types. If not, raw features are needed."""
        for name, block in self._crossing:
            if name not in features or not len(features[name]):
                continue
            codes = features[name][0].tolist()
            if (name, *codes) in self._accepted:
                continue
            assert isinstance(block, CategoricalBlock)
            pairs = zip(block.plain_keys, (TYPE_CODES[code] for code in codes), strict=True)
            used = {key: found for key, found in pairs if found is not None}
            if error := self._mismatch(block, used):
                needed = (key for column in self.columns for key, _ in column.needs())
                if not all(key in features for key in needed):
                    raise error
                return False
            self._learn(used)
            if used.keys() <= self._types.keys():
                self._accepted.add((name, *codes))
        self._types_settled = not self._is_training or len(self._types) == len(self._plain_keys)
        return True

    def _mismatch(self, block: CategoricalBlock, used: dict[str, FeatureType]) -> InputError | None:
        trained = used | {key: own for key, own in self._types.items() if key in used}
        moved = (c for c in block.crosses if c.order(used) != c.order(trained))
        reordered = {key for cross in moved for key in cross.keys if isinstance(key, str)}
        for key, found in used.items():
            known = trained[key]
            if not known.hashes_like(found) or (key in reordered and known.ragged != found.ragged):
                return type_changed(key, known, found)
        return None

    def _learn(self, types: Mapping[str, FeatureType]) -> None:
        if self._is_training and len(self._types) < len(self._plain_keys):
            self.adopt_input_types(types)

    def _encode(self, features: Mapping[str, Any], which: slice) -> list[EncodedTensors]:
        exporting = torch.compiler.is_exporting()
        if exporting and not all(isinstance(block, NumericBlock) for _, block in self.blocks):
            raise ConfigError(
                "Categorical columns cannot be traced from raw features. Give torch.export the "
                "encoded ones: te.feature_column.FeatureEncoder.of(model)(features)."
            )
        raw = RawBatch(features, self._types, self.training)
        found = [block.encode(raw) for _, block in self.blocks[which]]
        self._learn(raw.types)
        for (_, block), leaves in zip(self.blocks[which], found, strict=True):
            leaves.pop(TYPES, None)
            if isinstance(block, NumericBlock) and leaves["values"].is_cpu and not exporting:
                refuse = self.refuses_non_finite and self.training
                block.check_finite(leaves["values"], refuse=refuse)
        return found

    def _place(self, leaf: torch.Tensor) -> torch.Tensor:
        like = self._device_and_dtype
        dtype = like.dtype if leaf.is_floating_point() else leaf.dtype
        in_place = leaf.device == like.device and leaf.dtype == dtype
        return leaf if in_place else leaf.to(like.device, dtype)


def _naming(blocks: Sequence[tuple[str, AnyBlock]]) -> tuple[set[str], list[dict[str, str]]]:
    """The keys of all encoded features, and for each block those keys by leaf."""
    names = [{leaf: f"{key}/{leaf}" for leaf in block.leaves} for key, block in blocks]
    return {key for own in names for key in own.values()}, names

"""What an export takes and returns. The fields of these classes are the stored format."""

from dataclasses import dataclass
from typing import Any

from torchest.checkpoint import codec
from torchest.data.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from torchest.data.formats.example import Spec

DEFAULT_SIGNATURE = "serving_default"
EXAMPLES = "examples"  # the input that holds serialized tf.Examples
BARE_INPUT, BARE_OUTPUT = "input", "output"  # the names of a tensor that is not in a dict
TEXT = ("str", "bytes")

_FEATURES: dict[str, Any] = {
    "fixed": FixedLenFeature,
    "variable": VarLenFeature,
    "sequence": FixedLenSequenceFeature,
}


@dataclass(frozen=True)
class Input:
    """One raw feature.

    Attributes:
        dtype: The name of a torch dtype, `"str"` or `"bytes"`.
        shape: That of one row, with None for an axis of any size.
        ragged: Whether a row is a list of any length.
        default: Used where the feature is missing. None makes the feature required.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    ragged: bool = False
    default: Any = None

    @property
    def is_tensor(self) -> bool:
        """Whether a traced program can compute with it."""
        return not self.ragged and self.dtype not in TEXT


@dataclass(frozen=True)
class Output:
    """One prediction.

    Attributes:
        dtype: The name of a NumPy dtype, `"str"` or `"bytes"`.
        shape: The whole shape, with None for the rows and any other axis that varies.
        vocabulary: If set, the program returns indices into it.
        feature: If set, this output is that input, passed through outside the program.
    """

    dtype: str
    shape: tuple[int | None, ...]
    vocabulary: tuple[Any, ...] | None = None
    feature: str | None = None


@dataclass(frozen=True)
class Signature:
    """How to call an export's program.

    Attributes:
        inputs: The raw features.
        arguments: The raw and the encoded features that the program takes, in order.
        outputs: The predictions, in the order in which the program returns them.
        parse_spec: How to parse `inputs` out of `tf.Example`s, if the export takes those.
        unread: The features that only the model's other columns read. A request may hold them.
    """

    inputs: dict[str, Input]
    arguments: tuple[str, ...]
    outputs: dict[str, Output]
    parse_spec: Spec | None
    unread: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """This as plain data."""
        kinds = {kind: name for name, kind in _FEATURES.items()}
        parsed = {
            name: _store(feature, kind=kinds[type(feature)], dtype=self.inputs[name].dtype)
            for name, feature in (self.parse_spec or {}).items()
        }
        return {
            "inputs": {name: _store(value) for name, value in self.inputs.items()},
            "arguments": self.arguments,
            "outputs": {name: _store(value) for name, value in self.outputs.items()},
            "parse_spec": parsed or None,
            "unread": self.unread,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        """The inverse of `to_json`."""
        parse_spec = data["parse_spec"] and {
            name: _FEATURES[fields["kind"]](**_restore(fields))
            for name, fields in data["parse_spec"].items()
        }
        return cls(
            {name: Input(**_restore(fields)) for name, fields in data["inputs"].items()},
            tuple(data["arguments"]),
            {name: Output(**_restore(fields)) for name, fields in data["outputs"].items()},
            parse_spec,
            tuple(data.get("unread", ())),
        )


def signatures_in(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The part of an export's document for each signature. The default one's is the top level."""
    return {DEFAULT_SIGNATURE: saved, **saved.get("signatures", {})}


def _store(value: Any, **others: Any) -> dict[str, Any]:
    def plain(item: Any) -> Any:  # the codec is for what JSON lacks: bytes, and NaN as a default
        return [*map(codec.encode, item)] if isinstance(item, tuple) else codec.encode(item)

    return {name: plain(item) for name, item in (vars(value) | others).items()}


def _restore(fields: dict[str, Any]) -> dict[str, Any]:
    def typed(item: Any) -> Any:
        return tuple(map(codec.decode, item)) if isinstance(item, list) else codec.decode(item)

    return {name: typed(item) for name, item in fields.items() if name != "kind"}

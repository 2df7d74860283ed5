"""The types of raw features, which matter for the raw keys of a cross.

Every other column declares its type. A cross takes any, and hashes `"75001"` and `75001` to
different ids, so a model remembers which of them it was trained on.
"""

from typing import NamedTuple

from torchest.core.errors import InputError

KINDS = ("text", "integers", "floats")


def kind_of(dtype: str) -> str:
    """Which of `KINDS` the values of a column's `dtype` are."""
    if dtype in ("string", "bytes"):
        return "text"
    return "floats" if dtype.startswith("float") else "integers"


class FeatureType(NamedTuple):
    """What a feature holds, which is one of `KINDS`, and whether each row is a list."""

    kind: str
    ragged: bool

    def __str__(self) -> str:
        return f"lists of {self.kind}" if self.ragged else self.kind

    def hashes_like(self, other: "FeatureType") -> bool:
        """Whether equal values of the two types have equal hashes."""
        return (self.kind == "text") == (other.kind == "text")


# Encoded features carry a place in this tuple for each plain key. None is for a key with no values.
TYPE_CODES = (None, *(FeatureType(kind, ragged) for kind in KINDS for ragged in (False, True)))


def type_changed(key: str, trained: FeatureType, found: FeatureType) -> InputError:
    """The error for a key that would be hashed to other ids than in training."""
    dtype = "str" if trained.kind == "text" else "int"
    fix = f"Give it as {trained}, for instance with a reader's dtypes={{{key!r}: {dtype}}}."
    if trained.hashes_like(found):
        fix = f"Give it as {trained}, or give the model raw features (encode_once=False)."
    return InputError(
        f"Feature {key!r} holds {found}, but the model was trained on {trained} there, and a cross "
        f"hashes those to other ids. {fix} To change its type, train in a new model_dir."
    )

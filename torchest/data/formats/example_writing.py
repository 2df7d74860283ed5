"""Writing a `tf.Example` or a `tf.SequenceExample`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from torchest.core import protobuf
from torchest.core.errors import ConfigTypeError, InputError
from torchest.data.formats import rounding
from torchest.data.formats.example_schema import BYTES, FLOATS, INTEGERS


def serialize_example(features: Mapping[str, Any]) -> bytes:
    """One serialized `tf.Example`.

    Each feature is a number, a string or bytes, or a list, an array or a tensor of one of those.
    Floats are stored as float32, and a whole number that would lose digits by that is an error.
    A feature that is None or an empty list is left out.
    """
    _check_names(features)
    encoded = ((name, _feature(name, value)) for name, value in features.items())
    return _map_field(1, {name: feature for name, feature in encoded if feature})


def serialize_sequence_example(
    context: Mapping[str, Any], feature_lists: Mapping[str, Iterable[Any]]
) -> bytes:
    """One serialized `tf.SequenceExample`.

    `context` is as for `serialize_example`. Each feature list has one such feature for each step.
    """
    _check_names(feature_lists)
    lists = {name: _feature_list(name, steps) for name, steps in feature_lists.items()}
    return serialize_example(context) + _map_field(2, lists)


def _check_names(features: Any) -> None:
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise ConfigTypeError(f"An example is a dict by feature name, not {features!r:.80}.")


def _map_field(number: int, contents: Mapping[str, bytes]) -> bytes:
    field = protobuf.bytes_field
    entries = (field(1, name.encode()) + field(2, content) for name, content in contents.items())
    return field(number, b"".join(field(1, entry) for entry in entries))


def _feature_list(name: str, steps: Any) -> bytes:
    steps = steps.tolist() if hasattr(steps, "tolist") else steps
    if isinstance(steps, (str, bytes)) or not isinstance(steps, Iterable):
        raise ConfigTypeError(
            f"Feature list {name!r} must have an item for each step, but is {steps!r:.60}. Put it "
            "in a list, or in the context."
        )
    steps = [_values(step) for step in steps]
    if any(isinstance(value, float) for step in steps for value in step):  # so all steps are floats
        steps = [[float(v) if isinstance(v, int) else v for v in step] for step in steps]
    features = [_feature(name, step) for step in steps]
    if len({feature[0] for feature in features if feature}) > 1:
        raise InputError(f"Feature list {name!r} has both text and numbers. Convert one of them.")
    return b"".join(protobuf.bytes_field(1, feature) for feature in features)


def _values(value: Any) -> list[Any]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    values = [] if value is None else np.array(plain, object).ravel().tolist()
    return [item.item() if isinstance(item, np.generic) else item for item in values]


def _feature(name: str, value: Any) -> bytes:
    if not (values := _values(value)):
        return b""
    if all(isinstance(item, (str, bytes)) for item in values):
        encoded = (item.encode() if isinstance(item, str) else item for item in values)
        return _list_field(BYTES, *encoded)
    if all(isinstance(item, int) for item in values):
        if all(-(2**63) <= item < 2**63 for item in values):
            return _list_field(INTEGERS, b"".join(map(protobuf.varint, values)))
    elif all(isinstance(item, (int, float)) for item in values):
        if any(abs(item) > rounding.FLOAT32_EXACT for item in values):
            _check_float32(name, values)
        return _list_field(FLOATS, np.array(values, "<f4").tobytes())
    raise InputError(
        f"Feature {name!r} is {value!r:.60}, but an example holds only floats, 64-bit integers "
        "or strings, and one kind in each feature. Convert it."
    )


def _list_field(kind: int, *values: bytes) -> bytes:
    return protobuf.bytes_field(kind, b"".join([protobuf.bytes_field(1, item) for item in values]))


def _check_float32(name: str, values: list[float]) -> None:
    # A round figure such as 1e12 is a measurement, and its six digits survive.
    wide = np.array([v for v in values if not 1e6 < abs(v) == float(f"{abs(v):.6g}") < 1e38], float)
    if rounding.needs_float64(wide):
        raise InputError(
            f"Feature {name!r} is {values!r:.60}, which would change as float32, the only float "
            "in an example. Give an id as an int or as text, and a measurement as np.float32."
        )

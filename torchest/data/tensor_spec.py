"""`TensorSpec`: the shape and the type of one leaf of an element."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import ConfigError, InputError
from torchest.data.features import as_dtype, dtype_name, numpy_dtype


class _ShapeAndType(NamedTuple):
    shape: tuple[int | None, ...] | None
    dtype: Any


class TensorSpec(_ShapeAndType):
    """One leaf of a generator's `output_signature`, or of a distributed dataset's `element_spec`.

    Attributes:
        shape: A size for each axis, or None where it varies. None alone allows any shape.
        dtype: A torch dtype, `str` or `bytes`. In an `element_spec`, a ragged leaf has `list`.
    """

    __slots__ = ()

    def __new__(
        cls,
        shape: Sequence[int | None] | int | None,
        dtype: Any,
        name: str | None = None,
    ) -> "TensorSpec":
        """`name` is ignored."""
        sizes = (shape,) if isinstance(shape, int) else shape
        return super().__new__(cls, None if sizes is None else tuple(sizes), dtype)


def _converted(value: Any, spec: TensorSpec, path: str) -> Any:
    """`value` as a tensor or as text. Only floats may be rounded."""
    is_text = not isinstance(spec.dtype, torch.dtype)
    given = np.asarray(value, object if is_text else None)
    sizes = given.shape if spec.shape is None else spec.shape
    pairs = zip(sizes, given.shape, strict=False)
    fits = len(sizes) == given.ndim and all(size in (None, own) for size, own in pairs)
    if is_text:
        fits &= all(isinstance(item, spec.dtype) for item in given.flat)
    elif fits := fits and given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            array = given.astype(numpy_dtype(spec.dtype))
        fits = array.dtype.kind == "f" or bool((array == given).all())
    if not fits:
        raise InputError(
            f"The generator yielded {value!r:.60} as {path}, but its spec has the shape "
            f"{spec.shape} and the dtype {dtype_name(spec.dtype)}. Correct one of them."
        )
    return given[()] if is_text else torch.from_numpy(array)


def conform(element: Any, signature: Any, path: str = "element") -> Any:
    """`element` with each leaf converted by its `TensorSpec` in `signature`."""
    if isinstance(signature, TensorSpec):
        return _converted(element, signature, path)
    if isinstance(signature, Mapping):
        if isinstance(element, Mapping) and element.keys() == signature.keys():
            return {k: conform(element[k], spec, f"{path}[{k!r}]") for k, spec in signature.items()}
    elif isinstance(element, (tuple, list)) and len(element) == len(signature):
        items = [conform(element[n], spec, f"{path}[{n}]") for n, spec in enumerate(signature)]
        return nest.rebuild_tuple(signature, items)
    raise InputError(
        f"The generator yielded {element!r:.60} as {path}, which lacks the structure of its "
        f"signature, {signature!r:.120}."
    )


def signature_of(signature: Any, types: Any, shapes: Any) -> Any:
    """`output_signature`, or the one that `output_types` and `output_shapes` spell out."""
    if signature is not None and (types is not None or shapes is not None):
        raise ConfigError("Give output_signature, or output_types and output_shapes, but not both.")
    if types is None and shapes is not None:
        raise ConfigError("output_shapes needs output_types.")
    signature = signature if types is None else _specs(types, shapes)
    return None if signature is None else _checked(signature)


def _checked(signature: Any) -> Any:
    if isinstance(signature, TensorSpec):
        return TensorSpec(signature.shape, as_dtype(signature.dtype))
    if isinstance(signature, Mapping):
        return {key: _checked(own) for key, own in signature.items()}
    if isinstance(signature, tuple):
        return nest.rebuild_tuple(signature, list(map(_checked, signature)))
    raise ConfigError(
        "output_signature must be a te.data.TensorSpec, or tuples and dicts of them, but has "
        f"{signature!r:.80}."
    )


def _specs(types: Any, shapes: Any) -> Any:
    if isinstance(types, Mapping):
        return {key: _specs(own, shapes and shapes[key]) for key, own in types.items()}
    if isinstance(types, tuple):
        items = [_specs(own, shapes and shapes[n]) for n, own in enumerate(types)]
        return nest.rebuild_tuple(types, items)
    return TensorSpec(shapes, types)

"""`TensorSpec`: the shape and the type of what a generator yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import ConfigError, InputError
from torchest.data.features import DType, as_dtype, dtype_name, numpy_dtype


@dataclass(frozen=True, init=False)
class TensorSpec:
    """One leaf of `Dataset.from_generator`'s `output_signature`.

    Attributes:
        shape: A size for each axis, or None where it varies. None alone allows any shape.
        dtype: A torch dtype, `str` or `bytes`.
    """

    shape: tuple[int | None, ...] | None
    dtype: DType

    def __init__(
        self,
        shape: Sequence[int | None] | int | None,
        dtype: Any = torch.float32,
        name: str | None = None,
    ) -> None:
        sizes = (shape,) if isinstance(shape, int) else shape
        object.__setattr__(self, "shape", None if sizes is None else tuple(sizes))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def convert(self, value: Any, path: str) -> Any:
        """`value` as a tensor or as text. Only floats may be rounded."""
        is_text = not isinstance(self.dtype, torch.dtype)
        given = np.asarray(value, object if is_text else None)
        sizes = given.shape if self.shape is None else self.shape
        pairs = zip(sizes, given.shape, strict=False)
        fits = len(sizes) == given.ndim and all(size in (None, own) for size, own in pairs)
        if is_text:
            fits &= all(isinstance(item, self.dtype) for item in given.flat)  # type: ignore[arg-type]
        elif fits := fits and given.dtype.kind in "biuf":
            with np.errstate(invalid="ignore"):
                array = given.astype(numpy_dtype(self.dtype))
            fits = array.dtype.kind == "f" or bool((array == given).all())
        if not fits:
            raise InputError(
                f"The generator yielded {value!r:.60} as {path}, but its spec has the shape "
                f"{self.shape} and the dtype {dtype_name(self.dtype)}. Correct one of them."
            )
        return given[()] if is_text else torch.from_numpy(array)


def conform(element: Any, signature: Any, path: str = "element") -> Any:
    """`element` with each leaf converted by its `TensorSpec` in `signature`."""
    if isinstance(signature, TensorSpec):
        return signature.convert(element, path)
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
    if types is not None:
        return _specs(types, shapes)
    if signature is not None and not all(isinstance(s, TensorSpec) for s in nest.leaves(signature)):
        raise ConfigError(
            "output_signature must be a te.data.TensorSpec, or tuples and dicts of them, but is "
            f"{signature!r:.80}."
        )
    return signature


def _specs(types: Any, shapes: Any) -> Any:
    if isinstance(types, Mapping):
        return {key: _specs(own, shapes and shapes[key]) for key, own in types.items()}
    if isinstance(types, tuple):
        items = [_specs(own, shapes and shapes[n]) for n, own in enumerate(types)]
        return nest.rebuild_tuple(types, items)
    return TensorSpec(shapes, types)

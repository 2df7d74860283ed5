"""Whether stored values survive being loaded into a tensor of another type."""

import torch

from torchest.core.errors import CheckpointError


def changed_by_cast(values: torch.Tensor, cast: torch.Tensor) -> torch.Tensor:
    """A mask of the `values` that `cast` changed. Float rounding is allowed, overflow is not."""
    if values.is_floating_point() and cast.is_floating_point():
        return values.double().isfinite() & ~cast.double().isfinite()
    # A round trip alone would miss a sign that wrapped around.
    return (cast.to(values.dtype) != values) | ((cast.double() < 0) != (values.double() < 0))


def check_cast(values: torch.Tensor, dtype: torch.dtype, what: str) -> None:
    """Raises `CheckpointError` unless `dtype` can hold `values`. `what` names them in the error."""
    if values.dtype == dtype or values.is_complex() or dtype.is_complex:
        return
    if (changed := changed_by_cast(values, values.to(dtype))).any():
        odd = values.flatten()[int(changed.flatten().byte().argmax())].item()
        raise CheckpointError(
            f"{what} holds {odd}, but is {dtype} in the model, which cannot hold that. Make it "
            f"{values.dtype} in the model."
        )

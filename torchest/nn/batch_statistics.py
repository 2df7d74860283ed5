"""The layers that normalize by the statistics of a batch."""

import torch
from torch import nn

TORCH_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)
SYNCHRONIZED = "_torchest_synchronized"  # marks a layer that sees the rows of all replicas

Moments = tuple[torch.Tensor, torch.Tensor, int]  # the variance, the mean, and the count


def local_moments(values: torch.Tensor, axes: list[int]) -> Moments:
    """The biased variance and the mean over `axes`, which are zeros if there are no values."""
    if not len(values):
        return values.sum(axes), values.sum(axes), 0
    variance, mean = torch.var_mean(values, axes, correction=0)
    return variance, mean, values.numel() // mean.numel()


class UsesMoments(nn.Module):
    """A layer of torchest's own, whose `moments` are replaced if it is synchronized."""

    moments = staticmethod(local_moments)


def uses_batch_statistics(layer: nn.Module) -> bool:
    """Whether `layer` is a BatchNorm that, in its present mode, does not use running statistics."""
    is_norm = isinstance(layer, (*TORCH_BATCH_NORMS, UsesMoments))
    return is_norm and (layer.training or layer.running_mean is None)

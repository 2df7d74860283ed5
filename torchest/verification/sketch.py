"""Count sketches: small summaries of tensors that preserve distances approximately."""

import torch
import torch.nn.functional as F

_BUCKETS = 1021  # a prime, so that a bucket does not collect one column of a matrix


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A count sketch of `tensor`: linear in it, and of about the same norm.

    A tensor of up to 1,021 values is kept whole, apart from its sign.
    """
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.to_dense().resolve_conj())
    buckets = max(1, min(_BUCKETS, tensor.numel()))
    rounds = -(-tensor.numel() // buckets)
    signs = torch.randint(2, (rounds,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    if tensor.layout is not torch.strided:
        index, values = _entries(tensor.to_sparse_coo().coalesce())
        folded = torch.zeros(buckets, dtype=torch.float64)
        return folded.index_add_(0, index % buckets, (values * signs[index // buckets]).double())
    values = tensor.reshape(-1).float()
    whole = (rounds - 1) * buckets
    rest = F.pad(values[whole:], (0, buckets - len(values[whole:])))
    return (signs[:-1] @ values[:whole].view(-1, buckets) + signs[-1:].sum() * rest).double()


def _entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of `sparse`, and where each would be in its flattened dense form."""
    strides = torch.empty(sparse.shape, device="meta").stride()[: sparse.sparse_dim()]
    starts = (torch.tensor(strides)[:, None] * sparse.indices()).sum(0)
    return (starts[:, None] + torch.arange(strides[-1])).reshape(-1), sparse.values().reshape(-1)

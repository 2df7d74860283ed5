"""Copies between the host and a GPU that run beside its kernels. They have not run on a GPU yet.

The main stream is the one that is current for the caller, on which the model computes.
"""

import functools
from typing import Any

import torch

from torchest.core import nest

STREAM_DEVICES = ("cuda",)


def has_streams(device: torch.device | None) -> bool:
    """Whether the functions here work for `device`."""
    return device is not None and device.type in STREAM_DEVICES


@functools.cache
def side_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """The stream for copies in one direction. torch caches memory by stream, so it is reused."""
    return torch.cuda.Stream(device)


def upload(batch: Any, device: torch.device) -> Any:
    """Does what `nest.to_tensors` does, without queueing the copies behind the main stream's work.

    Nothing is read ahead. The host runs ahead of the GPU, so the last step is still running.
    """
    main, side = torch.cuda.current_stream(device), side_stream(device, "in")

    def send(leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.layout is not torch.strided:
            return leaf
        copy = nest.pinned(leaf).to(device, non_blocking=True)
        copy.record_stream(main)  # or a later batch could get its memory while a step reads it
        return copy

    batch = nest.to_tensors(batch)
    with torch.cuda.stream(side):
        batch = nest.map_stored(send, batch)
    main.wait_stream(side)
    return nest.to_tensors(batch, device)  # whatever is not a plain tensor


def download(tensor: torch.Tensor, buffer: torch.Tensor) -> None:
    """Starts to copy `tensor` into a pinned `buffer`, and `tensor` may be changed at once.

    The slow copy reads a clone. Otherwise the main stream would have to wait for it straight away,
    since not only the update changes the state: so do hooks, and a forward pass of BatchNorm.
    """
    try:
        clone = tensor.clone(memory_format=torch.contiguous_format)
    except torch.OutOfMemoryError:
        buffer.copy_(tensor)
        return
    side = side_stream(tensor.device, "out")
    side.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(side):
        buffer.copy_(clone, non_blocking=True)
    clone.record_stream(side)  # or the next step could get its memory during the copy


def end_of_downloads(device: torch.device) -> torch.cuda.Event:
    """An event to `synchronize` with before reading the buffers of the downloads so far."""
    event = torch.cuda.Event(blocking=True)  # the thread that waits for it sleeps
    event.record(side_stream(device, "out"))
    return event

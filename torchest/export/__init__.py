"""Exported models: what they receive, and how to load one without its code."""

from torchest.export.entry_points import EntryPoint
from torchest.export.model import ExportedModel, load
from torchest.export.receivers import (
    build_parsing_serving_input_receiver_fn,
    build_raw_serving_input_receiver_fn,
)

__all__ = [
    "EntryPoint",
    "ExportedModel",
    "build_parsing_serving_input_receiver_fn",
    "build_raw_serving_input_receiver_fn",
    "load",
]

"""Checkpoints: whole or absent, readable at any cluster size, and free of code."""

from torchest.checkpoint.folder import CheckpointState, get_checkpoint_state, latest_checkpoint
from torchest.checkpoint.inspection import list_variables, load_variable

__all__ = [
    "CheckpointState",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_variable",
]

"""Checkpoints: written atomically, readable at any cluster size, and loaded without pickle."""

from torchest.checkpoint.copy_out import copy_checkpoint
from torchest.checkpoint.folder import CheckpointState, get_checkpoint_state, latest_checkpoint
from torchest.checkpoint.inspection import list_variables, load_variable

__all__ = [
    "CheckpointState",
    "copy_checkpoint",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_variable",
]

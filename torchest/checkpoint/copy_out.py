"""Copying a checkpoint out of its `model_dir`, with the files that it shares with others."""

import os

from torchest.checkpoint import layout
from torchest.checkpoint.documents import write_document
from torchest.checkpoint.folder import STATE_FILE, open_checkpoint
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import CheckpointError


def copy_checkpoint(source: files.PathLike, target: files.PathLike) -> str:
    """Copies a checkpoint into the new folder `target`, where it needs nothing else. Returns that.

    Each file is checked on the way, and the copy is whole or absent.

    Args:
        source: A checkpoint, `<model_dir>/best`, or a `model_dir` for its newest checkpoint.
        target: A path or a URL.
    """
    checkpoint, target = open_checkpoint(source), os.fspath(target)
    if layout.is_complete(target):
        raise CheckpointError(f"{target} holds a checkpoint already. Choose a new folder.")
    if files.exists(files.join(target, STATE_FILE)):  # the copy would hide its checkpoints
        raise CheckpointError(f"{target} is a job's model_dir. Choose a new folder.")
    with naming_write_errors(target):
        files.make_folder(target)
        for name in checkpoint.index.files:
            files.write(files.join(target, files.split(name)[1]), checkpoint.read_file(name))
        files.sync_folder(target)
        manifest = checkpoint.as_manifest()
        write_document(
            files.join(target, layout.MANIFEST), "checkpoint", checkpoint.version, manifest
        )
    return target

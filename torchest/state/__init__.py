"""The training state: everything that a checkpoint holds, and how it is saved and restored."""

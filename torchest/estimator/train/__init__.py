"""One call of `train` on one replica: resuming, the loop, checkpoints and reports."""

"""The `torchest` command, and the job files that it runs."""

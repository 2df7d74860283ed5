"""Benchmarks against hand-written loops and other trainers. Run them with `make bench`."""

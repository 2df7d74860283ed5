"""Runnable models. The job files in `configs/` name them."""

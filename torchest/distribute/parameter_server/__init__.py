"""Asynchronous training: servers hold the parameters, and workers push gradients to them."""

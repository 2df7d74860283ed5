"""Optimizers that TensorFlow has and torch lacks."""

from torchest.optim.ftrl import Ftrl

__all__ = ["Ftrl"]

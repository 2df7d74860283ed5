"""Warnings that would otherwise repeat on every batch or evaluation."""

import functools
import logging


@functools.cache
def warn_once(logger: str, message: str) -> None:
    """Logs `message` as a warning, unless this process has done so already."""
    logging.getLogger(logger).warning("%s", message)

"""Warnings that are logged once per subject, since an `input_fn` rebuilds its dataset often."""

import logging
from collections.abc import Hashable

logger = logging.getLogger("torchest.data")

_given: set[Hashable] = set()


def warn_once(subject: Hashable, message: str) -> None:
    """Logs `message`, unless there has been a warning about `subject`."""
    if subject not in _given:
        _given.add(subject)
        logger.warning("%s", message)

"""The optional C extension. Each of its loops has a twin in NumPy, which serves without it."""

import functools
import importlib
import logging
import os
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchest.core.native._loops import Loops

logger = logging.getLogger(__name__)

SpanArrays = tuple[np.ndarray, np.ndarray, np.ndarray]

INT64 = np.dtype(np.int64)


@functools.cache
def loops() -> "Loops | None":
    """The extension, unless it was not built or `TORCHEST_NATIVE` is 0."""
    if os.environ.get("TORCHEST_NATIVE") == "0":
        return None
    try:
        return importlib.import_module(f"{__name__}._loops")
    except ImportError as error:
        logger.warning(
            "torchest's C extension did not load (%s), so slower NumPy code parses records, "
            "hashes text and looks up ids, with equal results. To build it, install a C compiler "
            "and then torchest again. TORCHEST_NATIVE=0 hides this message.",
            error,
        )
        return None

"""Keeps a forked child, such as a loader's worker, from collecting its parent's garbage.

A group that has been closed can linger in a reference cycle. Its destructor joins threads that a
child does not have, so a child that collected it would crash.
"""

import functools
import gc
import os
import threading

_forking = threading.local()


@functools.cache
def protect_children() -> None:
    """From now on, each child leaves alone the objects that it inherits."""
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_freeze)


def _pause() -> None:
    _forking.was_enabled = gc.isenabled()
    gc.disable()  # other handlers run in the child before ours, and could start a collection


def _resume() -> None:
    if _forking.was_enabled:
        gc.enable()


def _freeze() -> None:
    gc.freeze()
    _resume()

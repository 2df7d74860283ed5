"""The C extension as its sources are now, and running a test with and without it."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from torchest.core import native

ROOT = Path(__file__).parents[2]
NAME = "torchest.core.native._loops"


def build(folder, flags=""):
    """Builds the extension into `folder` as an install does, and returns its path."""
    command = [sys.executable, "setup.py", "build_ext", "-b", folder, "-t", folder]
    flagged = {"CFLAGS": flags, "LDFLAGS": flags} if flags else {}
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **flagged}, capture_output=True, text=True
    )
    built = list(Path(folder).glob("torchest/core/native/_loops.*"))
    assert built, f"The C extension did not build. Is there a compiler?\n{done.stderr[-3000:]}"
    return built[0]


def load(path):
    spec = importlib.util.spec_from_file_location(NAME, path)
    return importlib.util.module_from_spec(spec)


@functools.cache
def current():
    """The installed extension, or a new build if that is missing or older than a source."""
    edited = max(path.stat().st_mtime for path in Path(native.__file__).parent.glob("*.[ch]"))
    if (spec := importlib.util.find_spec(NAME)) and os.path.getmtime(spec.origin) > edited:
        return load(spec.origin)
    with tempfile.TemporaryDirectory() as folder:
        return load(build(folder))


@contextlib.contextmanager
def using(loops):
    """Makes torchest use this extension, or NumPy if it is None."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "loops", lambda: loops)
        yield


@pytest.fixture(scope="module", params=["c", "numpy"])
def with_and_without(request):
    with using(current() if request.param == "c" else None):
        yield

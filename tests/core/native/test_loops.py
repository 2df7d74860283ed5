"""The C extension gives what the NumPy code gives. `make fuzz` tries far more inputs."""

import collections
import importlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import extension, twins
from tests.support.records import flat_text
from torchest.core import native
from torchest.feature_column.hashing import fingerprints


@pytest.fixture(scope="module")
def loops():
    return extension.current()


@pytest.mark.parametrize("check", twins.CHECKS)
def test_a_loop_agrees_with_numpy(loops, check):
    outcomes = collections.Counter()

    @settings(max_examples=150)
    @given(st.randoms(use_true_random=True))
    def run(rng):
        outcomes[check(loops, rng)] += 1

    run()
    assert outcomes["equal"] > outcomes.total() / 3


def test_text_of_every_length_has_farmhashs_fingerprint(loops):
    rng = random.Random(0)
    text = flat_text(rng, [rng.randbytes(size) for size in range(400)])
    assert twins.agreed(loops, lambda: fingerprints(text)) == "equal"


def spans(start, stop):
    return np.zeros(4, np.uint8), np.array([start]), np.array([stop])


@pytest.mark.parametrize("wrong", [spans(-1, 2), spans(3, 2), spans(0, 5), spans(2**62, 2**62)])
def test_a_span_outside_its_buffer_is_refused(loops, wrong):
    for call in (
        lambda: loops.gather((wrong,)),
        lambda: loops.fingerprint_text(wrong),
        lambda: loops.bucket_text(((((wrong, None),), 7, 0, 0),), 1, 7),
        lambda: loops.bucket_text(((((wrong, None),) * 2, 7, 0, 0),), 1, 7),
    ):
        with pytest.raises(ValueError, match="outside its buffer"):
            call()
    assert loops.count_intact(wrong) == 0
    assert loops.parse_examples(wrong, (), False) is None


def test_a_cross_too_large_for_any_array_is_refused(loops):
    key = (b"", np.zeros(16, np.int64), np.zeros(16, np.int64)), None
    with pytest.raises(MemoryError):
        loops.bucket_text((((key,) * 16, 7, 0, 0),), 1, 7)  # 2**64 ids, which would wrap to none


@pytest.fixture
def first_use():
    native.loops.cache_clear()
    yield
    native.loops.cache_clear()


@pytest.mark.usefixtures("first_use")
def test_without_the_extension_one_log_line_says_so(monkeypatch, caplog):
    def missing(name):
        raise ModuleNotFoundError(f"No module named {name!r}")

    with monkeypatch.context() as patch:
        patch.delenv("TORCHEST_NATIVE", raising=False)
        patch.setattr(importlib, "import_module", missing)
        assert (native.loops(), native.loops()) == (None, None)
    (message,) = caplog.messages
    assert "install a C compiler" in message


@pytest.mark.usefixtures("first_use")
def test_the_extension_can_be_turned_off_silently(monkeypatch, caplog):
    monkeypatch.setenv("TORCHEST_NATIVE", "0")
    assert (native.loops(), caplog.messages) == (None, [])

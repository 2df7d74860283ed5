"""A program that was written against a release keeps working: see `surface.py`."""

import logging
import re

import pytest

from tests.compatibility import surface
from tests.support import toy

each_release = pytest.mark.parametrize("released", surface.released())


def split(parameters):
    """The positional parameters in order, and the set of the others."""
    parts = re.split(r", (?=\*|\w+(?:=|,|$))", parameters) if parameters else []
    stars = [number for number, part in enumerate(parts) if part.startswith("*")]
    first = min(stars, default=len(parts))
    return parts[:first], set(parts[first:]) - {"*"}


def takes_the_same_calls(old, new):
    if old is None or new is None:
        return old is None
    (old_positional, old_others), (positional, others) = split(old), split(new)
    added = {*positional[len(old_positional) :], *others} - old_others
    return (
        positional[: len(old_positional)] == old_positional
        and old_others <= {*positional, *others}
        and all("=" in part or part.startswith("*") for part in added)
    )


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("a, b=(1, 2), c=3, *, d=4, e=5", True),
        ("a, b=(1, 2), d=4", True),
        ("a, c=3, b=(1, 2), *, d=4", False),
        ("a, *, b=(1, 2), d=4", False),
        ("a, b=(1, 3), *, d=4", False),
        ("a, b=(1, 2), *, d=4, e", False),
        ("a, b=(1, 2)", False),
        (None, False),
    ],
)
def test_which_changes_of_a_signature_are_compatible(new, is_compatible):
    assert takes_the_same_calls("a, b=(1, 2), *, d=4", new) == is_compatible


@each_release
def test_every_name_is_there_and_takes_the_same_calls(released):
    now = surface.names()
    assert sorted(released["names"].keys() - now.keys()) == []
    changed = {
        name: (old, now[name])
        for name, old in released["names"].items()
        if not takes_the_same_calls(old, now[name])
    }
    assert changed == {}


@each_release
@pytest.mark.parametrize(
    ("part", "describe"), [("commands", surface.commands), ("keys", surface.job_file_keys)]
)
def test_every_flag_and_job_file_key_is_there(released, part, describe):
    now = describe()
    lost = {owner: set(names) - set(now.get(owner, ())) for owner, names in released[part].items()}
    assert {owner: names for owner, names in lost.items() if names} == {}


@pytest.mark.parametrize("name", ["torchest", "torchest.estimator", "torchest.estimator.reporting"])
def test_a_level_on_a_released_logger_silences_the_reports_of_steps(name, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    toy.estimator(tmp_path).train(toy.batches, steps=1)
    assert "Step 1: loss" in caplog.text
    logging.getLogger(name).setLevel(logging.WARNING)
    try:
        toy.estimator(tmp_path).train(toy.batches, steps=1)
    finally:
        logging.getLogger(name).setLevel(logging.NOTSET)
    assert "Step 2: loss" not in caplog.text

"""Answers recorded from TensorFlow 2.15.1."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "reference"


def cases(name, *kinds):
    recorded = json.loads((FOLDER / f"{name}.json").read_text())["cases"]
    return [case for case in recorded if not kinds or case["kind"] in kinds]


def each_case(name, *kinds):
    return pytest.mark.parametrize("case", cases(name, *kinds), ids=lambda case: case["id"])

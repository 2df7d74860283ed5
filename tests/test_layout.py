"""Rules of the source's layout that no linter knows."""

import ast
import re
from collections import Counter
from pathlib import Path

import torchest

ROOT = Path(torchest.__file__).parent
SOURCES = {path: path.read_text() for path in ROOT.rglob("*.py")}


def repeated(names):
    return {name for name, count in Counter(names).items() if count > 1}


def test_no_two_classes_share_a_name():
    nodes = (node for source in SOURCES.values() for node in ast.parse(source).body)
    assert not repeated(node.name for node in nodes if isinstance(node, ast.ClassDef))


def test_only_files_with_the_same_job_share_a_name():
    assert repeated(path.name for path in SOURCES) == {"__init__.py", "strategy.py"}


def test_only_one_module_names_private_parts_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-z]")
    users = {path.name for path, source in SOURCES.items() if private.search(source)}
    assert users == {"torch_internals.py"}

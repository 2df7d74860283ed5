"""Descriptions of the columns and labels behind a model's weights.

Names and shapes do not reveal a changed vocabulary, so checkpoints store these to detect one.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from torchest.core.errors import listing

COLUMNS = "columns"  # the part of a checkpoint's state that holds `column_rows`

Description = dict[str, dict[str, Any]]
RowRange = tuple[str, int, int]  # a `state_dict` key, and where the rows start and stop


class Described:
    """A module, or an attribute of one, that gives weights their meaning.

    Attributes:
        noun: What each entry of its description is.
    """

    noun = "column"

    def describe(self) -> Description:
        """The settings of each entry, by its name. A list of floats is compared up to rounding."""
        return {}

    def named_rows(self) -> dict[str, RowRange]:
        """Where in its own parameters each entry's weights are."""
        return {}

    def input_types(self) -> dict[str, Any]:
        """The input types that it has seen in training, by feature."""
        return {}

    def adopt_input_types(self, types: Mapping[str, Any]) -> None:
        """Takes over the `input_types` of a checkpoint or of another replica."""


class Change(NamedTuple):
    """A difference between a stored description and a model's.

    Attributes:
        path: Where the `Described` is in the model.
        name: The entry.
        setting: What differs, or None if only one of the two has the entry.
        text: The difference in words, for an error message.
    """

    path: str
    name: str
    setting: str | None
    text: str


def described_in(model: nn.Module) -> dict[str, Described]:
    """Each `Described` in `model`, by its path."""
    found: dict[str, Described] = {}
    for path, module in model.named_modules():
        held = {f"{path}.{name}".removeprefix("."): v for name, v in vars(module).items()}
        found |= {k: v for k, v in {path: module, **held}.items() if isinstance(v, Described)}
    return found


def column_rows(model: nn.Module) -> dict[str, RowRange]:
    """For each `<layer>/<column>`: the key of its tensor, and where its rows start and stop."""
    return {
        f"{path}/{name}".removeprefix("/"): (f"{path}.{key}".removeprefix("."), start, stop)
        for path, part in described_in(model).items()
        for name, (key, start, stop) in part.named_rows().items()
    }


def changes(model: nn.Module, stored: Mapping[str, Description]) -> Iterator[Change]:
    """How `model` differs from the `stored` descriptions, which are by path."""
    for path, part in described_in(model).items():
        if path not in stored:
            continue
        old, new = stored[path], part.describe()
        for name in old | new:
            entry = f"the {part.noun} {name!r}" if name else f"the {part.noun}"
            if name not in old or name not in new:
                side = "model" if name in new else "checkpoint"
                yield Change(path, name, None, f"only the {side} has {entry}")
                continue
            for setting, was in old[name].items():
                if not _same(was, now := new[name].get(setting)):
                    yield Change(path, name, setting, _clause(entry, setting, was, now))


def summary(found: list[Change]) -> str:
    """The first change of each of the first few entries."""
    first = {change.name: change.text for change in reversed(found)}
    return listing(reversed(first.values()), 4)


def _same(was: Any, now: Any) -> bool:
    if not (isinstance(was, list) and isinstance(now, list) and len(was) == len(now)):
        return bool(was == now)
    pairs = zip(was, now, strict=True)
    return all(math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-5) for a, b in pairs)


def _clause(entry: str, setting: str, was: Any, now: Any) -> str:
    if isinstance(was, list) or isinstance(now, list):
        return f"{entry} has another {setting}"
    return f"{entry} has the {setting} {was} in the checkpoint and {now} in the model"

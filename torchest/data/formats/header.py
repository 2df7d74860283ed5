"""Finding columns by name."""

import collections
import functools
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

from torchest.core.errors import InputError, listing, suggest
from torchest.data.formats.once import warn_once


class Header:
    """The column names of one file or table, and where they were found."""

    def __init__(self, names: Sequence[str], place: str) -> None:
        self.names, self.place = names, place
        self._exact = _indices(names)

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def find(self, name: str) -> int:
        """The index of the column `name`. Failing an exact match, case and spacing may differ."""
        found = self._matches(name)
        if not found:
            raise self.missing(name)
        if len(found) > 1:
            raise InputError(
                f"{self.place}: columns {listing(at + 1 for at in found)} are all called {name!r}. "
                "Rename them, or leave them out with columns=[...]."
            )
        return found[0]

    def locate(self, names: Iterable[str], source: Hashable) -> dict[str, int]:
        """The index of each of `names` that is there. Loose matches warn once per `source`."""
        found = {name: self.find(name) for name in names if name in self}
        # A column that matches one name exactly cannot also be a loose match for another.
        found = {
            n: at for n, at in found.items() if self.names[at] == n or self.names[at] not in found
        }
        if loose := [
            f"{self.names[at]!r} as {n!r}" for n, at in found.items() if self.names[at] != n
        ]:
            warn_once(
                ("names", source),
                f"{self.place}: reading the column {listing(loose)}, although the spelling "
                "differs. If that is right, spell them alike in the file and in columns=, label= "
                "and the other options.",
            )
        return found

    def missing(self, name: str) -> InputError:
        """The error for a column that is not there."""
        hint = suggest(name, filter(None, self.names))
        return InputError(f"{self.place}: there is no column {name!r}. {hint}")

    def _matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._loose.get(normalize_name(name), [])

    @functools.cached_property
    def _loose(self) -> dict[str, list[int]]:
        return _indices(map(normalize_name, self.names))


def _indices(names: Iterable[str]) -> dict[str, list[int]]:
    indices = collections.defaultdict(list)
    for at, name in enumerate(names):
        indices[name].append(at)
    return dict(indices)


def normalize_name(name: str) -> str:
    """A name without its case and spacing, except between digits: `f_1_1` is not `f_11`."""
    folded = re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).casefold())
    return re.sub(r"(?<!\d)_|_(?!\d)", "", folded)

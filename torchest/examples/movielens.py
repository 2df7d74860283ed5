"""The input of the ranker and the retriever: MovieLens 100K, from GroupLens.

Its users rated films from 1 to 5 (Harper and Konstan, 2015, doi:10.1145/2827872). Each rating
becomes a row, together with the ratings that its user had given before.
"""

import bisect
import collections
import functools
from typing import Any

import numpy as np

import torchest as te
from torchest.core import files, nest

PAGE = "https://grouplens.org/datasets/movielens/100k/"
FILE_NAMES = ("u.data", "ml-100k.inter")  # the original, and RecBole's copy, which has a header
PERIODS = {"train": (0.0, 0.8), "validation": (0.8, 0.9), "test": (0.9, 1.0)}


def ratings(params: dict[str, Any]) -> np.ndarray:
    """The user, the film, the stars and the time of each rating in `data_dir`, oldest first."""
    folder = str(params.get("data_dir") or "")
    paths = (files.join(folder, name) for name in FILE_NAMES if folder)
    if (path := next(filter(files.exists, paths), None)) is None:
        raise te.InputError(
            f"This example needs MovieLens 100K, but data_dir is {folder or 'unset'} and has no "
            f"u.data. Unpack ml-100k.zip from {PAGE}, and pass estimator.params.data_dir=FOLDER."
        )
    return _read(path)


def rows(params: dict[str, Any], period: str) -> dict[str, Any]:
    """The ratings of one of `PERIODS`. A history holds only strictly earlier ratings."""
    if period not in PERIODS:
        raise te.ConfigError(f"The period must be one of {', '.join(PERIODS)}, not {period!r}.")
    table = ratings(params)
    times = table[:, 3]
    # Ratings of one second stay in one period.
    start, stop = (
        times.searchsorted(times[int(share * len(times))]) if share < 1 else len(times)
        for share in PERIODS[period]
    )
    past: dict[int, tuple[list[int], ...]] = collections.defaultdict(lambda: ([], [], []))
    history, history_stars = [], []
    for number, (user, film, stars, time) in enumerate(table[:stop].tolist()):
        own_films, own_stars, own_times = past[user]
        if number >= start:
            known = bisect.bisect_left(own_times, time)
            recent = slice(max(0, known - params["history_length"]), known)
            history.append(own_films[recent])
            history_stars.append(own_stars[recent])
        for own, value in zip(past[user], (film, stars, time), strict=True):
            own.append(value)
    found = dict(zip(("user", "film", "stars", "time"), table[start:stop].T.copy(), strict=True))
    lists = {"history": history, "history_stars": history_stars}
    return found | {key: nest.object_array(value) for key, value in lists.items()}


@functools.cache
def _read(path: str) -> np.ndarray:
    lines = files.read(path).decode().splitlines()
    table = np.loadtxt(lines, np.int64, skiprows=int(lines[0].startswith("user")), ndmin=2)
    return table[table[:, 3].argsort(kind="stable")]

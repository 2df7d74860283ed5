"""Computing several requests in one call of their model, where that cannot change an answer."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from torchest.export.serving.admission import RequestError, ServingLimits, as_refusal
from torchest.export.serving.request_form import SizedRequest
from torchest.export.serving.served_version import Arrays, ModelCall

Work = tuple[ModelCall, SizedRequest]


def answer_all(
    works: Sequence[Work], limits: ServingLimits, on_call: Callable[[int], None]
) -> list[bytes | RequestError]:
    """The response to each of `works`. `on_call` is told the rows of each call of a model."""
    answers: dict[int, bytes | RequestError] = {}
    for places in _groups(works, limits.batch_rows):
        shares = _together([works[place] for place in places], limits.values, on_call)
        for place, share in itertools.zip_longest(places, shares):
            call, sized = works[place]
            try:
                if share is None:
                    on_call(sized.rows)
                    share = call.endpoint.model(sized.features)
                answers[place] = call.reply(share)
            except Exception as error:
                answers[place] = as_refusal(error)
    return [answers[place] for place in range(len(works))]


def _groups(works: Sequence[Work], most_rows: int) -> list[list[int]]:
    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for place, (call, sized) in enumerate(works):
        model = call.endpoint.model
        key = place if sized.form is None or model.why_rows_may_mix else (model, sized.form)
        group, rows = filling.get(key, ([], 0))
        if not group or rows + sized.rows > most_rows:
            group, rows = [], 0
            groups.append(group)
        group.append(place)
        filling[key] = group, rows + sized.rows
    return groups


def _together(works: Sequence[Work], limit: int, on_call: Callable[[int], None]) -> list[Arrays]:
    """The predictions of each, or nothing if each must be computed alone."""
    if len(works) > 1:
        endpoint, parts = works[0][0].endpoint, [sized.features for _, sized in works]
        # Whoever caused a failure meets it again alone, and the others get their answers.
        with contextlib.suppress(Exception):
            joined = {name: _joined([part[name] for part in parts]) for name in parts[0]}
            whole = endpoint.sizer.measure(joined, limit)
            found = endpoint.model(joined)
            on_call(whole.rows)
            stops = itertools.accumulate((sized.rows for _, sized in works), initial=0)
            return [
                {name: array[start:stop] for name, array in found.items()}
                for start, stop in itertools.pairwise(stops)
            ]
    return []


def _joined(columns: list[Any]) -> Any:
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return list(itertools.chain.from_iterable(columns))

"""Batches of other sizes than a receiver's example, on which to try a trace."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from torchest.core import nest
from torchest.export.receivers import EXAMPLE_ROWS, Receiver

_LARGEST = 2**14


def other_batches(receiver: Receiver, program: ExportedProgram) -> Iterator[tuple[str, Any]]:
    """Each batch with its description. They include the sizes just past those the trace allows."""
    for rows in sorted({2, *_edges(program, 0)} - {EXAMPLE_ROWS}):
        yield f"{rows} rows", nest.take_rows(receiver.example, np.arange(rows) % EXAMPLE_ROWS)
    example = receiver.example
    axes = [
        (name, axis)
        for name, spec in receiver.inputs.items()
        for axis, size in enumerate(spec.shape, 1)
        if size is None
    ]
    # Axes may have to agree, as those of tokens and their mask do, or may be free of each other.
    for group in ([axes] if len(axes) > 1 else []) + [[axis] for axis in axes]:
        now = example[group[0][0]].shape[group[0][1]]
        for size in sorted({1, 2, now + 1, 2 * now + 1, *_edges(program, group[0][1])} - {now}):
            batch = dict(example)
            for name, axis in group:
                places = np.arange(size) % batch[name].shape[axis]
                batch[name] = batch[name][(slice(None),) * axis + (places,)]
            yield f"a size of {size} on axis {group[0][1]} of {group[0][0]!r}", batch
    if ragged := [name for name, spec in receiver.inputs.items() if spec.ragged]:
        for times, what in (0, "empty lists"), (3, "longer lists"):
            longer = {
                name: [row * times if isinstance(row, list) else row for row in example[name]]
                for name in ragged
                if isinstance(example[name], list)
            }
            yield what, example | longer


def _edges(program: ExportedProgram, axis: int) -> set[int]:
    """The sizes just outside of those that the program's inputs may have on `axis`."""
    given, edges = program.graph_signature.user_inputs, set()
    for node in program.graph.nodes:
        for size in node.meta["val"].shape[axis : axis + 1] if node.name in given else ():
            allowed = isinstance(size, torch.SymInt) and program.range_constraints.get(
                size.node.expr
            )
            if allowed:
                edges |= {n for n in (allowed.lower - 1, allowed.upper + 1) if 1 < n <= _LARGEST}
    return set(map(int, edges))

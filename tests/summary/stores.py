"""Reading back what the trackers have stored, each by means that they do not use themselves."""

import contextlib
import json
import sqlite3
import struct
from collections import defaultdict
from pathlib import Path

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
_BLOCK, _HEADER = 32768, struct.Struct("<4xHB")  # of LevelDB's log, which W&B's files are


def lines(folder, name="chief"):
    return [json.loads(line) for line in (Path(folder) / f"{name}.jsonl").read_text().splitlines()]


def curve_in_lines(found, source, name):
    """The points that still count, after each start has discarded training's later ones."""
    points = []
    for line in found:
        if line["event"] == "start":
            points = [point for point in points if point[0] <= line["step"] or source != "train"]
        elif line["event"] == "values" and line["source"] == source and name in line["values"]:
            points.append((line["step"], line["values"][name]))
    return points


def mlflow_runs(path):
    """The status, parameters and curves of each run that has not been deleted."""
    runs = []
    with contextlib.closing(sqlite3.connect(path)) as database:
        active = "select run_uuid, status from runs where lifecycle_stage = 'active'"
        for run, status in database.execute(active).fetchall():
            params = database.execute("select key, value from params where run_uuid = ?", [run])
            points = "select key, step, value from metrics where run_uuid = ? order by timestamp"
            curves = defaultdict(list)
            for key, step, value in database.execute(points, [run]):
                curves[key].append((step, value))
            runs.append((status, dict(params), curves))
    return runs


def wandb_runs(folder):
    """The config and the rows of each offline run, by its id."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = defaultdict(lambda: ({}, []))
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        records = [Record.FromString(data) for data in _payloads(path.read_bytes())]
        config, rows = runs[next(own.run.run_id for own in records if own.HasField("run"))]
        for record in records:
            config.update(_items(record.config.update))
            if record.HasField("history"):
                rows.append(_items(record.history.item))
    return dict(runs)


def _items(items):
    return {own.key or ".".join(own.nested_key): json.loads(own.value_json) for own in items}


def _payloads(data):
    start, parts = 7, b""
    while start + _HEADER.size <= len(data):
        if (left := -start % _BLOCK) < _HEADER.size:
            start += left
        size, kind = _HEADER.unpack_from(data, start)
        parts += data[start + _HEADER.size : (start := start + _HEADER.size + size)]
        if kind in (1, 4):  # a whole record, or the last part of one
            yield parts
            parts = b""

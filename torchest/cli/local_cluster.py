"""Running a job as a real `TF_CONFIG` cluster, on this machine's loopback."""

import contextlib
import functools
import json
import os
import signal
import sys
from collections.abc import Callable

import click

from torchest.cluster.launch.processes import Process, pack, relay_lines
from torchest.cluster.launch.tf_config import parse_tf_config
from torchest.cluster.topology.cluster_spec import EVALUATOR, PS, TRAINER_TYPES
from torchest.cluster.transport import addresses
from torchest.cluster.transport.addresses import LOOPBACK, Address
from torchest.core.errors import ConfigError, suggest
from torchest.core.polling import poll

MAX_TASKS = 256
_ROLES = (*TRAINER_TYPES, PS, EVALUATOR)
_FAILED_SECS = 5.0  # time for the other tasks to notice and report a task's failure
_SIGNALLED_SECS = 30.0


def parse_cluster(text: str) -> dict[str, int]:
    """Reads `chief=1,worker=2`."""
    counts: dict[str, int] = {}
    for part in filter(None, map(str.strip, text.lower().split(","))):
        role, _, count = map(str.strip, part.partition("="))
        if role not in _ROLES:
            raise ConfigError(f"--cluster has no role {role!r}. {suggest(role, _ROLES)}")
        if not count.isdecimal() or role in counts:
            raise ConfigError(f"--cluster takes each role once, as in worker=2,ps=1, not {part!r}.")
        counts[role] = int(count)
    if not any(counts.get(role) for role in TRAINER_TYPES) or sum(counts.values()) > MAX_TASKS:
        raise ConfigError(f"--cluster needs a chief or a worker, and at most {MAX_TASKS} tasks.")
    return {role: counts[role] for role in _ROLES if counts.get(role)}


def run_local_cluster(counts: dict[str, int], command: Callable[[], None]) -> int:
    """Runs `command` as each task, with its name before each line. Returns the job's exit code."""
    with contextlib.ExitStack() as stack:

        def new_address() -> str:
            port = stack.enter_context(addresses.reserve_port(Address(LOOPBACK, 0)))
            return f"{LOOPBACK}:{port.getsockname()[1]}"

        cluster = {role: [new_address() for _ in range(count)] for role, count in counts.items()}
        configs = {
            f"{role}:{i}": json.dumps({"cluster": cluster, "task": {"type": role, "index": i}})
            for role, count in counts.items()
            for i in range(count)
        }
        (chief,) = [name for name, text in configs.items() if parse_tf_config(text).task.is_chief]
        packed = pack(functools.partial(_in_own_process_group, command))
        printed: list[str] = []
        tasks: list[Process] = []
        for name, config in configs.items():
            errors = stack.enter_context(relay_lines(functools.partial(_show, name)))
            # The chief's stdout is printed last, so that its result is our last line.
            output = stack.enter_context(relay_lines(printed.append)) if name == chief else errors
            environ = {**os.environ, "TF_CONFIG": config}
            tasks.append(Process(name, packed, environ=environ, output=(output, errors), loud=True))
            stack.callback(tasks[-1].close)
        code = _wait(tasks)
    for line in printed:
        click.echo(line)
    return code


def _in_own_process_group(command: Callable[[], None]) -> None:
    os.setpgid(0, 0)  # Ctrl-C must reach the task only once, when the parent forwards it
    command()


def _show(name: str, line: str) -> None:
    sys.stderr.write(f"[{name}] {line}\n")


def _wait(tasks: list[Process]) -> int:
    def all_ended() -> bool:
        return all(task.wait(0) is not None for task in tasks)

    def codes() -> list[int]:
        return [code if code > 0 else 128 - code for task in tasks if (code := task.wait(0))]

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        poll(lambda: all_ended() or codes(), float("inf"))
        poll(all_ended, _FAILED_SECS)
    except (KeyboardInterrupt, SystemExit):
        for task in tasks:
            task.send_signal(signal.SIGTERM)
        poll(all_ended, _SIGNALLED_SECS)  # lets them save; a second Ctrl-C skips the wait
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    for task in tasks:
        if (task.wait(0) or 0) < 0 and (failure := task.failure()):
            _show(task.name, failure.message)
    return min(codes(), default=0)

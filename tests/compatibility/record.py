"""Has a release write each scenario's files, resume a copy of them, and note its answers.

Unpack the release's `torchest/` alone into a folder, and with this checkout at HERE run there:

    PYTHONPATH=$PWD:HERE python -m tests.compatibility.record HERE/tests/compatibility/vX.Y

A scenario that is stored already is left alone.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import torchest as te
from tests.compatibility.scenarios import SCENARIOS


def kernels():
    """Equal on two machines only if torch should round alike on them."""
    info = Path("/proc/cpuinfo")
    cpu = re.findall(r"(?:model name|flags).*", info.read_text())[:2] if info.exists() else []
    facts = [torch.__version__, platform.machine(), torch.backends.cpu.get_cpu_capability(), *cpu]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _play(name, folder, first):
    code = (
        "import json; from tests.compatibility.scenarios import SCENARIOS; "
        f"print(json.dumps(SCENARIOS[{name!r}]({first})))"
    )
    environ = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environ, stdout=subprocess.PIPE
    )
    assert done.returncode in ((0, -signal.SIGKILL) if first else (0,)), name
    return done.stdout


def _tidy(folder):
    """Removes events and locks, and refuses files that name this machine or its folders."""
    for path in [*folder.rglob("events.out.*"), *folder.rglob("state/lock")]:
        path.unlink()
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif path.is_file():
            for private in (folder.parent, Path(te.__file__).parent, sys.prefix):
                assert os.fsencode(private) not in path.read_bytes(), f"{path} names {private}"
            assert not re.search(rf"\b{socket.gethostname()}\b".encode(), path.read_bytes()), path


def record(name, target):
    with tempfile.TemporaryDirectory() as scratch:
        written, resumed = Path(scratch, "written"), Path(scratch, "resumed")
        written.mkdir()
        _play(name, written, first=True)
        _tidy(written)
        shutil.copytree(written, resumed)
        answers = json.loads(_play(name, resumed, first=False).splitlines()[-1])
        shutil.copytree(written, target)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items()]
    lines.append(f' "kernels": "{kernels()}"')
    (target / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for name in SCENARIOS:
        if not (target := Path(sys.argv[1], "scenarios", name)).exists():
            print(f"Recording {name} with {Path(te.__file__).parent}", flush=True)
            record(name, target)

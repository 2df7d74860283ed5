"""A real SLURM of one node, with its own munge, inside a network namespace."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import wait_for

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
IS_INSTALLED = all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd"))

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=abrupt Nodes=ALL PriorityTier=1 Default=YES
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, folder, namespace, *settings):
        self._folder, self._daemons = folder, []
        self._inside = ["ip", "netns", "exec", namespace]
        self._environ = {
            **os.environ,
            "PATH": PATH,
            "PYTHONPATH": str(ROOT),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "NPROC_PER_NODE": "2",
            "PET_LOCAL_ADDR": "127.0.0.1",
        }
        text = CONFIGURATION.format(host=socket.gethostname().partition(".")[0], folder=folder)
        (folder / "slurm.conf").write_text("\n".join([text, *settings, ""]))
        # No cgroup is used. Version 2 of the plugin would still ask systemd for one.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

    def start(self):
        folder = self._folder
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        self._start("munged", "--foreground", *options)
        wait_for((folder / "munge").exists, "munge")
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D", "-N", "localhost")
        wait_for(lambda: "idle" in self.run("sinfo", check=False), "the node")

    def _start(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            self._daemons.append(
                subprocess.Popen(
                    [*self._inside, *command], env=self._environ, stdout=log, stderr=log
                )
            )

    def run(self, *command, check=True):
        words = [*self._inside, *map(str, command)]
        done = subprocess.run(words, env=self._environ, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def show(self, job, field):
        return re.search(rf"\b{field}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()

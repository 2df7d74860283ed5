"""An operator, as in Kubernetes: it starts a task again if that dies or asks for a restart."""

import time

from tests.chaos.job import CLUSTERS, SAVE_STEPS
from tests.support.cluster import Cluster, wait_for


class Operator:
    """Keeps the tasks of `job` running.

    Attributes:
        state_losses: How often a server, or the last replica that was up to date, has ended.
        lost_steps: The steps that such an end of the replicas may have undone.
    """

    def __init__(self, job, network=None):
        self.job, self.network, self.tasks = job, network, {}
        self.state_losses, self.lost_steps = 0, set()
        self.cluster = Cluster(job.folder / "logs", CLUSTERS[job.strategy])
        self.names = self.cluster.names
        self.trainers = [name for name in self.names if name.startswith(("chief", "worker"))]
        self.withheld = set()  # the tasks that it does not start yet

    def start(self, name):
        job, network = self.job, self.network

        def run():
            return job.run(name)

        placed = (network.on(name, run), network.cluster_spec()) if network else (run,)
        environ = {"TORCHEST_TOKEN": "the token of a job under chaos"}
        self.tasks[name] = self.cluster.start(name, *placed, environ=environ)

    def operate(self):
        """Starts what is to be started, and says whether all tasks have succeeded."""
        codes = {n: self.tasks[n].process.wait(0) if n in self.tasks else -1 for n in self.names}
        for name, code in codes.items():
            if code and name not in self.withheld:
                assert not 0 < code < 128, f"{name} exited with {code}:\n{self.tasks[name].stderr}"
                if name in self.tasks:
                    self._note_death(name)
                self.start(name)
        return set(codes.values()) == {0}

    def _note_death(self, name):
        if "ps:0" in self.names:
            self.state_losses += name.startswith("ps")
            return
        notes = [(note, own) for own in self.trainers for note in self.job.notes(own).read()[-1:]]
        if name not in self.trainers or not notes:
            return
        latest = max(notes, key=lambda found: found[0][1])[0][0]
        holders = [(self.tasks[own], pid) for (step, _, pid, _), own in notes if step == latest]
        if not any(task.process.pid == pid and task.is_running() for task, pid in holders):
            self.state_losses += 1
            self.lost_steps |= {*range(latest - 2 * SAVE_STEPS, latest + 2)}

    def until(self, condition, what):
        """The job hangs if it takes no step for as long as `wait_for` waits."""
        while not (self.operate() or condition()):
            last = self.job.marked_at("step")
            wait_for(
                lambda last=last: (
                    self.operate() or condition() or self.job.marked_at("step") > last
                ),
                f"{what} in {self.job.folder}",
            )

    def wait(self, seconds):
        end = time.time() + seconds
        self.until(lambda: time.time() > end, "a pause")

    def next(self, event):
        now = time.time()
        self.until(lambda: self.job.marked_at(event) > now or self.is_ending(), f"the next {event}")

    def is_ending(self):
        return self.job.marked_at("last step") > 0

    def finish(self):
        """Lets the job run to its end, and returns the result that all its tasks agree on."""
        self.job.mark("calm")
        self.until(lambda: False, "the end")
        first, *others = (task.result() for task in self.tasks.values())
        assert all(result == first for result in others)
        return first

    def close(self):
        self.cluster.close()

"""Loading batches ahead of their use, in worker processes.

Threads would share the global generators with the model, and the order of their draws would
decide the result.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from torchest.core.torch_internals import drop_persistent_workers, in_forked_workers
from torchest.data.source import Batch


class _Jobs(torch.utils.data.Dataset[Batch]):
    """A loader's dataset, whose keys are jobs."""

    def __init__(self, load: Callable[[Any], Batch]) -> None:
        self.load = load

    def __getitem__(self, job: Any) -> Batch:
        return self.load(job)


class _JobSampler:
    """A sampler whose jobs are replaced for each pass, so that the workers can persist."""

    jobs: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


def start_worker(init_fn: Callable[[int], None] | None, dataset: Any, worker_id: int) -> None:
    """The `worker_init_fn` of every loader. It ends by calling the user's `init_fn`.

    `dataset`, unless None, is the user's own. It replaces our wrapper in `get_worker_info()`.
    """
    # A launcher preempts a job by signalling its process group. Workers leave that group, because
    # the trainer needs batches until it has saved. They exit when their parent does.
    os.setpgid(0, 0)
    _outlast_signals()
    if dataset is not None:
        object.__setattr__(get_worker_info(), "dataset", dataset)
    if init_fn is not None:
        init_fn(worker_id)


def shielding_workers() -> contextlib.AbstractContextManager[None]:
    """Lets the workers of any loader outlast a preemption, even of one that a generator hides."""
    return in_forked_workers(_outlast_signals)


def _outlast_signals() -> None:
    """Makes this worker ignore the signals that end a job, but for a SIGTERM from its parent.

    SLURM and systemd signal every process, and a loader ends its own workers with SIGTERM.
    """
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}):
        threading.Thread(target=obey_parent, name="torchest-signals", daemon=True).start()


def _unchanged(batch: Any) -> Any:
    return batch


class Workers:
    """Processes that run `load` on jobs, in order. `options` are `DataLoader`'s."""

    def __init__(self, load: Callable[[Any], Batch], dataset: Any = None, **options: Any) -> None:
        init_fn = options.pop("worker_init_fn", None)
        self._jobs = _JobSampler()
        self._loader: DataLoader[Batch] = DataLoader(
            _Jobs(load),
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or starting a pass would draw from the global one
            worker_init_fn=functools.partial(start_worker, init_fn, dataset),
            **options,
        )

    def run(self, jobs: Iterator[Any]) -> Iterator[Batch]:
        """Yields the batch of each job."""
        self._jobs.jobs = jobs
        yield from self._loader

    def close(self) -> None:
        """See `Source.close`."""
        drop_persistent_workers(self._loader)


def load_ahead(load: Callable[[Any], Batch], jobs: Iterator[Any], ahead: int) -> Iterator[Batch]:
    """Yields `load` of each job, while one forked process works `ahead` jobs in advance."""
    if "fork" not in multiprocessing.get_all_start_methods():
        return map(load, jobs)  # maps are often lambdas, which cannot be pickled
    workers = Workers(load, num_workers=1, prefetch_factor=ahead, multiprocessing_context="fork")
    return workers.run(jobs)

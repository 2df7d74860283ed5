"""Loading batches ahead of their use, in worker processes.

Threads would share the global generators with the model, and the order of their draws would
decide the result.
"""

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from torchest.core.errors import InputError
from torchest.core.torch_internals import drop_persistent_workers, in_forked_workers
from torchest.data.rows import call_user
from torchest.data.source import Batch


class _Jobs(torch.utils.data.Dataset[Batch]):
    """A loader's dataset, whose keys are jobs."""

    def __init__(self, load: Callable[[Any], Batch]) -> None:
        self.load = load

    def __getitem__(self, job: Any) -> Batch:
        return call_user(self.load, job)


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
        yield from self.start(jobs)

    def start(self, jobs: Iterator[Any]) -> Iterator[Batch]:
        """Like `run`, but the processes start now."""
        self._jobs.jobs = jobs
        return iter(self._loader)

    def close(self) -> None:
        """See `Source.close`."""
        drop_persistent_workers(self._loader)


def can_fork() -> bool:
    """Whether this process may start workers that inherit its functions, lambdas included."""
    is_worker = multiprocessing.current_process().daemon
    return "fork" in multiprocessing.get_all_start_methods() and not is_worker


def load_ahead(
    load: Callable[[Any], Any], jobs: Iterator[Any], ahead: int, workers: int = 1
) -> Iterator[Any]:
    """Yields `load` of each job, while forked processes each work `ahead` jobs in advance.

    An error in making a job is raised after the results of those before it.
    """
    if not can_fork():
        yield from map(load, jobs)
        return
    errors: list[Exception] = []

    def pickled() -> Iterator[bytes]:
        try:
            for job in jobs:
                _JobPickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(job)
                yield buffer.getvalue()
        except Exception as error:
            errors.append(error)

    def load_pickled(job: bytes) -> Any:
        try:
            return load(pickle.loads(job))
        except InputError as error:  # torch would bury its message in a traceback
            return error

    options = {"num_workers": workers, "prefetch_factor": ahead, "multiprocessing_context": "fork"}
    with warnings.catch_warnings():  # a map that waits may well have more calls than cores
        warnings.filterwarnings("ignore", "This DataLoader will create")
        results = Workers(load_pickled, **options).start(pickled())
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they would keep the workers alive
        raise
    finally:
        del results
    if errors:
        raise errors.pop()


class _JobPickler(pickle.Pickler):
    """Sends tensors by value. torch would open a descriptor for each, and send a view's base."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such array
                return torch.as_tensor, (value.numpy(),)
        return NotImplemented

"""Training, evaluating and running a bare module, without an Estimator.

The functions that these take are given the arguments that they name: `model`, `global_step`, and
any key of the feed. The module is used in place.
"""

import contextlib
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchest.checkpoint.folder import open_checkpoint
from torchest.cluster.topology.task import Task
from torchest.core import files, nest
from torchest.core.callables import UserFn
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.distribute.strategy import OneDeviceStrategy
from torchest.estimator.estimator import Estimator
from torchest.estimator.evaluation import evaluating
from torchest.estimator.hooks import Hook, Run
from torchest.estimator.run_config import RunConfig, as_task
from torchest.learn.graph import graph_event
from torchest.learn.monitors import BaseMonitor, device_of, replace_monitors_with_hooks
from torchest.metrics import Metric
from torchest.state.model_state import restore_model
from torchest.summary.event_values import event_value
from torchest.summary.writer import get_writer

Outputs = Mapping[str, Callable[..., Any]]
Feed = Mapping[str, Any] | None


@dataclass(frozen=True)
class FeedDict:
    """One step's values. It is not a `Mapping`, so the training loop does not convert it."""

    values: Mapping[str, Any]

    @classmethod
    def of(cls, feed: Any, argument: str) -> "FeedDict":
        """Checks a feed that came from `argument`."""
        feed = {} if feed is None else feed
        if not isinstance(feed, Mapping) or not all(isinstance(key, str) for key in feed):
            raise ConfigTypeError(
                f"{argument} must give a dict from argument names to values, but gave {feed!r}."
            )
        return cls(feed)


def _feeds_from(feed_fn: Callable[[], Any] | None) -> Iterator[FeedDict]:
    """What `feed_fn` returns, until it raises `StopIteration`. Without one, empty feeds."""
    if not (feed_fn is None or callable(feed_fn)):
        raise ConfigTypeError(f"feed_fn must be a function, but is {feed_fn!r}.")
    feeds: Iterator[Any] = iter(feed_fn or dict, object())
    return (FeedDict.of(feed, "feed_fn") for feed in feeds)


class FeedFn:
    """The function in the argument `role`. It gets the feed's values that it has arguments for."""

    def __init__(self, fn: Callable[..., Any], role: str) -> None:
        if not callable(fn):
            raise ConfigError(f"{role} is missing: it must be a function, but is {fn!r}.")
        fix = "Add it to feed_fn or feed_dict."
        self._bind = functools.lru_cache(functools.partial(UserFn, fn, role, rebind=True, fix=fix))

    def __call__(self, feed: FeedDict, **own: Any) -> Any:
        offered = {**own, **feed.values}
        return self._bind(tuple(offered), for_kwargs=tuple(feed.values))(**offered)


class _Companion(Hook):
    """Writes the graph, checkpoints the caller's optimizer, and records the last loss.

    Checkpoints store its state under this class's name, so the name must not change.
    """

    def __init__(self, optimizer: Any, writes: bool) -> None:
        self.loss: float | None = None
        self._optimizer, self._writes = optimizer, writes

    def begin(self, run: Run) -> None:
        if self._writes:
            get_writer(run.config.model_dir or "").add_event(graph_event(run.model))

    def after_step(self, run: Run) -> None:
        self.loss = run.loss

    def state_dict(self) -> Any:
        return self._optimizer and self._optimizer.state_dict()

    def load_state_dict(self, state: Any) -> None:
        if self._optimizer and state:
            self._optimizer.load_state_dict(state)


def train(
    model: nn.Module,
    output_dir: files.PathLike,
    step_fn: Callable[..., Any],
    loss_fn: Callable[..., Any],
    *,
    feed_fn: Callable[[], Feed] | None = None,
    steps: int | None = None,
    max_steps: int | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    monitors: Iterable[BaseMonitor | Hook] | None = None,
    supervisor_is_chief: bool = True,
    supervisor_save_model_secs: float | None = 600,
    supervisor_save_summaries_steps: int | None = 100,
    keep_checkpoint_max: int | None = 5,
    log_every_steps: int | None = 10,
) -> float | None:
    """Trains `model` from the newest checkpoint in `output_dir`. Returns the last loss, if any.

    Args:
        model: The module to train.
        output_dir: Where checkpoints and events go.
        step_fn: Takes one whole step: forward, backward and the update.
        loss_fn: Gives the loss to report after it. It may also take `result`: what `step_fn`
            returned.
        feed_fn: Returns each step's values by name, and raises `StopIteration` at the end.
        steps: The most steps for this call.
        max_steps: The most steps in the model's lifetime.
        optimizer: The one that `step_fn` uses, if its state is to be checkpointed.
        monitors: Monitors or hooks.
        supervisor_is_chief: If False, nothing is written and only monitors for all workers run.
        supervisor_save_model_secs: Seconds between checkpoints.
        supervisor_save_summaries_steps: Steps between summaries.
        keep_checkpoint_max: How many checkpoints stay.
        log_every_steps: Steps between reports of the loss and the speed.
    """
    _check(model, output_dir)
    step, loss, feeds = FeedFn(step_fn, "step_fn"), FeedFn(loss_fn, "loss_fn"), _feeds_from(feed_fn)

    def model_fn(features: FeedDict, mode: ModeKeys, global_step: int) -> EstimatorSpec:
        result = step(features, model=model, global_step=global_step)
        with torch.no_grad():
            value = loss(features, model=model, global_step=global_step + 1, result=result)
        if not isinstance(value, torch.Tensor | numbers.Real):
            raise ConfigError(f"loss_fn must return a number, but returned {value!r}.")
        return EstimatorSpec(mode, result, torch.as_tensor(value).detach())

    writes = supervisor_is_chief
    config = as_task(
        RunConfig(
            save_checkpoints_secs=supervisor_save_model_secs if writes else None,
            save_summary_steps=supervisor_save_summaries_steps if writes else None,
            log_step_count_steps=log_every_steps if writes else None,
            keep_checkpoint_max=keep_checkpoint_max,
            train_distribute=OneDeviceStrategy(device_of(model)),
        ),
        Task(),
    )
    hooks = [h for h in replace_monitors_with_hooks(monitors) if writes or h.run_on_all_workers]
    companion = _Companion(optimizer, writes)
    estimator = Estimator(model_fn, output_dir, config, model=lambda: model, optimizer=lambda: {})
    estimator.train(
        lambda input_context: feeds, [companion, *hooks], steps, max_steps, resume_input=False
    )
    return companion.loss


def evaluate(
    model: nn.Module,
    output_dir: files.PathLike,
    checkpoint_path: files.PathLike | None,
    eval_dict: Outputs,
    *,
    feed_fn: Callable[[], Feed] | None = None,
    max_steps: int | None = None,
) -> tuple[dict[str, Any], int]:
    """Runs `eval_dict` on each feed, and writes the results as summaries. It saves no checkpoint.

    Returns the results and the checkpoint's step, which is 0 without one. A result is the last
    value of its function, or, if that returns one of `te.metrics`, the metric of all feeds. It
    stops after `max_steps` feeds, or when `feed_fn` raises `StopIteration`; else after one.
    """
    _check(model, output_dir)
    check_int("max_steps", max_steps, optional=True)
    feeds = itertools.islice(_feeds_from(feed_fn), max_steps or (None if feed_fn else 1))
    step = _restore(model, checkpoint_path)
    results: dict[str, Any] = {}
    for outputs in _run(model, eval_dict, "eval_dict", feeds, step):
        for name, value in outputs.items():
            merges = isinstance(value, Metric) and name in results
            results[name] = results[name].merge(value) if merges else value
    results = {name: v.result() if isinstance(v, Metric) else v for name, v in results.items()}
    writer = get_writer(output_dir)
    scalars = {k: float(v) for k, v in results.items() if isinstance(v, numbers.Real)}
    writer.add_values(step, [event_value(name, value) for name, value in scalars.items()])
    writer.flush()
    return results, step


def run_feeds_iter(
    model: nn.Module,
    output_dict: Outputs,
    feed_dicts: Iterable[Feed],
    restore_checkpoint_path: files.PathLike | None = None,
) -> Generator[dict[str, Any], None, None]:
    """Yields the values of `output_dict` for each feed, in eval mode and without gradients.

    The module's mode is the caller's again at each yield. A generator of feeds is closed when
    the consumer stops.
    """
    if not isinstance(feed_dicts, Iterable) or isinstance(feed_dicts, Mapping):
        raise ConfigTypeError(f"feed_dicts must be a list of dicts, but is {feed_dicts!r}.")
    step, feeds = _restore(model, restore_checkpoint_path), iter(feed_dicts)
    with contextlib.closing(feeds) if isinstance(feeds, Generator) else contextlib.nullcontext():
        checked = (FeedDict.of(feed, "feed_dict") for feed in feeds)
        yield from _run(model, output_dict, "output_dict", checked, step)


def run_feeds(
    model: nn.Module,
    output_dict: Outputs,
    feed_dicts: Iterable[Feed],
    restore_checkpoint_path: files.PathLike | None = None,
) -> list[dict[str, Any]]:
    """`run_feeds_iter` as a list."""
    return list(run_feeds_iter(model, output_dict, feed_dicts, restore_checkpoint_path))


def run_n(
    model: nn.Module,
    output_dict: Outputs,
    feed_dict: Feed = None,
    restore_checkpoint_path: files.PathLike | None = None,
    n: int = 1,
) -> list[dict[str, Any]]:
    """Runs `output_dict` on the same feed `n` times."""
    check_int("n", n, 0)
    return run_feeds(model, output_dict, [feed_dict] * n, restore_checkpoint_path)


def infer(
    model: nn.Module,
    restore_checkpoint_path: files.PathLike | None,
    output_dict: Outputs,
    feed_dict: Feed = None,
) -> dict[str, Any]:
    """Runs `output_dict` once: on a checkpoint's weights, or with None on the module's own."""
    return run_n(model, output_dict, feed_dict, restore_checkpoint_path)[0]


def _check(model: nn.Module, output_dir: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigTypeError(f"model must be a torch.nn.Module, but is {model!r}.")
    if not isinstance(output_dir, str | os.PathLike) or output_dir == "":
        raise ConfigError(f"output_dir must name the output directory, but is {output_dir!r}.")


def _restore(model: nn.Module, path: files.PathLike | None) -> int:
    if path is None:
        return 0
    checkpoint = open_checkpoint(path, verify=None)
    restore_model(model, checkpoint, averaged=True)
    return checkpoint.step


def _run(
    model: nn.Module, outputs: Outputs, argument: str, feeds: Iterable[FeedDict], step: int
) -> Generator[dict[str, Any], None, None]:
    if not isinstance(outputs, Mapping) or not outputs:
        raise ConfigError(f"{argument} must be a dict from names to functions, but is {outputs!r}.")
    fns = {name: FeedFn(fn, f"{argument}[{name!r}]") for name, fn in outputs.items()}
    for feed in feeds:
        with evaluating(model):
            found = {name: fn(feed, model=model, global_step=step) for name, fn in fns.items()}
        yield nest.map_leaves(_plain, found)


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return nest.to_numpy(value) if value.ndim else value.item()

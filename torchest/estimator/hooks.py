"""Hooks and saving listeners: the user's code inside a loop."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchest.core.errors import ConfigTypeError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.phases import phase
from torchest.distribute.engine import ControlFlags
from torchest.estimator.run_config import RunConfig

_PER_STEP = ("before_step", "before_update", "after_step")
_SESSION_RUN_HOOK = {
    "after_create_session": "begin",
    "before_run": "before_step",
    "after_run": "after_step",
}


class Run:
    """What a hook sees of the loop that calls it.

    Attributes:
        mode: Whether the loop trains, evaluates or predicts.
        config: The `RunConfig`, with this process's identity.
        model: The user's module.
        optimizers: The optimizers by name. A single one is named `"optimizer"`.
        global_step: The training steps that are complete.
        epoch: The passes over the training input that are complete.
        first_step: The step from which evaluations count toward early stopping: where this call
            began, unless it carries an earlier one's work on.
        last_step: The step at which this call of `train` will end, if that is known.
        spec: What `model_fn` returned in this step, or None if this replica had no rows.
        stop_reason: What was last given to `request_stop`.
    """

    def __init__(
        self,
        mode: ModeKeys,
        config: RunConfig,
        model: nn.Module,
        global_step: int,
        optimizers: dict[str, Optimizer] | None = None,
        control: ControlFlags | None = None,
    ) -> None:
        self.mode, self.config, self.model = mode, config, model
        self.optimizers = optimizers or {}
        self.global_step = global_step
        self.epoch = self.first_step = 0
        self.last_step: int | None = None
        self.spec: EstimatorSpec | None = None
        self.stop_reason: str | None = None
        self._loss: Any = None
        self._control = control or ControlFlags()

    @property
    def loss(self) -> float | None:
        """The loss of this training step's whole batch. On a GPU, reading it waits for the step."""
        return None if self._loss is None else float(self._loss)

    @loss.setter
    def loss(self, value: Any) -> None:
        self._loss = value

    @property
    def stop_requested(self) -> bool:
        """Whether `request_stop` has been called in this process."""
        return self._control.stop

    @property
    def is_chief(self) -> bool:
        """Whether this is the process that writes checkpoints and events."""
        return self.config.is_chief

    def request_stop(self, reason: str | None = None) -> None:
        """Ends the loop on all replicas, once the step that has begun is complete.

        If that leaves a call with nothing trained, the warning gives `reason`.
        """
        self._control.stop, self.stop_reason = True, reason or self.stop_reason

    def request_checkpoint(self) -> None:
        """Saves a checkpoint after this step.

        Replicas agree while they reduce gradients. With several of them, a request that is made
        later than `before_step` is therefore met after the next step.
        """
        self._control.checkpoint = True


class Hook:
    """Code that runs around each step. Override the methods that you need.

    A hook with `state_dict` and `load_state_dict` methods is saved in checkpoints, and restored
    before `begin`. Tensors that it builds in `begin` are restored afterwards.

    Attributes:
        run_on_all_workers: If False, the hook runs on the chief alone.
        needs_synchronous_steps: Set it if the hook changes weights, or must see every step or the
            gradients of all replicas. Parameter servers then refuse it at start-up.
    """

    run_on_all_workers: bool = True
    needs_synchronous_steps: bool = False
    _recovers_state = False  # whether `begin` makes up for all that came after a checkpoint
    _only_counts_steps = False  # whether it reads nothing of a step but its number and its loss

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for theirs, ours in _SESSION_RUN_HOOK.items():
            if theirs in vars(cls) and getattr(cls, ours) is getattr(Hook, ours):
                raise ConfigTypeError(
                    f"{cls.__name__}.{theirs} is a method of TensorFlow's hooks, and would never "
                    f"be called. Write {ours}(self, run)."
                )

    def begin(self, run: Run) -> None:
        """Called once, when the model is built and restored."""

    def before_step(self, run: Run) -> None:
        """Called before `model_fn` runs on a batch."""

    def before_update(self, run: Run) -> None:
        """Called when the gradients are reduced, before they are clipped and applied."""

    def after_step(self, run: Run) -> None:
        """Called after the update, and before any checkpoint of this step."""

    def after_evaluate(self, run: Run, metrics: dict[str, Any]) -> None:
        """Called with the result of each evaluation."""

    def end(self, run: Run) -> None:
        """Called once, when the loop has ended without an error."""

    def _stops_at(self, first_step: int) -> int | None:
        """The step at which it ends a call that began at `first_step`, if it knows beforehand."""
        return None

    @property
    def _watches_steps(self) -> bool:
        """Whether it is called at every step, and may then read the weights or make a request."""
        return not self._only_counts_steps and overrides([self], *_PER_STEP)

    def _close(self) -> None:
        """Called when training has ended, even with an error."""


class CheckpointSaverListener:
    """Code that runs on the chief around each checkpoint."""

    def begin(self) -> None:
        """Called once, before the first checkpoint of a call of `train`."""

    def before_save(self, run: Run, global_step: int) -> None:
        """Called before a checkpoint is taken."""

    def after_save(self, run: Run, global_step: int) -> bool | None:
        """Called when the checkpoint is on disk. Return True to stop training."""

    def end(self, run: Run, global_step: int) -> None:
        """Called once, after the last checkpoint."""


def active_hooks(hooks: Sequence[Hook], is_writer: bool) -> list[Hook]:
    """Those of `hooks` that run in this process."""
    return [hook for hook in hooks if is_writer or hook.run_on_all_workers]


def overrides(hooks: Sequence[Hook], *methods: str) -> bool:
    """Whether any of `hooks` has its own version of one of `methods`."""
    return any(_methods(hooks, name) for name in methods)


def planned_stops(hooks: Sequence[Hook], first_step: int) -> list[int | None]:
    """The step at which each hook will end a call that began at `first_step`, if it knows."""
    return [hook._stops_at(first_step) for hook in hooks]  # noqa: SLF001


def chief_only_state(hooks: Sequence[Hook]) -> str | None:
    """Names a state that only the chief holds, and that any step may change."""
    for hook in hooks:
        is_stateful = hasattr(hook, "state_dict") and not hook._recovers_state  # noqa: SLF001
        if is_stateful and not hook.run_on_all_workers and overrides([hook], *_PER_STEP):
            return f"the state of the hook {type(hook).__name__}"
    return None


class Hooks:
    """Calls the hooks that run in this process."""

    def __init__(self, hooks: Sequence[Hook], run: Run, is_writer: bool) -> None:
        self._run = run
        self._active = active = active_hooks(hooks, is_writer)
        self.begin = self._caller(active, "begin")
        self.before_step = self._caller(active, "before_step")
        self.before_update = self._caller(active, "before_update")
        self.after_step = self._caller(active, "after_step")
        self.after_evaluate = self._caller(active, "after_evaluate")
        self.end = self._caller(active, "end")
        self._overridden = {
            name for name in (*_PER_STEP, "after_evaluate", "end") if _methods(hooks, name)
        }

    def _caller(self, hooks: Sequence[Hook], name: str) -> Callable[..., None]:
        methods = _methods(hooks, name)

        def call(*arguments: Any) -> None:
            for method in methods:
                with phase("hooks"):
                    method(self._run, *arguments)

        return call

    def listen_to(self, name: str) -> bool:
        """Whether any hook, in this process or another, overrides the method `name`."""
        return name in self._overridden

    def close(self) -> None:
        """Has the hooks release what they hold."""
        for hook in self._active:
            hook._close()  # noqa: SLF001


def _methods(hooks: Sequence[Hook], name: str) -> list[Callable[..., None]]:
    methods = [getattr(hook, name) for hook in hooks]
    return [m for m in methods if getattr(m, "__func__", None) is not getattr(Hook, name)]

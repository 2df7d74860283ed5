"""The engine for workers that each take their own steps, against parameter servers."""

import time
from contextlib import nullcontext
from typing import Any

from torchest.checkpoint.layout import MODEL, checkpoint_path
from torchest.checkpoint.saver import Snapshot
from torchest.cluster.topology.timeouts import startup_timeout_error
from torchest.cluster.transport import pickling
from torchest.core.polling import poll
from torchest.distribute.engine import (
    ControlFlags,
    Engine,
    EngineSetup,
    StepDecision,
    StepResult,
    StopReason,
)
from torchest.distribute.input.replica_input import LocalBatch
from torchest.distribute.lockstep import MicroBatcher
from torchest.distribute.parameter_server.server.dispatcher import Claim, ClaimReply, Ticket
from torchest.distribute.parameter_server.worker.bootstrap import bootstrap
from torchest.distribute.parameter_server.worker.leases import LeasedReader
from torchest.distribute.parameter_server.worker.membership import Membership, Worker
from torchest.distribute.parameter_server.worker.parameter_client import (
    ParameterClient,
    RowGradients,
    run_long,
)
from torchest.distribute.parameter_server.worker.server_variable import ServerVariable
from torchest.nn.replica_variable import variables_of
from torchest.state.input_state import ShardCursor
from torchest.state.model_state import capture_model
from torchest.state.optimizer_state import OptimizerState

_HEAD_START_SECS = 1.0  # how long the chief waits for the workers of a cluster before it begins
_LATECOMER_SECS = 30.0  # and after the end, for those that no checkpoint will tell that it is over
_PREEMPTED_SECS = 20.0  # how long a signalled worker waits for the checkpoint
_PREEMPTED = StepDecision(True, StopReason.PREEMPTED)


class AsynchronousEngine(Engine):
    """Takes steps by ticket. A usual step is one message to each server, with the next claim in it.

    Each worker runs its own schedulers forward to its ticket, and sends the resulting settings
    with its gradients. So a schedule follows the global step, whoever takes it.
    """

    def __init__(self, worker: Worker, setup: EngineSetup, max_staleness: int | None) -> None:
        self.step, self.epoch = setup.step, setup.position.epoch
        self.saves_here = worker.task.is_chief
        self._worker, self._setup, self._learner = worker, setup, setup.learner
        self._bounded = max_staleness is not None
        self._optimizers = OptimizerState(setup.learner)
        self._slots: dict[str, Any] = {}  # the optimizer state on the servers that is not tensors
        if setup.checkpoint is not None:
            self._optimizers.restore(setup.state["training"], setup.checkpoint, None, self.step)
            self._slots = {n: o["slots"] for n, o in setup.state["training"]["optimizers"].items()}
        self._scheduled = [self.step, self.epoch]
        self._key, placement = bootstrap(worker, setup, max_staleness)
        model = setup.learner.model
        self._placed_keys = {key for placed in placement.parameters for key in placed.keys}
        self._stepped_tables = {
            name: {table.name for table in placement.tables} & set().union(*recipe.members)
            for name, recipe in placement.optimizers.items()
        }
        self._client = ParameterClient(
            worker.servers, self._key, placement, model, setup.learner.optimizers
        )
        self._variables = {
            k: v for k, v in variables_of(model).items() if isinstance(v, ServerVariable)
        }
        for key, variable in self._variables.items():
            variable.share(key)
        self._batcher = MicroBatcher(worker, model, setup.learner.micro_batch_size)
        self._member = Membership(worker, self._key)
        self._reader = LeasedReader(setup.inputs, self._member.lease)
        self._answer = ClaimReply()
        self._checkpoints_taken = 0
        self._begun = self._saving = self._has_inspected = False
        self._leaving: tuple[int, float] | None = None
        self._rows: RowGradients = {}
        self._current: tuple[int, ShardCursor | None] = (0, None)
        self._ticket: Ticket | None = None
        self._unconfirmed: tuple[int, int, ShardCursor | None] | None = None
        self._join()
        self._client.pull()

    def next_batch(self, control: ControlFlags) -> LocalBatch | None:
        self._member.check()
        self._wait_for_workers()
        control.preempt |= self._member.servers_signalled
        leaves = control.preempt and not self.saves_here
        if leaves and self._leaving is None:  # the others go on, but first a checkpoint is taken
            self._leaving = self._answer.checkpoints_taken, time.monotonic() + _PREEMPTED_SECS
            control.checkpoint = True
        self._reader.fill(self._answer.has_leases)
        if self._ticket is None or control.stop or control.checkpoint or control.preempt:
            self._claim_alone(control)
        if self._ticket is None:
            return None
        self._catch_up(self._ticket.step)
        share, cursor = self._reader.take()
        self._current = share.position, cursor
        return share

    def compute(self, share: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        if share is None:
            return None
        self._client.begin_step(share.value if self._learner.fast_paths else None)
        micro_batches = self._batcher.micro_batches(share, None) or []
        nominal = share.rows if len(micro_batches) > 1 else None
        checks, inspect = self._batcher.checks, len(micro_batches) > 1 and not self._has_inspected
        rows = [micro_batch.rows for micro_batch in micro_batches]
        with checks.watching_layers(rows, True, True) if inspect else nullcontext(), self._batcher:
            totals = self._learner.backward(
                self._batcher, micro_batches, self.step, nominal, inspect=inspect
            )
        if len(micro_batches) > 1:
            self._has_inspected = True
            checks.report()
        self._rows = self._client.row_gradients()
        names = self._learner.normalize(totals, nominal, [g for _, g in self._rows.values()])
        return StepResult(totals.batch_loss, names, totals.spec, {})

    def apply(self, update: StepResult) -> None:
        ticket, self._ticket = self._ticket, None
        assert ticket is not None  # `compute` gave an update
        self._learner.clip(update.optimize, self._row_values(update.optimize))
        piggyback = coming = None
        if not self._bounded:  # a bound holds only for values that are read after the claim
            self._reader.fill()
            piggyback = self._member.claim_call(self._claim(), waits=False)
            coming = self._reader.batch and self._reader.batch.value
        answer = self._client.push(
            ticket.serial, ticket.floor, update.optimize, self._rows, piggyback, coming
        )
        update.curves["staleness"] = self._client.staleness
        self._unconfirmed = (ticket.serial, *self._current)
        self.step = ticket.step + 1
        if self._scheduled[0] == ticket.step:
            self._learner.schedules.after_step(update.loss)
            self._scheduled[0] += 1
        if answer is not None:
            self._take(answer)

    def end_step(self, control: ControlFlags) -> StepDecision:
        answer = self._answer
        if self._ticket is not None or self._unconfirmed is not None:
            return StepDecision()
        if self._leaving and (
            answer.checkpoints_taken > self._leaving[0] or time.monotonic() > self._leaving[1]
        ):
            return StepDecision(stop_reason=StopReason.PREEMPTED)
        if answer.decision is None or not (self.saves_here or answer.decision.stop_reason):
            return StepDecision()
        self._catch_up(answer.step)
        self._client.pull()
        self._saving, self._leaving = self.saves_here, None
        return StepDecision(self.saves_here, answer.decision.stop_reason)

    def snapshot(self, tensors: bool = True) -> Snapshot:
        snapshot, servers = Snapshot(self.step), self._worker.servers
        if tensors:
            path, self._slots = checkpoint_path(self._setup.model_dir, self.step), {}
            for index, slots in run_long(servers, "save", [(self._key, path)] * len(servers)):
                snapshot.written.add(index)
                for name, own in slots.items():
                    self._slots.setdefault(name, {}).update(own)
        for variable in self._variables.values():
            variable.read_value()
        weights, model = capture_model(self._learner.model, self._worker.group)
        snapshot.sections = {
            MODEL: {k: v for k, v in weights.items() if k not in self._placed_keys}
        }
        training = self._optimizers.capture()[1]
        for name, optimizer in training["optimizers"].items():
            optimizer["slots"] = self._slots.get(name, {})
        position = self._member.ask("position").to_state()
        snapshot.state = {"model": model, "training": training, "input": position}
        return snapshot

    def finish(self, result: Any) -> Any:
        first, member = self._worker.servers[0], self._member
        if self.saves_here:
            first.call("job_result", self._key, pickling.dumps(result))
            poll(lambda: not member.ask("attendance")[0], self._worker.timeouts.silence)
            if self._setup.job["max_steps"] != self.step and self._answer.decision != _PREEMPTED:
                patience = min(_LATECOMER_SECS, self._worker.timeouts.startup)
                poll(lambda: not any(member.ask("attendance")), patience)
        elif self._leaving is None:
            poll(lambda: first.call("job_result", self._key, None), float("inf"), self._miss_chief)
            result = pickling.loads(first.call("job_result", self._key, None))
        if self._leaving is None:
            member.leave()
        return result

    def close(self) -> None:
        self._member.close()
        self._reader.start(self.epoch, ShardCursor())

    def _miss_chief(self) -> None:
        self._member.ask("attendance")

    def _join(self) -> None:
        cursor = self._member.join()
        self.step, self.epoch = self._member.ask("progress")
        if self._setup.inputs.is_other_data(cursor) and not self._setup.position.insisted:
            cursor = ShardCursor()  # as `cursor_in` has warned
        self._reader.start(self.epoch, cursor)
        self._ticket = self._unconfirmed = None

    def _wait_for_workers(self) -> None:
        if self._begun or not self.saves_here:
            return
        self._begun, worker = True, self._worker

        def missing() -> list[str]:
            return self._member.ask("attendance")[1]

        if worker.task.launcher.restarts_one_task:
            poll(lambda: not missing(), _HEAD_START_SECS)
        elif not poll(lambda: not missing(), worker.timeouts.startup, worker.check):
            raise startup_timeout_error(missing(), worker.task, worker.timeouts)

    def _claim(self, **more: Any) -> Claim:
        confirms, self._unconfirmed = self._unconfirmed, None
        reader = self._reader
        has_batch = reader.batch is not None and self._leaving is None
        return Claim(
            reader.epoch, has_batch, confirms, None, reader.end, reader.wants_lease
        )._replace(**more)

    def _claim_alone(self, control: ControlFlags) -> None:
        settings = None
        if self._saving:
            settings = pickling.dumps((self._scheduled, self._optimizers.capture()[1]))
        claim = self._claim(returns=self._ticket, resumes=settings, **vars(control))
        control.checkpoint = self._saving = False
        self._take(self._worker.servers[0].call(*self._member.claim_call(claim, waits=True)))
        if self._ticket is not None:
            self._client.pull()

    def _take(self, answer: ClaimReply) -> None:
        self._answer = answer
        if answer.evicted:
            self._join()
            return
        self._ticket = answer.ticket
        if answer.lease is not None:
            self._reader.add_lease(answer.lease)
        if answer.epoch != self._reader.epoch:
            self._reader.start(answer.epoch, ShardCursor())

    def _catch_up(self, step: int) -> None:
        """Brings the schedulers to `step`, by way of what the chief last made of them."""
        answer, schedules = self._answer, self._learner.schedules
        if (
            answer.checkpoints_taken != self._checkpoints_taken
            and not self.saves_here
            and schedules.schedulers
        ):
            self._scheduled, training = pickling.loads(self._member.ask("last_settings"))
            self._optimizers.restore(training, "the chief", None)
        self._checkpoints_taken = answer.checkpoints_taken
        for _ in range(self._scheduled[0], step if schedules.schedulers else 0):
            schedules.after_step(None)
        for _ in range(self._scheduled[1], answer.epoch):
            schedules.after_epoch()
        self._scheduled = [max(self._scheduled[0], step), answer.epoch]
        self.step, self.epoch = step, answer.epoch

    def _row_values(self, optimizers: tuple[str, ...]) -> list[Any]:
        stepped = (self._stepped_tables[name] for name in optimizers)
        return [self._rows[table][1] for table in sorted(set().union(*stepped) & self._rows.keys())]

"""The engine for workers that each take their own steps, against parameter servers."""

import time
from typing import Any

from torchest.checkpoint.layout import MODEL, Index, checkpoint_path
from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.topology.timeouts import startup_timeout_error
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import call_of
from torchest.core.polling import poll
from torchest.distribute.engine import ControlFlags, Engine, EngineSetup, StepDecision, StopReason
from torchest.distribute.lockstep import LockstepBatcher
from torchest.distribute.parameter_server.server.dispatcher import (
    Claim,
    ClaimReply,
    Dispatcher,
    Ticket,
)
from torchest.distribute.parameter_server.server.job_service import (
    JobService,
)
from torchest.distribute.parameter_server.server.parameter_service import (
    ParameterService,
)
from torchest.distribute.parameter_server.service_host import call_slowly
from torchest.distribute.parameter_server.worker.bootstrap import bootstrap
from torchest.distribute.parameter_server.worker.leases import LeasedReader
from torchest.distribute.parameter_server.worker.membership import Membership, Worker
from torchest.distribute.parameter_server.worker.parameter_client import ParameterClient
from torchest.distribute.parameter_server.worker.row_reducer import RowReducer
from torchest.distribute.parameter_server.worker.server_variable import ServerVariable
from torchest.nn.replica_variable import variables_of
from torchest.state.input_state import ShardCursor
from torchest.step.local_batch import LocalBatch
from torchest.step.reducer import StepFlags
from torchest.step.train_step import StepResult, TrainStep

_HEAD_START_SECS = 1.0  # how long the chief waits for the workers of a cluster before it begins
_LATECOMER_SECS = 30.0  # how long it waits at the end, to tell workers that start late
_PREEMPTED_SECS = 20.0  # how long a signalled worker waits for the checkpoint
_PREEMPTED = StepDecision(True, StopReason.PREEMPTED)


class AsynchronousEngine(Engine):
    """Takes steps by ticket. A usual step is one message to each server, with the next claim in it.

    Each worker runs its own schedulers forward to its ticket, and sends the resulting settings
    with its gradients. So a schedule follows the global step, whoever takes it.
    """

    def __init__(self, worker: Worker, setup: EngineSetup, max_staleness: int | None) -> None:
        self._worker, self._setup, self._state = worker, setup, setup.state
        state, model = setup.state, setup.state.model
        self.epoch, self.saves_here = state.input.epoch, worker.task.is_chief
        self._insisted = state.input.insisted
        self._bounded = max_staleness is not None
        self._slots: dict[str, Any] = {}  # the optimizer state on the servers that is not tensors
        if setup.saved is not None:
            saved = setup.saved.values["training"]["optimizers"]
            self._slots = {name: optimizer["slots"] for name, optimizer in saved.items()}
        self._scheduled_step, self._scheduled_epoch = state.step, self.epoch
        self._key, placement = bootstrap(worker, setup, max_staleness)
        self._placed_keys = {key for placed in placement.parameters for key in placed.keys}
        self._client = ParameterClient(
            worker.servers, self._key, placement, model, state.optimizers
        )
        self._variables = {
            k: v for k, v in variables_of(model).items() if isinstance(v, ServerVariable)
        }
        for key, variable in self._variables.items():
            variable.share(key)
        self._reducer = RowReducer(self._client, placement)
        batcher = LockstepBatcher(worker, model, setup.options.micro_batch_size)
        self._train_step = TrainStep(state, setup.module, setup.options, batcher, self._reducer)
        self._member = Membership(worker, self._key)
        self._reader = LeasedReader(setup.inputs, self._member.lease)
        self._reply = ClaimReply()
        self._checkpoints_taken = 0
        self._begun = self._saving = False
        self._leaving: tuple[int, float] | None = None
        self._ticket: Ticket | None = None
        self._unconfirmed: int | None = None  # the serial of a push that the next claim confirms
        self._join()
        self._client.pull()

    def next_batch(self, control: ControlFlags) -> LocalBatch | None:
        self._member.check()
        self._wait_for_workers()
        control.preempt |= self._member.servers_signalled
        leaves = control.preempt and not self.saves_here
        if leaves and self._leaving is None:  # the others go on, but first a checkpoint is taken
            self._leaving = self._reply.checkpoints_taken, time.monotonic() + _PREEMPTED_SECS
            control.checkpoint = True
        self._reader.fill(self._reply.has_leases)
        if self._ticket is None or control.stop or control.checkpoint or control.preempt:
            self._claim_alone(control)
        if self._ticket is None:
            return None
        self._catch_up(self._ticket.step)
        return self._reader.take()

    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        if batch is None:
            return None
        self._client.begin_step(batch.value if self._setup.options.fast_paths else None)
        totals = self._train_step.backward(batch)
        self._train_step.reduce(totals, StepFlags())
        return self._train_step.normalize(totals)

    def apply(self, result: StepResult) -> None:
        ticket, self._ticket = self._ticket, None
        assert ticket is not None  # `compute` gave a result
        self._train_step.clip(result)
        piggyback = coming = None
        if not self._bounded:  # a bound holds only for values that are read after the claim
            self._reader.fill()
            piggyback = self._member.claim_call(self._claim(), waits=False)
            coming = self._reader.batch and self._reader.batch.value
        reply = self._client.push(
            ticket.serial,
            ticket.floor,
            result.optimize,
            self._reducer.rows,
            piggyback,
            coming,
            ticket.attempt,
        )
        result.curves["staleness"] = self._client.staleness
        self._unconfirmed = ticket.serial
        self._state.step = ticket.step + 1
        if self._scheduled_step == ticket.step:
            self._state.lr_schedulers.after_step(result.loss)
            self._scheduled_step += 1
        if reply is not None:
            self._take(reply)

    def end_step(self, control: ControlFlags) -> StepDecision:
        reply = self._reply
        if self._ticket is not None or self._unconfirmed is not None:
            return StepDecision()
        if self._leaving and (
            reply.checkpoints_taken > self._leaving[0] or time.monotonic() > self._leaving[1]
        ):
            return StepDecision(stop_reason=StopReason.PREEMPTED)
        if reply.decision is None or not (self.saves_here or reply.decision.stop_reason):
            return StepDecision()
        self._catch_up(reply.step)
        self._client.pull()
        self._saving, self._leaving = self.saves_here, None
        return StepDecision(self.saves_here, reply.decision.stop_reason)

    def snapshot(self, tensors: bool = True) -> Snapshot:
        state, servers, written = self._state, self._worker.servers, Index()
        if tensors:
            path, self._slots = checkpoint_path(self._setup.model_dir, state.step), {}
            save = call_of(ParameterService.save, self._key, path)
            for index, slots in call_slowly(servers, [save] * len(servers)):
                written.add(index)
                for name, own in slots.items():
                    self._slots.setdefault(name, {}).update(own)
        for variable in self._variables.values():
            variable.read_value()
        state.input = self._member.ask(Dispatcher.position)
        if (place := self._reader.stream_state(state.input.cursors[0].batch)) is not None:
            state.input.cursors[0].state = place
            self._member.ask(Dispatcher.keep_stream_state, place)
        snapshot = state.state_dict(self._worker.group)
        local = {k: v for k, v in snapshot.sections[MODEL].items() if k not in self._placed_keys}
        snapshot.sections, snapshot.written = {MODEL: local}, written
        for name, optimizer in snapshot.values["training"]["optimizers"].items():
            optimizer["slots"] = self._slots.get(name, {})
        return snapshot

    def finish(self, result: Any) -> Any:
        first, member, timeouts = self._worker.servers[0], self._member, self._worker.timeouts
        if self.saves_here:
            first.call(JobService.set_result, self._key, pickling.dumps(result))
            poll(lambda: not member.ask(Dispatcher.attendance)[0], timeouts.silence)
            is_at_max_steps = self._state.call.limits.max_steps == self._state.step
            if not is_at_max_steps and self._reply.decision != _PREEMPTED:
                patience = min(_LATECOMER_SECS, timeouts.startup)
                poll(lambda: not any(member.ask(Dispatcher.attendance)), patience)
        elif self._leaving is None:
            result = pickling.loads(
                member.wait_for(lambda: first.call(JobService.result, self._key))
            )
        if self._leaving is None:
            member.leave()
        return result

    def close(self) -> None:
        self._member.close()
        self._reader.start(self.epoch, ShardCursor())

    def _join(self) -> None:
        cursor = self._member.join()
        self._state.step, self.epoch = self._member.ask(Dispatcher.progress)
        if self._setup.inputs.is_other_data(cursor) and not self._insisted:
            cursor = ShardCursor()  # as `cursor_in` has warned
        self._reader.start(self.epoch, cursor)
        self._ticket = self._unconfirmed = None

    def _wait_for_workers(self) -> None:
        if self._begun or not self.saves_here:
            return
        self._begun, worker = True, self._worker

        def missing() -> list[str]:
            return self._member.ask(Dispatcher.attendance)[1]

        if worker.task.launcher.restarts_one_task:
            poll(lambda: not missing(), _HEAD_START_SECS)
        elif not poll(lambda: not missing(), worker.timeouts.startup, worker.check):
            raise startup_timeout_error(missing(), worker.task, worker.timeouts)

    def _claim(self, **more: Any) -> Claim:
        confirms, self._unconfirmed = self._unconfirmed, None
        reader = self._reader
        batch = reader.held() if self._leaving is None else None
        return Claim(reader.epoch, batch, confirms, None, reader.end, reader.wants_lease)._replace(
            **more
        )

    def _claim_alone(self, control: ControlFlags) -> None:
        settings = None
        if self._saving:
            values = {"training": self._state.optimizer_state.capture()[1]}
            saved = Snapshot(self._scheduled_step, values=values, path="of the chief")
            settings = pickling.dumps((saved, self._scheduled_epoch))
        claim = self._claim(returns=self._ticket, resumes=settings, **vars(control))
        control.checkpoint = self._saving = False
        self._take(self._worker.servers[0].send(self._member.claim_call(claim, waits=True))())
        if self._ticket is not None:
            self._client.pull()

    def _take(self, reply: ClaimReply) -> None:
        self._reply = reply
        if reply.evicted:
            self._join()
            return
        self._ticket = reply.ticket
        self._member.settle(reply.in_doubt)
        if reply.redo is not None:
            self._reader.start(reply.epoch, ShardCursor())
            self._reader.add_lease(reply.redo)
        if reply.lease is not None:
            self._reader.add_lease(reply.lease)
        if reply.epoch != self._reader.epoch:
            self._reader.start(reply.epoch, ShardCursor())

    def _catch_up(self, step: int) -> None:
        """Brings the schedulers to `step`, starting from the chief's at the last checkpoint."""
        reply, schedules = self._reply, self._state.lr_schedulers
        if (
            reply.checkpoints_taken != self._checkpoints_taken
            and not self.saves_here
            and schedules.schedulers
        ):
            saved, self._scheduled_epoch = pickling.loads(
                self._member.ask(Dispatcher.last_settings)
            )
            self._scheduled_step = saved.step
            self._state.optimizer_state.restore(saved, slots=False)
        self._checkpoints_taken = reply.checkpoints_taken
        for _ in range(self._scheduled_step, step if schedules.schedulers else 0):
            schedules.after_step(None)
        for _ in range(self._scheduled_epoch, reply.epoch):
            schedules.after_epoch()
        self._scheduled_step, self._scheduled_epoch = max(self._scheduled_step, step), reply.epoch
        self._state.step, self.epoch = step, reply.epoch

"""The engine for workers that each take their own steps, against parameter servers."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from torchest.checkpoint.layout import MODEL, Index, checkpoint_path
from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.topology.timeouts import startup_timeout_error
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import call_of
from torchest.core.polling import poll
from torchest.data.pipeline import Pipeline
from torchest.distribute.engine import ControlFlags, Engine, EngineSetup, StepDecision, StopReason
from torchest.distribute.lockstep import LockstepBatcher
from torchest.distribute.parameter_server.server.dispatcher import (
    Claim,
    ClaimReply,
    Dispatcher,
    Ticket,
)
from torchest.distribute.parameter_server.server.dynamic_shard import DynamicPush
from torchest.distribute.parameter_server.server.job_service import JobService
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.parameter_server.service_host import call_slowly
from torchest.distribute.parameter_server.worker.bootstrap import bootstrap
from torchest.distribute.parameter_server.worker.leases import LeasedReader
from torchest.distribute.parameter_server.worker.membership import Membership, Worker
from torchest.distribute.parameter_server.worker.parameter_client import ParameterClient
from torchest.distribute.parameter_server.worker.row_reducer import RowReducer
from torchest.distribute.parameter_server.worker.run_ahead import RunAhead
from torchest.distribute.parameter_server.worker.server_variable import ServerVariable
from torchest.distribute.parameter_server.worker.shown_gradients import ShownGradients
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

    The worker's tickets are for the first of its reader's batches. It reads nothing while a push is
    in flight, since the claim in that push may take its leases away.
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
            worker.servers, self._key, placement, model, state.optimizers, setup.options.fast_paths
        )
        self._variables = {
            k: v for k, v in variables_of(model).items() if isinstance(v, ServerVariable)
        }
        for key, variable in self._variables.items():
            variable.share(key)
        self._reducer = RowReducer(self._client, placement)
        batcher = LockstepBatcher(worker, model, setup.options.micro_batch_size)
        self._train_step = TrainStep(state, setup.module, setup.options, batcher, self._reducer)
        # A hook's `before_update` is what rules out an early update.
        self._shown = None if setup.options.may_update_early else ShownGradients(model, placement)
        self._member = Membership(worker, self._key)
        self._reader = LeasedReader(setup.inputs, self._member.lease)
        self._reply = ClaimReply()
        self._checkpoints_taken = 0
        self._begun = self._saving = False
        self._leaving: tuple[int, float] | None = None
        self._ahead = RunAhead(not self._bounded and _may_run_ahead(setup))
        self._tickets: list[Ticket] = []
        self._in_flight: Callable[[], ClaimReply | None] | None = None
        self._unconfirmed: list[int] = []  # the serials of pushes that the next claim confirms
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
        if not self._tickets or any(vars(control).values()):
            self._land()
            self._reader.fill(1, self._reply.has_leases)
            self._claim_alone(control)
        if not self._tickets:
            return None
        self._ticket = self._tickets.pop(0)
        self._catch_up(self._ticket.step)
        return self._reader.take()

    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        if batch is None:
            return None
        self._client.begin_step(batch)
        totals = self._train_step.backward(batch)
        self._train_step.reduce(totals, StepFlags())
        result = self._train_step.normalize(totals)
        if self._shown:
            self._shown.show(self._reducer.rows, self._train_step.dynamic.gradients)
        return result

    def apply(self, result: StepResult) -> None:
        if self._shown:
            self._shown.take_back(self._reducer.rows, self._train_step.dynamic.gradients)
        self._train_step.clip(result)
        self._client.check_unedited()
        if self._land():  # or else this step's ticket has been taken away
            self._push(result)
        result.curves["staleness"] = self._client.staleness
        self._ahead.after_step(self._client.staleness)
        self._state.step = self._ticket.step + 1
        if self._scheduled_step == self._ticket.step:
            self._state.lr_schedulers.after_step(result.loss)
            self._scheduled_step += 1

    def end_step(self, control: ControlFlags) -> StepDecision:
        reply, control.overflow = self._reply, self._client.overflow
        if self._tickets or self._unconfirmed:
            return StepDecision()
        if self._leaving and (
            reply.checkpoints_taken > self._leaving[0] or time.monotonic() > self._leaving[1]
        ):
            return StepDecision(stop_reason=StopReason.PREEMPTED)
        if reply.decision is None or not (self.saves_here or reply.decision.stop_reason):
            return StepDecision()
        self._catch_up(reply.step)
        self._pull()
        control.overflow = self._client.overflow
        self._saving, self._leaving = self.saves_here, None
        return StepDecision(self.saves_here, reply.decision.stop_reason)

    def snapshot(self, tensors: bool = True) -> Snapshot:
        state, servers, written = self._state, self._worker.servers, Index()
        if tensors:
            path, self._slots = checkpoint_path(self._setup.model_dir, state.step), {}
            save = call_of(ParameterService.save, self._key, path)
            for index, slots, groups in call_slowly(servers, [save] * len(servers)):
                written.add(index)
                for name, own in slots.items():
                    self._slots.setdefault(name, {}).update(own)
                    for number, values in groups[name].items():
                        state.optimizers[name].param_groups[number].update(values)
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
        self._tickets, self._unconfirmed = [], []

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

    def _push(self, result: StepResult) -> None:
        """Sends the gradients. It waits for the replies, unless the next step can do without."""
        client, reader, ahead, held = self._client, self._reader, self._ahead, len(self._tickets)
        depth = 1 + ahead.overlaps  # the steps for which a ticket and rows are to be at hand
        piggyback, coming = None, []
        if not self._bounded:  # a bound holds only for values that are read after the claim
            if held < depth:
                reader.fill(ahead.run + ahead.overlaps)
                piggyback = self._member.claim_call(self._claim(), waits=False)
            coming = reader.batches[:depth]
        if waits := not (ahead.overlaps and held and client.has_rows_for(reader.batches[0])):
            client.forget_rows()
        rows, by_id = self._reducer.rows, None
        if dynamic := self._train_step.dynamic:
            gradients = dynamic.remote_gradients(result.optimize)
            by_id = DynamicPush(self._ticket.step + 1, gradients, list(dynamic.trainers))
        self._in_flight = client.push(self._ticket, result.optimize, rows, piggyback, coming, by_id)
        self._unconfirmed.append(self._ticket.serial)
        if waits:
            self._land()

    def _land(self) -> bool:
        """Waits for the push in flight, if any. False if the worker has been taken for dead."""
        finish, self._in_flight = self._in_flight, None
        if finish is None:
            return True
        if (reply := finish()) is not None:
            self._take(reply)
        if self._client.refused:  # its next claim finds that out
            self._tickets, self._unconfirmed = [], []
        return not (self._client.refused or (reply and reply.evicted))

    def _claim(self, **more: Any) -> Claim:
        """A claim for the batches in hand that have no ticket."""
        reader, held = self._reader, len(self._tickets)
        confirms, self._unconfirmed = self._unconfirmed, []
        batches, end = reader.held(held), reader.end
        if self._leaving is not None and batches:
            batches, end = [], None
        leases = reader.missing_leases(self._ahead.run)
        return Claim(
            reader.epoch, batches, confirms, end=end, leases=leases, holds=held > 0, **more
        )

    def _claim_alone(self, control: ControlFlags) -> None:
        settings = None
        if self._saving:
            values = {"training": self._state.optimizer_state.capture()[1]}
            saved = Snapshot(self._scheduled_step, values=values, path="of the chief")
            settings = pickling.dumps((saved, self._scheduled_epoch))
        returns, self._tickets = self._tickets, []
        claim = self._claim(returns=returns, resumes=settings, **vars(control))
        control.checkpoint = self._saving = False
        self._take(self._worker.servers[0].send(self._member.claim_call(claim, waits=True))())
        if self._tickets:
            self._pull(self._reader.batches[:1])

    def _pull(self, coming: Sequence[LocalBatch] = ()) -> None:
        self._client.check_unedited()
        self._client.pull(coming)

    def _take(self, reply: ClaimReply) -> None:
        self._reply = reply
        if reply.evicted:
            self._join()
            return
        self._tickets += reply.tickets
        self._member.settle(reply.in_doubt)
        if reply.redo is not None:
            self._reader.start(reply.epoch, ShardCursor())
            self._reader.add_leases([reply.redo])
        self._reader.add_leases(reply.leases)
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
            self._client.drop_optimizer_state()
        self._checkpoints_taken = reply.checkpoints_taken
        for _ in range(self._scheduled_step, step if schedules.schedulers else 0):
            schedules.after_step(None)
        for _ in range(self._scheduled_epoch, reply.epoch):
            schedules.after_epoch()
        self._scheduled_step, self._scheduled_epoch = max(self._scheduled_step, step), reply.epoch
        self._state.step, self.epoch = step, reply.epoch


def _may_run_ahead(setup: EngineSetup) -> bool:
    """A hook must see its own step's update, and other inputs may fill one buffer again."""
    is_dataset = isinstance(setup.inputs.source, Pipeline)
    return setup.options.fast_paths and is_dataset and not setup.state.hooks.watch_steps

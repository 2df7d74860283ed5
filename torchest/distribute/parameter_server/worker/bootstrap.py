"""Getting a model onto the servers at the start of a call, or finding it there."""

import uuid
from typing import Any

from torchest.checkpoint.reading import Checkpoint
from torchest.cluster.transport import pickling
from torchest.core.errors import ConfigError
from torchest.distribute.engine import EngineSetup
from torchest.distribute.parameter_server.placement import Placement, place
from torchest.distribute.parameter_server.server.parameter_shard import InitialValues
from torchest.distribute.parameter_server.worker.membership import Worker
from torchest.distribute.parameter_server.worker.parameter_client import initial_values, run_long
from torchest.optim.modes import with_modes
from torchest.state.input_state import InputState, ShardCursor
from torchest.state.model_state import restore_model


def bootstrap(
    worker: Worker, setup: EngineSetup, max_staleness: int | None
) -> tuple[str, Placement]:
    """Returns the job's key and placement. The chief starts the job, unless it is still running."""
    learner, inputs = setup.learner, setup.inputs
    if setup.synchronous_hooks:
        raise ConfigError(
            f"The hook {setup.synchronous_hooks[0]} needs synchronous steps, which parameter "
            "servers do not take. Remove it, or use MirroredStrategy."
        )
    if learner.scaler is not None:
        raise ConfigError('Parameter servers cannot share a loss scale. Use precision="bf16".')
    if modal := with_modes(learner.optimizers.values()):
        raise ConfigError(
            f"The optimizer {type(modal[0]).__name__} swaps the weights for evaluation, which "
            "parameter servers cannot do. Use another optimizer, or MirroredStrategy."
        )
    placement = place(learner.model, learner.optimizers, len(worker.servers))
    input_size = "its own shard" if inputs.sharded else inputs.source.fingerprint()
    signature = {**placement.signature(), "the input": input_size, **setup.job}
    position = _checked_position(worker, setup)
    elsewhere = {key: placed.shape for placed in placement.parameters for key in placed.keys}
    if worker.task.is_chief and not worker.find_job():
        if setup.checkpoint is not None:
            restore_model(learner.model, Checkpoint(setup.checkpoint), elsewhere=elsewhere)
        worker.key = uuid.uuid4().hex
        _send_model(worker, setup, placement)
        state = {k: v for k, v in learner.model.state_dict().items() if k not in elsewhere}
        names = [worker.task.trainer_name(rank) for rank in range(worker.task.world_size)]
        rules = (setup.plan, setup.step, position, names, max_staleness, worker.timeouts)
        worker.servers[0].call(
            "start_job", worker.key, signature, worker.resume, pickling.dumps(state), rules
        )
        return worker.key, placement
    assert worker.key is not None
    state = worker.servers[0].call("admit", worker.key, worker.task.name, signature)
    if worker.task.is_chief and setup.checkpoint is not None:  # it has newer buffers
        restore_model(learner.model, Checkpoint(setup.checkpoint), elsewhere=elsewhere)
    else:
        learner.model.load_state_dict(pickling.loads(state), strict=False)
    return worker.key, placement


def _send_model(worker: Worker, setup: EngineSetup, placement: Placement) -> None:
    def origin(server: int) -> InitialValues:
        if setup.checkpoint is not None:
            return InitialValues(checkpoint=setup.checkpoint)
        return initial_values(setup.learner.model, placement, server)

    servers = range(placement.servers)
    if setup.identity is not None:
        run_long(
            worker.servers, "check_model_dir", [(setup.model_dir, setup.identity)] * len(servers)
        )
    calls: list[Any] = [(worker.key, placement, server, origin(server), True) for server in servers]
    run_long(worker.servers, "hold", calls)


def _checked_position(worker: Worker, setup: EngineSetup) -> InputState:
    inputs, position, shards = setup.inputs, setup.position, worker.task.world_size
    own = inputs.cursor_in(position, worker.task.rank, shards)
    if not inputs.sharded:
        return InputState(position.epoch, False, [inputs.stamped(ShardCursor(own.batch, own.done))])
    cursors = position.cursors if position.is_mid_pass else [ShardCursor() for _ in range(shards)]
    return InputState(position.epoch, True, cursors)

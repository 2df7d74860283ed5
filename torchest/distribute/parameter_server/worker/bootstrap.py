"""Getting a model onto the servers at the start of a call, or finding it there."""

import uuid
from typing import Any

from torchest.checkpoint.reading import Checkpoint
from torchest.cluster.transport import pickling
from torchest.core.errors import ConfigError
from torchest.distribute.engine import EngineInputs
from torchest.distribute.parameter_server.placement import Placement, place
from torchest.distribute.parameter_server.server.parameter_shard import Origin
from torchest.distribute.parameter_server.worker.membership import Worker
from torchest.distribute.parameter_server.worker.parameter_client import first_values, run_long
from torchest.optim.modes import with_modes
from torchest.state.input_state import Place, Position
from torchest.state.model_state import restore_model


def set_up(
    worker: Worker, inputs: EngineInputs, max_staleness: int | None
) -> tuple[str, Placement]:
    """Returns the job's key and placement. The chief starts the job, unless it is still running."""
    learner, feed = inputs.learner, inputs.feed
    if inputs.synchronous_hooks:
        raise ConfigError(
            f"The hook {inputs.synchronous_hooks[0]} needs synchronous steps, which parameter "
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
    input_size = "its own shard" if feed.sharded else feed.source.fingerprint()
    signature = {**placement.signature(), "the input": input_size, **inputs.job}
    position = _checked_position(worker, inputs)
    elsewhere = {key: placed.shape for placed in placement.parameters for key in placed.keys}
    if worker.task.is_chief and not worker.find_job():
        if inputs.checkpoint is not None:
            restore_model(learner.model, Checkpoint(inputs.checkpoint), elsewhere=elsewhere)
        worker.key = uuid.uuid4().hex
        _send_model(worker, inputs, placement)
        state = {k: v for k, v in learner.model.state_dict().items() if k not in elsewhere}
        names = [worker.task.trainer_name(rank) for rank in range(worker.task.world_size)]
        rules = (inputs.plan, inputs.step, position, names, max_staleness, worker.timeouts)
        worker.servers[0].call(
            "start_job", worker.key, signature, worker.opening, pickling.dumps(state), rules
        )
        return worker.key, placement
    assert worker.key is not None
    state = worker.servers[0].call("admit", worker.key, worker.task.name, signature)
    if worker.task.is_chief and inputs.checkpoint is not None:  # it has newer buffers
        restore_model(learner.model, Checkpoint(inputs.checkpoint), elsewhere=elsewhere)
    else:
        learner.model.load_state_dict(pickling.loads(state), strict=False)
    return worker.key, placement


def _send_model(worker: Worker, inputs: EngineInputs, placement: Placement) -> None:
    def origin(server: int) -> Origin:
        if inputs.checkpoint is not None:
            return Origin(checkpoint=inputs.checkpoint)
        return first_values(inputs.learner.model, placement, server)

    servers = range(placement.servers)
    if inputs.identity is not None:
        run_long(
            worker.servers, "check_model_dir", [(inputs.model_dir, inputs.identity)] * len(servers)
        )
    calls: list[Any] = [(worker.key, placement, server, origin(server), True) for server in servers]
    run_long(worker.servers, "hold", calls)


def _checked_position(worker: Worker, inputs: EngineInputs) -> Position:
    feed, position, shards = inputs.feed, inputs.position, worker.task.world_size
    own = feed.place_in(position, worker.task.rank, shards)
    if not feed.sharded:
        return Position(position.epoch, False, [feed.stamped(Place(own.batch, own.done))])
    places = position.places if position.is_mid_pass else [Place() for _ in range(shards)]
    return Position(position.epoch, True, places)

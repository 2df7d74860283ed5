"""Getting a model onto the servers at the start of a call, or finding it there."""

import functools
import uuid

from torchest.checkpoint.reading import Checkpoint
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import Peer, RpcCall, call_of
from torchest.core.errors import ConfigError
from torchest.distribute.engine import EngineSetup
from torchest.distribute.parameter_server.placement import Placement, place
from torchest.distribute.parameter_server.server.dispatcher import Dispatcher
from torchest.distribute.parameter_server.server.dynamic_shard import DynamicStart
from torchest.distribute.parameter_server.server.job_service import JobService, ServedJob
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.parameter_server.server.parameter_shard import InitialValues
from torchest.distribute.parameter_server.service_host import ServiceHost, call_slowly
from torchest.distribute.parameter_server.worker.membership import Worker
from torchest.distribute.parameter_server.worker.parameter_client import initial_values
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.optim.modes import with_modes
from torchest.state.input_state import InputState, ShardCursor
from torchest.state.model_state import restore_model


def bootstrap(
    worker: Worker, setup: EngineSetup, max_staleness: int | None
) -> tuple[str, Placement]:
    """Returns the job's key and placement. The chief starts the job, unless it is still running."""
    state, inputs, task = setup.state, setup.inputs, worker.task
    if setup.synchronous_hooks:
        raise ConfigError(
            f"The hook {setup.synchronous_hooks[0]} needs synchronous steps, which parameter "
            "servers do not take. Remove it, or use MirroredStrategy."
        )
    if state.scaler is not None:
        raise ConfigError('Parameter servers cannot share a loss scale. Use precision="bf16".')
    if state.averages is not None:
        raise ConfigError(
            "ema_decay averages the weights after every step, but parameter servers take their "
            "steps in no fixed order. Remove it, or use MirroredStrategy."
        )
    if modal := with_modes(state.optimizers.values()):
        raise ConfigError(
            f"The optimizer {type(modal[0]).__name__} swaps the weights for evaluation, which "
            "parameter servers cannot do. Use another optimizer, or MirroredStrategy."
        )
    placement = place(state.model, state.optimizers, len(worker.servers))
    input_size = "its own shard" if inputs.sharded else inputs.source.fingerprint()
    signature = {**placement.signature(), "the input": input_size, **setup.signature}
    position = _checked_position(worker, setup)
    elsewhere = {key: placed.shape for placed in placement.parameters for key in placed.keys}
    starts_job = task.is_chief and not worker.find_job()
    if task.is_chief and setup.saved is not None:  # even a running job has older buffers
        restore_model(state.model, Checkpoint(setup.saved.path), elsewhere=elsewhere)
    if starts_job:
        worker.key = uuid.uuid4().hex
        _send_model(worker.servers, worker.key, setup, placement)
        local = {k: v for k, v in state.model.state_dict().items() if k not in elsewhere}
        job = ServedJob(worker.key, signature, worker.resume, pickling.dumps(local))
        names = [task.trainer_name(rank) for rank in range(task.world_size)]
        dispatcher = functools.partial(
            Dispatcher, setup.plan, state.step, position, names, max_staleness, worker.timeouts
        )
        worker.servers[0].call(JobService.start_job, job, dispatcher)
        return worker.key, placement
    assert worker.key is not None
    pickled = worker.servers[0].call(JobService.admit, worker.key, task.name, signature)
    if not task.is_chief or setup.saved is None:
        state.model.load_state_dict(pickling.loads(pickled), strict=False)
    return worker.key, placement


def _send_model(servers: list[Peer], key: str, setup: EngineSetup, placement: Placement) -> None:
    specs = {name: link.table.spec for name, link in dynamic_tables(setup.state.model).items()}

    def load_shard(server: int) -> RpcCall[None]:
        if setup.saved is not None:
            first = InitialValues(checkpoint=setup.saved.path)
        else:
            first = initial_values(setup.state.model, placement, server)
        first.fast_paths = setup.options.fast_paths
        first.dynamic = DynamicStart(specs, setup.state.step, setup.options.max_table_bytes)
        return call_of(ParameterService.load_shard, key, placement, server, first)

    if setup.model_dir_id is not None:
        check = call_of(ServiceHost.check_model_dir, setup.model_dir, setup.model_dir_id)
        call_slowly(servers, [check] * len(servers))
    call_slowly(servers, [call_of(ServiceHost.reset)] * len(servers))
    call_slowly(servers, map(load_shard, range(len(servers))))


def _checked_position(worker: Worker, setup: EngineSetup) -> InputState:
    inputs, position, shards = setup.inputs, setup.state.input, worker.task.world_size
    own = inputs.cursor_in(position, worker.task.rank, shards)
    if not inputs.sharded:
        own = ShardCursor(own.batch, own.done, own.state if inputs.is_global_stream else None)
        return InputState(position.epoch, False, [inputs.stamped(own)])
    cursors = position.cursors if position.is_mid_pass else [ShardCursor() for _ in range(shards)]
    return InputState(position.epoch, True, cursors)

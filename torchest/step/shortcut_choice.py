"""Which shortcuts a job's steps may take. Nothing is timed: a resumed job must choose alike."""

from torch import nn

from torchest.core.logs import warn_once
from torchest.core.model_fn import ModelFnModule
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.nn.embedding import sparse_tables
from torchest.state.train_state import TrainState
from torchest.step.compiled.backends import CudaGraphs, WholeStep
from torchest.step.compiled.cuda_graph import Cuda
from torchest.step.compiled.traced_step import GuardedStep, ReadyMadeStep
from torchest.step.reducer import Reducer
from torchest.step.shortcut import ReadyMadeModelFn, Shortcut
from torchest.step.step_options import StepOptions

_SMALL_MODEL = 2**22  # dense parameters. A larger model's time goes to its kernels.


def choose_shortcuts(
    state: TrainState, module: ModelFnModule, options: StepOptions, reducer: Reducer
) -> list[Shortcut]:
    """The shortcuts to try on each step, in order."""
    if options.cuda_graphs:
        if (obstacle := _obstacle_to_replay(state, module, options, reducer)) is None:
            return [GuardedStep(module, CudaGraphs(options.compile))]
        warn_once(__name__, f"{CudaGraphs.usual}, because {obstacle}.")
    if not options.fast_paths or module.device.type != "cpu" or state.scaler is not None:
        return []
    if dynamic_tables(state.model):
        return []
    found: list[Shortcut | None] = []
    model, model_fn, read_rows = module.model, module.model_fn.fn, reducer.row_reader()
    ready_made = model_fn if isinstance(model_fn, ReadyMadeModelFn) else None
    if options.compile and _is_alone(options, reducer) and _is_small(state):
        optimizers = list(state.optimizers.values()) if options.may_update_early else None
        backend = WholeStep(optimizers, options.clip_grad_norm)
        if ready_made and (as_tensors := ready_made.as_tensors(model)):
            found.append(ReadyMadeStep(module, backend, as_tensors))
        else:
            found.append(GuardedStep(module, backend))
    if ready_made and read_rows and module.precision == "fp32":
        found.append(ready_made.by_hand(model, read_rows))
    return [shortcut for shortcut in found if shortcut is not None]


def _is_alone(options: StepOptions, reducer: Reducer) -> bool:
    return reducer.is_local and options.micro_batch_size is None


def _is_small(state: TrainState) -> bool:
    tables = {id(table.weight) for table in sparse_tables(state.model).values()}
    dense = [p for p in state.model.parameters() if id(p) not in tables]
    return (
        not any(map(nn.parameter.is_lazy, dense)) and sum(p.numel() for p in dense) <= _SMALL_MODEL
    )


def _obstacle_to_replay(
    state: TrainState, module: ModelFnModule, options: StepOptions, reducer: Reducer
) -> str | None:
    obstacles = {
        "the model is not on a GPU": module.device.type != Cuda.device_type,
        "fast_paths is off": not options.fast_paths,
        "micro_batch_size is set": options.micro_batch_size is not None,
        "fp16 scales the loss, which bf16 does not": state.scaler is not None,
        "a table has sparse gradients, whose size varies": bool(sparse_tables(state.model)),
        "compile is set too, and the job has several tasks": options.compile
        and not reducer.is_local,
    }
    return next((text for text, applies in obstacles.items() if applies), None)

"""`ShardedEngine`: synchronous steps, and checkpoints of which each replica writes its own rows."""

import dataclasses
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchest.checkpoint.layout import MODEL, OPTIMIZER, Index, checkpoint_path
from torchest.checkpoint.shared_tensors import SharedTensors
from torchest.checkpoint.snapshot import Snapshot
from torchest.checkpoint.writing import Shard, write_section
from torchest.core import files
from torchest.core.errors import ConfigError, ModelFnError
from torchest.core.shards import is_sharded, local, own_rows
from torchest.distribute.engine import ControlFlags, EngineSetup
from torchest.distribute.fully_sharded.sharded_module import ShardedModule
from torchest.distribute.fully_sharded.sharded_reducer import ShardedReducer
from torchest.distribute.replica import Replica
from torchest.distribute.synchronous_engine import SynchronousEngine
from torchest.state.finite_check import FiniteCheck
from torchest.state.model_state import watch_frozen
from torchest.state.optimizer_state import tensors_in
from torchest.step.local_batch import LocalBatch
from torchest.step.train_step import StepResult


class ShardedEngine(SynchronousEngine):
    """Training waits while the rows are written, since a copy of them would double their memory."""

    def __init__(self, replica: Replica, setup: EngineSetup, module: ShardedModule) -> None:
        options = setup.options._replace(fast_paths=False)  # they work on plain tensors
        reducer = ShardedReducer(module, list(setup.state.optimizers))
        super().__init__(replica, dataclasses.replace(setup, options=options), reducer)
        self._model_dir, self._shared = setup.model_dir, SharedTensors(setup.model_dir)
        self._is_to_watch = setup.options.fast_paths
        self._finite = FiniteCheck.of(module.model)
        self._weights = {k: v for k, v in module.model.named_parameters() if is_sharded(v)}
        self._weight_data, self._gradient_data = _DataWatch(self._weights), _DataWatch({})

    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        self._gradient_data = _DataWatch({})  # it would keep the last gradients alive
        self._check_unreplaced()
        result = super().compute(batch, control)
        found = {f"{k}.grad": v.grad for k, v in self._weights.items() if v.grad is not None}
        self._gradient_data = _DataWatch(found)
        return result

    def apply(self, result: StepResult) -> None:
        from torch.distributed.tensor.experimental import implicit_replication

        if self._is_to_watch:  # only now, since FSDP's first forward would end the watch
            self._is_to_watch = False
            watch_frozen(self._state.model, self._state.optimizers.values(), sharded=True)
        try:
            with implicit_replication():  # one kernel may get both sharded and whole parameters
                super().apply(result)
        except (RuntimeError, AssertionError) as error:
            if not _lacks_sharding_rule(error):
                raise
            raise _unsuitable(self._state.optimizers.values()) from error
        self._gradient_data.check()

    def check(self) -> None:
        super().check()
        self._weight_data.check()
        for optimizer in self._state.optimizers.values():
            for weight, slots in optimizer.state.items():
                if is_sharded(weight) and not all(_fits(weight, slot) for slot in slots.values()):
                    raise _unsuitable([optimizer])

    def snapshot(self, tensors: bool = True) -> Snapshot:
        snapshot = super().snapshot(tensors)
        everything = snapshot.sections.items()
        own = {name: {k: v for k, v in all.items() if is_sharded(v)} for name, all in everything}
        snapshot.sections = {
            name: {k: v for k, v in all.items() if k not in own[name]} for name, all in everything
        }
        for index in self._group.all_gather(self._write(snapshot, own)) if tensors else ():
            snapshot.written.add(index)
        return snapshot

    def _check_unreplaced(self) -> None:
        """FSDP's next forward would put the old parameter back."""
        now = dict(self._state.model.named_parameters())
        for name, weight in self._weights.items():
            if now.get(name) is not weight:
                raise ModelFnError(
                    f"A hook has replaced or removed {name}, which is sharded. Change its values "
                    "in place, as with copy_, or make the change in the model factory."
                )

    def _write(self, snapshot: Snapshot, own: dict[str, dict[str, torch.Tensor]]) -> Index:
        slots = {key: local(slot) for key, slot in own[OPTIMIZER].items()}
        trained = {key: weight for key, weight in own[MODEL].items() if key not in snapshot.frozen}
        self._finite(snapshot.step, trained, slots)
        index, path = Index(), checkpoint_path(self._model_dir, snapshot.step)
        for section, tensors in own.items():
            rows = {k: Shard(local(v), own_rows(v).start, len(v)) for k, v in tensors.items()}
            frozen = {k: rows.pop(k) for k in tensors if section == MODEL and k in snapshot.frozen}
            if frozen:
                index.add(self._shared.write(frozen))
                if self._shared.has_written:
                    self._finite(snapshot.step, {key: tensors[key] for key in frozen}, {})
            index.add(write_section(path, section, rows))
        files.sync_folder(path)
        return index


class _DataWatch:
    """Refuses `tensor.data = ...`, which torch accepts for a sharded tensor and then ignores."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._seen = {
            name: (tensor, tensor.untyped_storage(), local(tensor).untyped_storage())
            for name, tensor in tensors.items()
        }

    def check(self) -> None:
        for name, (tensor, outer, rows) in self._seen.items():
            if tensor.untyped_storage() is not outer and local(tensor).untyped_storage() is rows:
                raise ModelFnError(
                    f"A hook or an optimizer assigns to {name}.data, which does not change a "
                    f"sharded tensor. Change it in place, as with {name}.data.copy_(...)."
                )


def _lacks_sharding_rule(error: Exception) -> bool:
    """Whether torch cannot do an operation on shards. It says so in several ways."""
    if isinstance(error, AssertionError):
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return frame.f_globals["__name__"].startswith("torch.distributed.tensor")
    return any(word in str(error).lower() for word in ("sharding", "dtensor"))


def _unsuitable(optimizers: Iterable[torch.optim.Optimizer]) -> ConfigError:
    return ConfigError(
        f"{' or '.join(type(own).__name__ for own in optimizers)} cannot work on a part of each "
        "weight's rows. Use an optimizer such as AdamW, or MirroredStrategy."
    )


def _fits(weight: Any, slot: Any) -> bool:
    if is_sharded(slot):
        return bool((slot.shape, slot.placements) == (weight.shape, weight.placements))
    return not slot.ndim if torch.is_tensor(slot) else not any(map(is_sharded, tensors_in(slot)))

"""`TrainState`: everything that a checkpoint holds."""

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

from torchest.checkpoint.layout import AVERAGE, MODEL, OPTIMIZER
from torchest.checkpoint.snapshot import SavedState, Snapshot
from torchest.cluster.collectives.group import Group
from torchest.core import nest
from torchest.core.checksums import batch_checksum, tensor_checksums
from torchest.nn.descriptions import COLUMNS, column_rows
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables, fixed_state
from torchest.optim.lr_schedulers import LRSchedulers
from torchest.optim.modes import evaluation_weights, with_modes
from torchest.state.averages import Averages
from torchest.state.call_state import CallState
from torchest.state.hook_state import HookState
from torchest.state.input_state import InputState
from torchest.state.model_flags import ModelFlags
from torchest.state.model_state import capture_model, frozen_keys, restore_model, warn_of_casts
from torchest.state.optimizer_state import OptimizerState
from torchest.state.saved_tables import SavedTables


@dataclass
class TrainState:
    """One replica's training state. Make it from objects that the factories have just built.

    It has no random state, because each step's is derived from the seed and the step. It holds no
    connection either, so it can outlive a process group.

    Attributes:
        model: The user's module.
        optimizers: Its optimizers, by name.
        lr_schedulers: Their learning-rate schedulers.
        call: The call of `train`.
        scaler: Scales the loss under fp16.
        averages: The moving averages of the weights, if `ema_decay` is set.
        hooks: The hooks that have a state.
        step: The global step: the number of steps that are complete.
        input: The position in the input. The engine updates it before each `state_dict`.
        flags: Which parameters are frozen, and which modules are in eval mode.
        optimizer_state: Saves and restores the optimizers, the schedulers and the scaler.
        tables: Saves and restores the dynamic tables.
    """

    model: nn.Module
    optimizers: dict[str, Optimizer]
    lr_schedulers: LRSchedulers
    call: CallState
    scaler: torch.amp.GradScaler | None = None
    averages: Averages | None = None
    hooks: HookState = field(default_factory=HookState)
    step: int = 0
    input: InputState = field(default_factory=InputState)
    flags: ModelFlags = field(init=False)
    optimizer_state: OptimizerState = field(init=False)
    tables: SavedTables = field(init=False)

    def __post_init__(self) -> None:
        for optimizer in with_modes(self.optimizers.values()):
            optimizer.train()
        self.flags, self.tables = ModelFlags(self.model), SavedTables.of(self.model)
        self.optimizer_state = OptimizerState(
            self.model, self.optimizers, self.lr_schedulers, self.scaler
        )

    def state_dict(self, group: Group) -> Snapshot:
        """The state, with its live tensors. All of `group` call this; rank 0 gets the whole."""
        with evaluation_weights(self.optimizers.values()):
            weights, model = capture_model(self.model, group)
            if with_modes(self.optimizers.values()):
                weights = copy.deepcopy(weights)
        slots, training = self.optimizer_state.capture()
        values = {
            "model": model,
            "training": training,
            "input": self.input.to_state(),
            "call": self.call.to_state(),
            "hooks": self.hooks.state_dict(group),
            "flags": self.flags.state_dict(),
            COLUMNS: column_rows(self.model),
        }
        sections = {MODEL: weights, OPTIMIZER: slots, **self.tables.sections()}
        if self.averages is not None:
            sections[AVERAGE] = self.averages.state_dict()
        frozen = frozen_keys(self.model, self.optimizers.values())
        write_rows = self.tables.write if self.tables else None
        return Snapshot(self.step, sections, values, frozen=frozen, write_rows=write_rows)

    def evaluation_weights(self) -> AbstractContextManager[None]:
        """Gives the model the weights that are to be evaluated, for the length of the block."""
        if self.averages is not None:
            return self.averages.swapped_in()
        return evaluation_weights(self.optimizers.values())

    def load_state_dict(
        self, saved: SavedState, group: Group, *, tensors: bool = True, hooks: bool = True
    ) -> None:
        """Restores a checkpoint, or what `state_dict` returned. This is not a collective.

        Args:
            saved: It may be of an earlier step than this state has reached.
            group: Tells this replica which of the saved replicas' own states is its own.
            tensors: If False, the weights and the optimizers' slots are not loaded.
            hooks: If False, neither are the hooks, nor the flags that they have changed.
        """
        if tensors:
            restore_model(self.model, saved, group, tables=self.tables)
            if group.rank == 0:
                warn_of_casts(self.model, saved)
            if self.averages is not None:
                self.averages.load_state_dict(saved)
        self.optimizer_state.restore(saved, slots=tensors)
        self.step = saved.step
        self.input = InputState.from_state(saved.state("input"))
        self.call = CallState.from_state(saved.state("call"))
        if hooks:
            self.flags.load_state_dict(saved.state("flags") or {})
            self.hooks.load_state_dict(saved.state("hooks"), group)

    def checksums(self) -> dict[str, int]:
        """A checksum of each part that no all-reduce keeps equal on all replicas, by its name."""
        own = fixed_state(self.model, keep_vars=True)
        tensors = {k: v for k, v in own.items() if torch.is_tensor(v) and not v.requires_grad}
        found = {repr(name): hash(sums) for name, sums in tensor_checksums(tensors).items()}
        found |= {repr(k): batch_checksum(v) for k, v in own.items() if not torch.is_tensor(v)}
        hooks = self.hooks.checksums().items()
        return found | {f"the state of the hook {key.removesuffix('#1')}": n for key, n in hooks}

    def tensors(self) -> dict[str, torch.Tensor]:
        """All tensors of the model and of the optimizers. A count stands for a dynamic table."""
        found = dict(fixed_state(self.model))
        found |= {k: torch.tensor(own.table.loads) for k, own in dynamic_tables(self.model).items()}
        for name, optimizer in self.optimizers.items():
            found.update(nest.named_leaves(optimizer.state_dict()["state"], name))
        return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}

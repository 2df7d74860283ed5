"""Sharding a model with FSDP2, and running `model_fn` on it."""

import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core import nest, progress
from torchest.core.edit_watch import EditWatch
from torchest.core.errors import ConfigError, ModelFnError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.model_fn import FETCHED, ModelFnModule, refuse_gradient_hooks
from torchest.core.shards import is_sharded
from torchest.core.torch_internals import release_mesh, uncompiled
from torchest.distribute.fully_sharded.memory_collectives import use_shared_memory
from torchest.distribute.fully_sharded.unit_gates import UnitGates
from torchest.distribute.fully_sharded.units import replicated
from torchest.distribute.mirrored.replicated import check_same_model
from torchest.distribute.replica import Replica
from torchest.nn.meta_init import Blueprint
from torchest.step.gradients import zeros_in_place_of

_DISGUISE = "_torchest_disguise"
_USED_OUTSIDE = (
    "model_fn uses a unit's weights outside that unit's forward, where each replica has only some "
    "of their rows. Leave that module out of shard_modules. For a penalty on all weights, use the "
    "optimizer's weight_decay, or shard_modules=[]."
)


def shard_units(blueprint: Blueprint, units: list[nn.Module], replica: Replica) -> nn.Module:
    """Gives each unit its values and shards it, before the next one has any."""
    model, group, device = blueprint.model, replica.group, replica.device
    check_same_model(model, group)
    whole = replicated(model)
    for name, parameter in model.named_parameters():
        if parameter not in whole:
            refuse_gradient_hooks(parameter, name, "a sharded weight")
    for module in (*units, model):
        own = [t for t in (*module.parameters(), *module.buffers()) if not is_sharded(t)]
        blueprint.fill(own)
        module.to(device)
        for tensor in own:
            if not (tensor.is_sparse or tensor.is_contiguous()):  # FSDP refuses channels_last
                tensor.data = tensor.data.contiguous()
        group.broadcast_(
            [parameter for parameter in module.parameters() if not is_sharded(parameter)]
        )
        if module is not model:
            # FSDP's forward hook comes between these two, and the user's hooks outside them.
            disguise = vars(module)[_DISGUISE] = _Disguise()
            module.register_forward_hook(uncompiled(disguise.put_on))
            _shard(module, replica)
            module.register_forward_hook(uncompiled(disguise.take_off))
        progress.tick()
    return model


def _shard(module: nn.Module, replica: Replica) -> None:
    from torch.distributed.fsdp import FSDPModule, fully_shard  # it takes a second to import

    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        raise ConfigError(f"FullyShardedStrategy needs torch 2.13, not {torch.__version__}.")
    group = replica.group
    assert isinstance(group, ProcessGroup)
    unit = fully_shard(module, mesh=_mesh_of(group, replica), ignored_params=replicated(module))
    unit.set_gradient_divide_factor(1.0)  # each replica has scaled its loss already
    unit.set_force_sum_reduction_for_comms(True)
    unit.set_reduce_scatter_unused_params(True, recurse=False)
    if replica.device.type == "cpu":
        use_shared_memory(unit, group)


def _mesh_of(group: ProcessGroup, replica: Replica) -> DeviceMesh:
    if group.mesh is None:
        # torch caches by equal meshes, and an earlier group's must not be taken for this one's.
        name = f"replicas_{uuid.uuid4().hex}"
        group.mesh = DeviceMesh.from_group(
            group.handle, replica.device.type, mesh_dim_names=(name,)
        )
        replica.on_exit.callback(release_mesh, group.mesh)
    return group.mesh


class _Root(nn.Module):
    """The outermost unit is all of `model_fn`, which may call any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, call: Callable[[], EstimatorSpec], join: Callable[[Any], Any]
    ) -> tuple[Any, EstimatorSpec]:
        spec = call()
        return join(spec.loss), spec  # FSDP starts its backward from the tensors that it can see


class _Disguise:
    """Shows FSDP a unit's gate in place of its outputs, whenever `gate` gives one."""

    def __init__(self) -> None:
        self.gate: Callable[[Any], torch.Tensor | None] = lambda outputs: None
        self._hidden: list[Any] = []

    def put_on(self, unit: nn.Module, inputs: Any, outputs: Any) -> torch.Tensor | None:
        gate = self.gate(outputs)
        self._hidden = [] if gate is None else [outputs]
        return gate

    def take_off(self, *_: Any) -> Any:
        return self._hidden.pop() if self._hidden else None


class _EditCheck(EditWatch):
    """Refuses a forward pass that changes or keeps gathered weights, which are a passing copy."""

    def __init__(self, unit: str) -> None:
        super().__init__(first=2)
        self._unit = unit

    def end(self, outputs: list[torch.Tensor]) -> None:
        memory = {weight.untyped_storage().data_ptr() for weight in self.tensors} - {0}
        if any(not x.is_sparse and x.untyped_storage().data_ptr() in memory for x in outputs):
            raise ModelFnError(
                f"The unit {self._unit} returns a view of its weights, which are freed when it has "
                "run. Return a clone, or leave that module out of shard_modules."
            )
        if self.has_changed():
            raise ModelFnError(
                f"{self._unit} changes weights in its forward pass, as an Embedding with max_norm "
                "does, and sharded replicas would lose that. Make the change in a hook."
            )


class ShardedModule(ModelFnModule):
    """Runs `model_fn` on a model whose units are sharded, and shards the rest of it.

    Attributes:
        used: The ids of the parameters that this replica's rows have given a gradient.
        discards: While it is set, every gradient that is computed here is replaced by zeros.
        counts: Whether those gradients count for `used`.
        counts_all: Whether a parameter counts even if backward reaches it without a gradient.
    """

    def __init__(self, plain: ModelFnModule, replica: Replica) -> None:
        vars(self).update(vars(plain))
        self.group = replica.group
        self.used: set[int] = set()
        self.discards, self.counts, self._is_in_model_fn = False, True, False
        self.counts_all = False
        self._gates = UnitGates(replica.device)
        units = {m: repr(path) for path, m in self.model.named_modules() if hasattr(m, "unshard")}
        root = vars(self)["_root"] = _Root(self.model)
        _shard(root, replica)
        for unit, name in {**units, root: "model_fn"}.items():
            places = list(_own_parameters(unit, units))
            announce, edits = functools.partial(self._before_unit, name), _EditCheck(name)
            unit.register_forward_pre_hook(uncompiled(announce), prepend=True)
            unit.register_forward_pre_hook(
                uncompiled(functools.partial(self._watch, places, edits))
            )
            after = functools.partial(self._after_unit, name, edits)
            unit.register_forward_hook(uncompiled(after), prepend=True)
            if unit is not root:
                unit.register_forward_pre_hook(uncompiled(self._begin_call), prepend=True)
                vars(unit)[_DISGUISE].gate = functools.partial(self._end_call, name)

    def forward(
        self, features: Any, labels: Any, mode: ModeKeys, global_step: int
    ) -> EstimatorSpec:
        call = functools.partial(ModelFnModule.forward, self, features, labels, mode, global_step)
        root: Any = self._root
        self._is_in_model_fn = True
        try:
            loss, spec = root(call, uncompiled(self._gates.join))
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise ModelFnError(_USED_OUTSIDE) from error
            raise
        finally:
            self._is_in_model_fn = False
            self._gates.clear()
        if is_sharded(loss):
            raise ModelFnError(_USED_OUTSIDE)
        if loss is None or not loss.requires_grad:
            root.reshard()
        spec.loss = loss
        return spec

    def agree(self, place: str, value: Any = None) -> list[Any]:
        """Every replica's `value`. It raises unless all have come to the same `place`.

        FSDP itself would gather one unit's rows into another's weights, or wait for ever.
        """
        everyone = self.group.all_gather((place, value))
        places = [own[0] if type(own) is tuple else "another collective" for own in everyone]
        if other := next((rank for rank, own in enumerate(places) if own != places[0]), 0):
            raise ModelFnError(
                f"Rank 0 has come to {places[0]}, but rank {other} to {places[other]}. Sharded "
                "replicas must run the same units in the same order, whatever their rows are. In "
                "shard_modules, name the module around those that depend on the data, not them."
            )
        return [value for _, value in everyone]

    def _before_unit(self, name: str, *_: Any) -> None:
        self.agree(name)

    def _begin_call(self, *_: Any) -> None:
        if self._is_in_model_fn:
            self._gates.begin()

    def _end_call(self, name: str, outputs: Any) -> torch.Tensor | None:
        if not self._is_in_model_fn:
            return None
        gate = self._gates.end(name, can_open=outputs is not None)  # no hook could put None back
        if gate is not None and gate.requires_grad:
            gate.register_hook(functools.partial(self._before_backward, name))
        return gate

    def _before_backward(self, name: str, *_: Any) -> None:
        self.agree(f"the backward pass of {name}")

    def _refuse_inner_gradient(self, name: str, *_: Any) -> None:
        if self._is_in_model_fn:  # FSDP would free weights that the real backward pass still needs
            raise ModelFnError(
                f"model_fn takes a gradient through the unit {name}, as a gradient penalty does, "
                "which sharded units cannot do. Leave it out of shard_modules, or give that as []."
            )

    def _watch(
        self, places: list[tuple[nn.Module, str, nn.Parameter]], edits: _EditCheck, *_: Any
    ) -> None:
        """Hooks the gathered parameters, which are other objects than the sharded ones."""
        edits.begin([getattr(owner, name) for owner, name, own in places if is_sharded(own)])
        for owner, name, parameter in places:
            if (gathered := getattr(owner, name)) is not parameter:
                refuse_gradient_hooks(
                    parameter, f"{type(owner).__name__}.{name}", "a sharded weight"
                )
            gathered.requires_grad_(parameter.requires_grad)
            if gathered.requires_grad and not hasattr(gathered, FETCHED):
                setattr(gathered, FETCHED, True)
                gathered.register_hook(functools.partial(self._on_gradient, id(parameter)))

    def _on_gradient(self, key: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if self.counts_all or (gradient is not None and self.counts):
            self.used.add(key)
        return zeros_in_place_of(gradient) if gradient is not None and self.discards else None

    def _after_unit(
        self, name: str, edits: _EditCheck, unit: nn.Module, inputs: Any, outputs: Any
    ) -> None:
        edits.end([] if unit is self._root else _tensors(outputs))
        if unit is self._root:
            self.agree("the end of model_fn")
        elif tensors := [t for t in _tensors(outputs) if t.requires_grad]:
            hook = self._refuse_inner_gradient if self._is_in_model_fn else self._before_backward
            announce = functools.partial(hook, name)
            torch.autograd.graph.register_multi_grad_hook(tensors, announce, mode="any")


def _own_parameters(module: nn.Module, units: Any) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    yield from ((module, name, p) for name, p in module.named_parameters(recurse=False))
    for child in module.children():
        if child not in units:
            yield from _own_parameters(child, units)


def _tensors(outputs: Any) -> list[torch.Tensor]:
    leaves = nest.leaves(tuple(outputs) if isinstance(outputs, list) else outputs)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

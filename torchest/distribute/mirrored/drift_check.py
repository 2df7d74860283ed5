"""Noticing that the replicas no longer hold the same parameters."""

from torch import nn

from torchest.cluster.collectives.group import Group
from torchest.core.checksums import tensor_checksums
from torchest.core.errors import ModelFnError, listing
from torchest.core.shards import is_sharded


class DriftCheck:
    """Compares the parameters of `model` over `group`. They must be equal when it is made."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group
        self._first = self._checksums()

    def __call__(self, step: int) -> None:
        """Raises on every replica if any has drifted. All call it together."""
        chiefs, *others = self._group.all_gather(self._checksums())
        # What changes on the chief alone, such as an average that its hook keeps, harms no one.
        drifted = [
            name
            for name in chiefs
            if any(own.get(name) not in (chiefs[name], self._first.get(name)) for own in others)
        ]
        if drifted:
            layers = dict.fromkeys(self._describe(name.rpartition(".")[0]) for name in drifted)
            raise ModelFnError(
                f"By step {step} the replicas hold different values of {listing(drifted, 3)}, so "
                f"that step was not saved. Either {listing(layers, 3)} changes its own parameters "
                "in forward, as an Embedding with max_norm does, or a hook or the optimizer "
                "changes them differently on each replica. Make the change in a hook that runs on "
                "all workers and draws no random numbers, or train on one replica."
            )

    def _describe(self, layer: str) -> str:
        kind = type(self._model.get_submodule(layer)).__name__
        return f"the layer {layer!r} ({kind})" if layer else f"the model ({kind})"

    def _checksums(self) -> dict[str, tuple[int, int]]:
        return tensor_checksums(
            {k: p for k, p in self._model.named_parameters() if not is_sharded(p)}
        )

"""Training a ready-made model without autograd, which costs more than its arithmetic."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from torchest.canned.head import Head
from torchest.canned.manual_layers import ManualDNN, ManualLinearModel
from torchest.canned.networks import DNN, SumOfLogits
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.phases import phase
from torchest.core.torch_internals import watch_modules
from torchest.feature_column import DenseFeatures, LinearModel
from torchest.nn.embedding import EmbeddingBag
from torchest.nn.row_access import ReadRows
from torchest.step.shortcut import Shortcut

_PARTS: dict[type, Any] = {LinearModel: ManualLinearModel, DNN: ManualDNN}
_KNOWN = (
    *_PARTS,
    SumOfLogits,
    nn.ModuleDict,
    nn.ModuleList,
    DenseFeatures,
    EmbeddingBag,
    nn.Linear,
)
_RELUS = (F.relu, torch.relu)


class ManualBackward(Shortcut):
    """Takes the steps that run on one thread, while no hook has touched the model's layers."""

    def __init__(self, model: SumOfLogits, head: Head, read_rows: ReadRows) -> None:
        self._parts = [_PARTS[type(part)](part, read_rows) for part in model.values()]
        self._networks = [part for part in model.values() if isinstance(part, DNN)]
        self._head, self._is_as_built = head, watch_modules(model)
        self._reduction = "sum" if head.loss_reduction == "sum" else "mean"

    @staticmethod
    def covers(model: nn.Module, head: Head) -> bool:
        """Whether all that `model` and `head` compute is written out here."""
        modules = list(model.modules())
        return (
            head.features_read() is not None  # it runs none of the user's code
            and all(type(module) in _KNOWN for module in modules)
            and all(parameter.dtype is torch.float32 for parameter in model.parameters())
            and all(
                parameter.requires_grad or isinstance(module, EmbeddingBag)
                for module in modules
                for parameter in module.parameters(recurse=False)
            )
        )

    def run(self, features: Any, labels: Any, step: int) -> EstimatorSpec | None:
        if labels is None or torch.get_num_threads() > 1 or not self._is_as_built():
            return None
        if any(network.activation not in _RELUS for network in self._networks):
            return None
        with np.errstate(all="ignore"):  # the loop reports a loss that is not finite
            with phase("forward"):
                passes = [part(features) for part in self._parts]
                logits = torch.from_numpy(sum([own for own, _ in passes[1:]], passes[0][0]))
                loss, gradient = self._head._loss_and_gradient(labels, logits, features)  # noqa: SLF001
            with phase("backward"):
                for _, backward in passes:
                    backward(gradient)
        return EstimatorSpec(ModeKeys.TRAIN, loss=loss, loss_reduction=self._reduction)

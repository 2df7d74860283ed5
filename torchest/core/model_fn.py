"""The one module that calls a `model_fn`. DDP, `torch.compile` and `torch.export` wrap it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torchest.core.callables import UserFn
from torchest.core.errors import ConfigError, ModelFnError, listing
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.torch_internals import gradient_hooks

AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
FETCHED = "_torchest_fetched"  # marks a leaf tensor whose gradient goes to another process
_ARGUMENTS = ("features", "labels", "mode", "params", "config", "model", "global_step")


def read_model_fn(model_fn: Callable[..., EstimatorSpec]) -> UserFn:
    """Checks the signature of `model_fn`."""
    fn = UserFn(model_fn, "model_fn", _ARGUMENTS, for_kwargs=_ARGUMENTS, strict=True)
    if "features" not in fn.names:
        raise ConfigError(
            "model_fn must take an argument named 'features', as in "
            "def model_fn(features, labels, mode, model)."
        )
    return fn


class ModelFnModule(nn.Module):
    """A user's model together with the `model_fn` that runs it."""

    def __init__(
        self,
        model: nn.Module,
        model_fn: UserFn,
        params: Any,
        config: Any,
        device: torch.device,
        precision: str = "fp32",
    ) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.model_fn, self.precision = model_fn, precision
        self._fixed = {"model": model, "params": params, "config": config}
        self._autocast_dtype = AUTOCAST_DTYPES[precision]

    def with_model_fn(self, model_fn: Callable[..., EstimatorSpec]) -> "ModelFnModule":
        """The same model, in the same mode, run by another function."""
        settings = self._fixed["params"], self._fixed["config"], self.device, self.precision
        return ModelFnModule(self.model, read_model_fn(model_fn), *settings)

    def forward(
        self, features: Any, labels: Any, mode: ModeKeys, global_step: int
    ) -> EstimatorSpec:
        given = {"features": features, "labels": labels, "mode": mode, "global_step": global_step}
        if self._autocast_dtype is None:
            spec = self.model_fn(**given, **self._fixed)
        else:
            with torch.autocast(self.device.type, self._autocast_dtype):
                spec = self.model_fn(**given, **self._fixed)
        if not isinstance(spec, EstimatorSpec):
            raise ModelFnError(
                f"model_fn must return an EstimatorSpec, but in mode {mode.name} it returned "
                f"{'None' if spec is None else 'a ' + type(spec).__name__}. "
                "Return te.EstimatorSpec(mode, loss=..., predictions=...)."
            )
        if spec.mode is not mode:
            raise ModelFnError(
                f"model_fn was called in mode {mode.name}, but returned a spec for "
                f"{spec.mode.name}. Pass on its `mode` argument: te.EstimatorSpec(mode, ...)."
            )
        return spec


def graph_nodes(loss: torch.Tensor) -> Iterator[Any]:
    """Each node of the autograd graph behind `loss`."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def check_ownership(loss: torch.Tensor, model: nn.Module, rows: int) -> None:
    """Refuses a loss that depends on trainable tensors which would never be trained or saved."""
    owned = {id(parameter) for parameter in model.parameters()}
    strays = []
    for node in graph_nodes(loss):
        leaf = getattr(node, "variable", None)
        if leaf is None or id(leaf) in owned or getattr(leaf, FETCHED, False):
            continue
        # An input that asks for a gradient, as in a gradient penalty, is not a weight.
        if isinstance(leaf, nn.Parameter) or leaf.shape[:1] != (rows,):
            strays.append(list(leaf.shape))
    if strays:
        raise ModelFnError(
            f"The loss depends on trainable tensors that the model does not own (shapes "
            f"{listing(strays)}), so they would be neither trained nor saved. model_fn runs once "
            "per batch: build layers in the model factory, Estimator(model=...), and use them "
            "through model_fn's `model` argument. Freeze a fixed one with requires_grad_(False)."
        )


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    """Whether the user has hooked `weight`. One that is marked as `FETCHED` has a hook of ours."""
    return bool(gradient_hooks(weight)) and not hasattr(weight, FETCHED)


def refuse_gradient_hooks(weight: torch.Tensor, name: str, kind: str) -> None:
    """For a `weight` that backward never reaches, because `model_fn` computes with a copy."""
    if has_gradient_hooks(weight):
        raise ModelFnError(
            f"{name} has a gradient hook, which would never run on {kind}. Change the gradient in "
            "the before_update method of a te.Hook instead."
        )


def disable_nested_tensors(model: nn.Module) -> None:
    """Makes each `nn.TransformerEncoder` compute padded positions as it does in training.

    In inference torch would skip them and return zeros there, which a trace cannot reproduce.
    """
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False

"""Warnings for models and losses whose result depends on how a batch is split.

They are cheap, and they know the common causes. `torchest verify` finds the others by experiment.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchest.cluster.collectives.group import Group
from torchest.core import nest
from torchest.core.checksums import tensor_checksums
from torchest.core.errors import listing
from torchest.core.estimator_spec import EstimatorSpec
from torchest.core.model_fn import graph_nodes, has_gradient_hooks
from torchest.core.torch_internals import saved_by
from torchest.nn.batch_statistics import SYNCHRONIZED, uses_batch_statistics
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.step.local_batch import LocalBatch

logger = logging.getLogger(__name__)

_IGNORED_LABEL = -100  # torch's default ignore_index
_MEAN, _SUM = 1, 2  # how torch numbers a loss's reductions
_DEPENDS = "so the result depends on the number of replicas and on micro_batch_size"


class SplitChecks:
    """Watches the calls of `model_fn` on one replica of `group`.

    If it `logs`, it logs what any replica has found. `warned` has the causes that were logged.
    """

    def __init__(self, model: nn.Module, group: Group, warned: set[str], logs: bool) -> None:
        self._model, self._group, self._warned, self.logs = model, group, warned, logs
        self._found: dict[str, str] = {}  # messages by cause
        self._has_buffers = bool(self._buffers())

    @property
    def has_news(self) -> bool:
        """Whether this replica has a finding that `report` has not logged yet."""
        return not self._found.keys() <= self._warned

    @property
    def time_axis(self) -> str | None:
        """The finding that sequences are being cut apart, if there is one."""
        return self._found.get("time")

    def check_batch(self, spec: EstimatorSpec, features: Any, labels: Any) -> None:
        """Looks for ignored labels, which is cheap enough for each call on a part of a batch."""
        if spec.loss_weight is not None or spec.loss_reduction == "sum" or "weight" in self._found:
            return
        name = "labels"
        if labels is None and isinstance(features, Mapping) and "labels" in features:
            name, labels = 'features["labels"]', features["labels"]
        if any(map(_has_ignored_labels, nest.leaves(labels))):
            self._miscounted(f"skips labels of {_IGNORED_LABEL}", f"({name} != -100).sum()")

    def check_count(self, spec: EstimatorSpec, batch: LocalBatch | None) -> None:
        """Notes a loss that is weighed against others by a number of rows that was guessed."""
        if batch and batch.layout and batch.layout.is_guess and spec.loss_weight is None:
            self._found["count"] = (
                f"The rows of a batch cannot be counted, because {batch.layout.obstacle}. Losses "
                "of batches of unequal size are therefore averaged wrongly. Give the number of "
                "rows: te.EstimatorSpec(..., loss_weight=rows)."
            )

    def check_loss(self, spec: EstimatorSpec, rows: int) -> None:
        """Reads from the loss's graph what it is a mean over."""
        if spec.loss_weight is not None or spec.loss_reduction == "sum" or spec.loss is None:
            return
        if _is_sum(spec.loss.grad_fn, rows):
            self._found["sum"] = (
                f"The loss is a sum over the rows, but is combined as a mean, {_DEPENDS}. Return "
                'te.EstimatorSpec(..., loss_reduction="sum").'
            )
        for node in graph_nodes(spec.loss):
            if not node.name().startswith("NllLoss") or saved_by(node, "reduction") != _MEAN:
                continue
            if saved_by(node, "weight") is not None:
                self._miscounted("has class weights", "class_weights[labels].sum()")
            elif saved_by(node, "total_weight") != saved_by(node, "target").numel():
                index = (
                    saved_by(node, "ignore_index") + 2**63
                ) % 2**64 - 2**63  # it comes unsigned
                self._miscounted(f"skips labels of {index}", f"(labels != {index}).sum()")

    def note_gather(self) -> None:
        """Notes that `model_fn` gathers the replicas' rows, while it sees only a micro-batch."""
        self._found["gather"] = (
            "model_fn combines rows with all_gather or all_reduce, but sees one micro-batch at a "
            "time, so the result depends on micro_batch_size. Leave micro_batch_size unset."
        )

    @contextlib.contextmanager
    def watching_layers(
        self, rows: Sequence[int], is_sliced: bool, may_cut: bool
    ) -> Iterator[None]:
        """Watches one step's micro-batches, of `rows` rows each. All replicas enter together."""
        modules = dict(self._model.named_modules())
        before = tensor_checksums(self._buffers())
        with contextlib.ExitStack() as stack:
            for name, module in modules.items() if is_sliced else ():
                if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                    hook = module.register_forward_pre_hook(_TimeAxisCheck(name, rows, self._found))
                    stack.callback(hook.remove)
            yield
        after = tensor_checksums(self._buffers())
        own, group = (after, len(rows)), self._group
        everyone = group.all_gather(own) if may_cut or self._has_buffers else [own]
        is_cut = any(micro_batches > 1 for _, micro_batches in everyone)
        if group.size == 1 and not is_cut:
            return
        # Each micro-batch updates a buffer once more, and the first replica's buffers are kept.
        others = [before] if is_cut else [sums for sums, micro_batches in everyone if micro_batches]
        moved = {k for k in after if rows and any(sums.get(k) != after[k] for sums in others)}
        self._check_layers(modules, {key.rpartition(".")[0] for key in moved}, is_cut)

    def report(self) -> None:
        """Logs each new finding once. All replicas call it together."""
        for found in self._group.all_gather(self._found):
            for cause in [cause for cause in found if cause not in self._warned]:
                self._warned.add(cause)
                if self.logs:
                    logger.warning("%s", found[cause])

    def _check_layers(self, modules: dict[str, nn.Module], moved: set[str], is_cut: bool) -> None:
        norms = [
            name
            for name, module in modules.items()
            if uses_batch_statistics(module)
            and (
                is_cut or not (isinstance(module, nn.SyncBatchNorm) or SYNCHRONIZED in vars(module))
            )
        ]
        by_frequency = [n for n, m in modules.items() if getattr(m, "scale_grad_by_freq", False)]
        hooked = [name for name, p in self._model.named_parameters() if has_gradient_hooks(p)]
        for cause, names, message in (
            (
                "batch_norm",
                norms,
                "BatchNorm ({}) takes its statistics from the rows that it is given, {}. LayerNorm "
                "and GroupNorm do not, and nor does a frozen BatchNorm in eval mode. Without "
                "micro-batches, sync_batch_norm=True gives the answer of one process.",
            ),
            (
                "frequency",
                by_frequency,
                "With scale_grad_by_freq, a layer ({}) counts ids in the rows that it is given, "
                "{}. Turn that option off.",
            ),
            (
                "gradient_hook",
                hooked,
                "A gradient hook ({}) sees a part of the batch, {}, unless it is a register_hook "
                "that only scales or masks. Change gradients in a te.Hook's before_update.",
            ),
            (
                "buffers",
                sorted(moved - {*norms}),
                "A layer ({}) updates its buffers in each forward pass, from a part of the batch, "
                "{}. Update them in a hook, or from values that all_reduce has combined.",
            ),
        ):
            if names:
                shown = listing((repr(name) if name else "the model" for name in names), 3)
                self._found[cause] = message.format(shown, _DEPENDS)

    def _miscounted(self, how: str, weight: str) -> None:
        self._found.setdefault(
            "weight",
            f"The loss {how} and is no mean over the rows, {_DEPENDS}. Say what it is a mean "
            f"over: te.EstimatorSpec(..., loss_weight={weight}).",
        )

    def _buffers(self) -> dict[str, torch.Tensor]:
        stored = fixed_state(self._model).keys()
        return {name: buffer for name, buffer in self._model.named_buffers() if name in stored}


class _TimeAxisCheck:
    """Notices a sequence layer whose time axis is as long as the slice that it was given."""

    def __init__(self, name: str, rows: Sequence[int], found: dict[str, str]) -> None:
        self._name, self._rows, self._found = name, rows, found

    def __call__(self, module: Any, inputs: tuple[Any, ...]) -> None:
        shape = inputs[0].shape if inputs and isinstance(inputs[0], torch.Tensor) else ()
        if len(shape) != 3:
            return
        time, batch = (shape[1], shape[0]) if module.batch_first else (shape[0], shape[1])
        if time in self._rows and all(batch % rows for rows in self._rows if rows > 1):
            self._found["time"] = (
                "Batches are split along their first axis, but the layer "
                f"{self._name or type(module).__name__!r} takes that axis for time, so sequences "
                "are being cut apart. Put the rows on the first axis, with batch_first=True."
            )


def _has_ignored_labels(leaf: Any) -> bool:
    is_ids = isinstance(leaf, torch.Tensor) and leaf.dtype is torch.int64 and not leaf.is_sparse
    return is_ids and leaf.is_cpu and leaf.numel() > 0 and int(leaf.min()) == _IGNORED_LABEL


def _is_sum(node: Any, rows: int) -> bool:
    if node is None or node.name() != "SumBackward0":
        return saved_by(node, "reduction") == _SUM
    summed = node.next_functions[0][0]
    is_scaled = summed is not None and summed.name().startswith(("Div", "Mul", "Mean"))
    return (
        rows > 1
        and tuple((saved_by(node, "self_sym_sizes") or ())[:1]) == (rows,)
        and not is_scaled
    )

"""A module as a graph for TensorBoard."""

import copy
from typing import Any

import torch.fx
from tensorboard.compat.proto import event_pb2, graph_pb2
from torch import nn

from torchest.nn.dynamic.dynamic_embedding import fixed_state


def graph_event(model: nn.Module) -> Any:
    """The operations of `model`, or just its parts if its `forward` cannot be traced."""
    graph: Any = graph_pb2.GraphDef()
    for name, op, inputs in _operations(model) or _parts(model):
        graph.node.add(name=name, op=op, input=inputs)
    return event_pb2.Event(graph_def=graph.SerializeToString())


def _operations(model: nn.Module) -> list[tuple[str, str, list[str]]]:
    try:
        traced = torch.fx.symbolic_trace(copy.deepcopy(model))  # tracing runs its side effects
    except Exception:  # no forward, or one that depends on its data
        return []

    def name(node: Any) -> str:
        scope = node.target.split(".")[:-1] if node.op in ("call_module", "get_attr") else []
        return "/".join([*scope, node.name.lstrip("_")])

    def op(node: Any) -> str:
        if node.op == "call_module":
            return type(traced.get_submodule(node.target)).__name__
        is_call = node.op.startswith("call")
        return str(getattr(node.target, "__name__", node.target) if is_call else node.op)

    return [(name(n), op(n), [name(i) for i in n.all_input_nodes]) for n in traced.graph.nodes]


def _parts(model: nn.Module) -> list[tuple[str, str, list[str]]]:
    root = type(model).__name__
    names = [f"state/{key.replace('.', '/')}" for key in fixed_state(model)]
    return [*((name, "Tensor", []) for name in names), (root, root, names)]

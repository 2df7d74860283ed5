"""Proving from a program's graph that each row of its results comes from that row alone.

Trying a few batches could miss a model that mixes rows only for some values. So this follows the
rows' axis through every operation, and gives up at one that it does not know.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names("view reshape flatten unflatten view_as reshape_as _unsafe_view")
_FILLS = _names("zeros ones full empty new_zeros new_ones new_full new_empty")
_TAKE_SIZES = _RESHAPES | _FILLS | _names("expand repeat arange")
# These mix rows only if an axis of rows vanishes or doubles, which the shapes show.
_BY_SHAPE = _FILLS | _names("""
    to _to_copy type_as clone contiguous detach alias lift_fresh_copy copy fill zeros_like ones_like
    full_like empty_like expand expand_as repeat unsqueeze transpose permute t numpy_T mT
    movedim stack masked_fill where linear matmul mm bmm addmm baddbmm embedding one_hot layer_norm
    rms_norm gelu silu elu selu celu mish relu6 leaky_relu softplus hardtanh hardswish hardsigmoid
    log_sigmoid prelu isfinite isclose floor_divide __and__ __or__ __xor__ __invert__ rsub bucketize
""")
_ALONG_DIM = _names("""
    sum mean prod amax amin max min argmax argmin any all std var logsumexp linalg_vector_norm norm
    softmax log_softmax _softmax cumsum cumprod sort argsort topk flip roll cat concat slice select
    narrow split split_with_sizes chunk unbind glu gather scatter scatter_add index_select
    cosine_similarity squeeze
""")
_ROWS_FIRST = _names("""
    conv1d conv2d conv3d max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d group_norm batch_norm
""")
_RNNS = _names("recur lstm gru rnn_tanh rnn_relu")
_TABLES = {"embedding": "weight", "bucketize": "boundaries", "prelu": "weight"}


class _UnprovenError(Exception):
    pass


def why_rows_may_mix(program: ExportedProgram, features: int) -> str | None:
    """None if the rows are independent, or else the reason for doubt.

    The first `features` inputs of `program` are those that have rows.
    """
    given = program.graph_signature.user_inputs[:features]
    inputs = [node for node in program.graph.nodes if node.name in given]
    try:
        proof = _Proof(inputs)
        for node in _live(program.graph):
            proof.follow(node)
    except _UnprovenError as doubt:
        return str(doubt)
    except (KeyError, AttributeError, IndexError, TypeError) as error:
        return f"its graph could not be followed ({error!r})"
    return None


def _live(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that a result may depend on. A loss that was computed in passing is not one."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        has_body = any(own.op == "get_attr" for own in node.all_input_nodes)
        if node.op == "output" or has_body or _mutates(node) or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _mutates(node: fx.Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def _size(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


class _Proof:
    def __init__(self, inputs: list[fx.Node]) -> None:
        self._rows = {_size(node.meta["val"].shape[0]) for node in inputs}
        # For each node with rows: how many times its axis of rows runs through all of them. That is
        # more than 1 after a reshape such as [steps, rows] to [steps * rows].
        self._laps: dict[fx.Node, Any] = dict.fromkeys(inputs, 1)
        self._positions: set[fx.Node] = set()  # made from arange(rows), so they differ in a batch

    def follow(self, node: fx.Node) -> None:
        if node.op == "output":
            for result in node.all_input_nodes:
                shape = result.meta["val"].shape
                if not shape or _size(shape[0]) not in self._rows or result in self._positions:
                    raise _UnprovenError("one of its predictions is not by row")
        if node.op != "call_function":
            return
        schema = getattr(node.target, "_schema", None)
        name = schema.name.partition("::")[2] if schema else getattr(node.target, "__name__", "")
        name = name if name.endswith("__") else name.rstrip("_")
        value = node.meta.get("val")
        if name in ("sym_size", "sym_numel"):
            return
        sources = [own for own in node.all_input_nodes if own in self._laps]
        counts = [own for own in node.all_input_nodes if self._has_rows(own.meta.get("val"))]
        if not sources and (not counts or self._has_rows(value)):
            if _mutates(node) and node.all_input_nodes[0].op == "placeholder":
                raise _UnprovenError("it changes its own state with each call")
            return  # it computes on weights, or on sizes
        laps = {self._laps[own] for own in sources} or {1}
        is_item = node.target is operator.getitem
        tensors: Any = [value] if isinstance(value, torch.Tensor) else value
        if is_item and not node.users:
            return
        if name == "embedding_bag":
            tensors = tensors[:1]  # the others serve the backward pass
        fits = isinstance(tensors, list | tuple) and all(len(self._axes(t)) == 1 for t in tensors)
        if not fits or len(laps) > 1 or (counts and name not in _TAKE_SIZES):
            raise _UnprovenError(f"{name} may combine rows, or count them")
        self._laps[node] = laps.pop()
        if not is_item and (schema is None or not self._keeps_rows(node, name, schema, sources)):
            raise _UnprovenError(f"{name} is not known to keep rows apart")

    def _keeps_rows(self, node: fx.Node, name: str, schema: Any, sources: list[fx.Node]) -> bool:
        given = {a.name: a.default_value for a in schema.arguments}
        given |= dict(zip(given, node.args, strict=False)) | node.kwargs
        positions = [own for own in sources if own in self._positions]
        if name == "embedding_bag":
            is_flat = given["indices"].meta["val"].ndim == 1
            if given["weight"] in sources:
                return self._is_arange(given["indices"]) and given["offsets"] in positions
            return positions == [given["offsets"]] if is_flat else not positions
        if name == "index":
            return self._indexes_own_row(node.args[0], given["indices"], positions)
        if name == "index_add":  # with which sequence columns put each value at its row and step
            owners = [str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values()]
            return "torchest.feature_column." in "".join(owners[-1:])
        if name == "arange" or positions:
            self._positions.add(node)
            if name not in ("arange", "mul", "add", "unsqueeze", "flatten", "slice"):
                return False
            if name == "arange" or schema.is_mutable:
                return len(node.args) == 1
        if name in _RESHAPES:
            return self._reshapes(node)
        if (
            given.get("training")
            or given.get("dropout_p")
            or (name == "dropout" and given["train"])
        ):
            return False
        if name in ("full", "new_full"):
            return not isinstance(given["fill_value"], fx.Node)
        if name == "repeat" and node.args[0] in sources:
            ndim = given["self"].meta["val"].ndim
            return given["repeats"][self._axis(node.args[0]) - ndim] == 1
        if name in _TABLES and given[_TABLES[name]] in sources:
            return False
        if name == "one_hot":
            return given["num_classes"] != -1  # which takes the largest id of all rows
        if name in _BY_SHAPE or name == "dropout":
            return True
        if torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return True
        if name in _ALONG_DIM:
            return self._avoids_rows(name, given, sources)
        if name in _ROWS_FIRST:
            return sources == [node.args[0]] and self._axis(sources[0]) == 0
        if name in ("pad", "constant_pad_nd"):
            return self._axis(sources[0]) < node.meta["val"].ndim - len(given["pad"]) // 2
        if name == "scaled_dot_product_attention":
            return all(self._axis(own) < own.meta["val"].ndim - 2 for own in sources)
        if name in _RNNS:
            return self._axis(given["input"]) == (0 if given["batch_first"] else 1)
        return name == "searchsorted" and node.args[0] not in sources

    def _avoids_rows(self, name: str, given: dict[str, Any], sources: list[fx.Node]) -> bool:
        dims: Any = given.get("dim", given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        is_whole = not given.get("start") and given.get("end") in (None, 2**63 - 1)
        if name == "slice" and is_whole and given["step"] == 1:
            return True
        if name in ("gather", "index_select") and given["self"] not in sources:
            return name == "index_select" or given["dim"] % given["self"].meta["val"].ndim == (
                self._axis(given["index"])
            )
        return bool(dims) and all(
            dim % own.meta["val"].ndim != self._axis(own) for own in sources for dim in dims
        )

    def _indexes_own_row(self, source: Any, indices: list[Any], positions: list[fx.Node]) -> bool:
        if source not in self._laps:
            return not positions
        axis = self._axis(source)
        if axis >= len(indices) or indices[axis] is None:
            return not positions
        return positions == [indices[axis]] and self._is_arange(indices[axis])

    def _is_arange(self, node: Any) -> bool:
        while "unsqueeze" in str(node.target):
            node = node.args[0]
        return node in self._positions and "arange" in str(node.target)

    def _reshapes(self, node: fx.Node) -> bool:
        def before(own: Any) -> Any:
            return math.prod(map(_size, own.meta["val"].shape[: self._axis(own)]))

        source: Any = node.args[0]
        if source not in self._laps:
            return False
        ahead, now = before(source) * self._laps[source], before(node)
        size = _size(node.meta["val"].shape[self._axis(node)])
        laps = size * ahead / (size * now)  # by way of a symbol, so that the division is exact
        self._laps[node] = 1 if laps == 1 else laps
        return all(own.as_numer_denom()[1] == 1 for own in (laps, size / laps))

    def _has_rows(self, size: Any) -> bool:
        is_size = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_size and bool(size.node.expr.free_symbols & self._rows)

    def _axes(self, tensor: Any) -> list[int]:
        sizes: Iterable[Any] = getattr(tensor, "shape", ())
        return [axis for axis, size in enumerate(sizes) if self._has_rows(size)]

    def _axis(self, node: Any) -> int:
        return self._axes(node.meta["val"])[0]

"""What a PyTorch Geometric layer's `propagate` and its `softmax` come to, where millpond has that as one operator.

Each function returns None for a call that it does not know to be the same, and that stays with PyG.
"""

import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from millpond import _counts
from millpond._options import Graph, GraphCounts
from millpond._scatter import along
from millpond._torch import graph, internals, routing, runtime, scatter_operators
from millpond._torch.primitive import needs_gradient


class _Ranks(NamedTuple):
    """From the axis of nodes on, of the tensors for which a message is a neighbour's row times a weight."""

    nodes: int | None = None  # None for any.
    weight: int = 1


# The classes whose `message` is a scaled neighbour. Each is tested against PyG's own path.
SCALED_NEIGHBOURS = {
    **dict.fromkeys(["MessagePassing", "GINConv", "MFConv", "SAGEConv", "SignedConv"], _Ranks()),
    **dict.fromkeys(["APPNP", "ARMAConv", "ChebConv", "ClusterGCNConv", "GatedGraphConv", "GCN2Conv"], _Ranks(2)),
    **dict.fromkeys(["GCNConv", "GraphConv", "LabelPropagation", "LGConv", "MixHopConv", "PDNConv"], _Ranks(2)),
    **dict.fromkeys(["SGConv", "SimpleConv", "SSGConv", "TAGConv", "WLConvContinuous"], _Ranks(2)),
    **dict.fromkeys(["GATConv", "GATv2Conv"], _Ranks(3, 2)),
    "CFConv": _Ranks(2, 2),
}
_REDUCTIONS = {"SumAggregation": "sum", "MeanAggregation": "mean", "MaxAggregation": "amax", "MinAggregation": "amin"}
_hooks_of = operator.attrgetter(
    *(f"_{step}_forward{when}_hooks" for step in ("propagate", "message", "aggregate") for when in ("", "_pre"))
)
_STEPS = ("message", "aggregate", "update", "_index_select", "_check_input")
_steps_of = operator.attrgetter(*_STEPS)
_PLAIN = (Tensor, torch.nn.Parameter)
# Our softmax passes through Python, which takes longer than PyG's few operators on fewer scores than these.
LEAST_SCORES = {"cpu": 2**14, "gpu": 2**20}

Layer = Any  # A MessagePassing. PyG may not be installed.


def _name_in_pyg(thing: Callable[..., object]) -> str:
    """Or "" for what is someone else's, even under a borrowed name."""
    is_pyg = getattr(thing, "__module__", "").startswith("torch_geometric.") and not hasattr(thing, "__wrapped__")
    return thing.__qualname__ if is_pyg else ""


class _Kind(NamedTuple):
    """What a class of layers with an aggregation comes to."""

    reduce: str
    ranks: _Ranks | None = None  # None for TransformerConv.
    nodes: str = ""  # The names under which `propagate` is given these.
    weight: str = ""


@functools.cache
def _kind_of(aggregation: type, message: Callable[..., Tensor], *steps: Callable[..., object]) -> _Kind | None:
    reduce, (owner, _, name) = _REDUCTIONS.get(_name_in_pyg(aggregation)), _name_in_pyg(message).partition(".")
    are_pygs = list(map(_name_in_pyg, steps)) == [f"MessagePassing.{step}" for step in _STEPS[1:]]
    if reduce is None or name != "message" or not are_pygs:
        return None
    if owner not in SCALED_NEIGHBOURS:
        return _Kind(reduce) if owner == "TransformerConv" else None
    _, neighbour, *weight = inspect.signature(message).parameters
    return _Kind(reduce, SCALED_NEIGHBOURS[owner], neighbour.removesuffix("_j"), *weight)


def _is_as_its_class(layer: Layer, aggregation: torch.nn.Module) -> bool:
    """Whether nothing changes or watches its steps."""
    is_watched = layer._explain or any(_hooks_of(layer)) or internals.has_hooks(aggregation)
    return not is_watched and layer._decomposed_layers == 1 and vars(layer).keys().isdisjoint(_STEPS)


def _without_wrapper(index: Any) -> Any:
    is_wrapped = type(index) is not Tensor and _name_in_pyg(type(index)) in ("EdgeIndex", "Index")
    return index.as_tensor() if is_wrapped else index


def _can_fuse(index: Any, *floats: Any) -> bool:
    if type(index) not in _PLAIN or index.dtype != torch.int64:
        return False
    device = index.device
    for each in floats:
        if type(each) not in _PLAIN or each.dtype not in runtime.FLOATS or each.device != device:
            return False
    is_plain = internals.are_plain(index, *floats) or internals.may_be_recomputed_unwatched(index, *floats)
    return is_plain and index.numel() < graph.MOST_EDGES and runtime.can_serve("graph", index)


class _Ends(NamedTuple):
    source: Tensor
    target: Tensor
    counts: GraphCounts

    def sorted(self) -> Graph:
        """By target alone. A backward pass that needs the other way sorts then, and so keeps less."""
        source, target, counts = self
        return Graph(counts, torch.ops.millpond.sort_edges.default(source, target, counts.sources, counts.targets))


def _ends(
    layer: Layer, edge_index: Any, size: Sequence[int | None] | None, x: Tensor, at_targets: object
) -> _Ends | None:
    if not -x.ndim <= layer.node_dim < x.ndim or len(given := layer._check_input(edge_index, size)) != 2:
        return None
    source, target = _without_wrapper(edge_index).unbind()
    sources = x.shape[layer.node_dim]
    targets = at_targets.shape[layer.node_dim] if isinstance(at_targets, Tensor) else given[1]
    targets = sources if targets is None else int(targets)
    if given[0] not in (None, sources) or given[1] not in (None, targets):
        return None
    if layer.flow == "source_to_target":
        return _Ends(source, target, GraphCounts(sources, source.shape[0], targets))
    is_square = at_targets is None and sources == targets
    return _Ends(target, source, GraphCounts(sources, source.shape[0], targets)) if is_square else None


def _aggregate(
    layer: Layer, edge_index: object, arguments: Mapping[str, Any], kind: _Kind, ranks: _Ranks
) -> Tensor | None:
    x: Any = arguments.get(kind.nodes)
    weight, reduce = arguments.get(kind.weight), kind.reduce
    x, at_targets = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)
    if not _can_fuse(_without_wrapper(edge_index), x, *([] if weight is None else [weight])):
        return None
    if (ends := _ends(layer, edge_index, arguments.get("size"), x, at_targets)) is None:
        return None
    axis = layer.node_dim % x.ndim
    if weight is not None:
        weight = weight.squeeze(1) if ranks.weight == 1 and weight.ndim == 2 else weight
        if x.ndim - axis != ranks.nodes or weight.shape != (ends.counts.edges, *x.shape[1 : ranks.weight]):
            return None
        if axis > 0 and ranks.weight > 1:
            return None
    _counts.general.served["aggregate"] += 1
    for observer in routing.observers:
        again = functools.partial(_propagate_again, layer)
        observer(routing.Served(f"{type(layer).__name__}.propagate", again, [edge_index], arguments))
    if axis == 0:
        return graph.aggregate(x, weight, ends.sorted(), reduce)
    return graph.aggregate(x.movedim(axis, 0), weight, ends.sorted(), reduce).movedim(0, axis).contiguous()


def _propagate_again(layer: Layer, edge_index: object, **arguments: object) -> object:
    return layer.propagate(edge_index, **arguments)


def _attend(layer: Layer, edge_index: object, arguments: Mapping[str, Any], reduce: str) -> Tensor | None:
    """TransformerConv, unless its edges have features."""
    query, key, value = (arguments.get(name) for name in ("query", "key", "value"))
    if layer.lin_edge is not None or arguments.get("edge_attr") is not None or layer.flow != "source_to_target":
        return None
    if not _can_fuse(_without_wrapper(edge_index), query, key, value):
        return None
    assert isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)
    if not (key.ndim == 3 and layer.node_dim == 0 and key.shape == value.shape and key.shape[1:] == query.shape[1:]):
        return None
    if (ends := _ends(layer, edge_index, arguments.get("size"), key, query)) is None:
        return None
    _counts.general.served["aggregate"] += 1
    edges = ends.sorted()
    if needs_gradient(key):  # Two gradients need it.
        edges = edges._replace(by_source=graph.reverse_edges(edges.by_target, edges.counts))
    scores = graph.edge_dot(key, query, edges) / math.sqrt(layer.out_channels)
    layer._alpha = sys.modules[type(layer).message.__module__].softmax(scores, ends.target, None, ends.counts.targets)
    weight = torch.nn.functional.dropout(layer._alpha, layer.dropout, layer.training)
    return graph.aggregate(value, weight, edges, reduce)


def propagate(layer: Layer, edge_index: object, arguments: Mapping[str, Any]) -> Tensor | None:
    aggregation = layer._modules.get("aggr_module")
    kind = _kind_of(aggregation.__class__, *_steps_of(type(layer)))
    if kind is None or "graph" not in routing.enabled or not _is_as_its_class(layer, aggregation):
        return None
    if (ranks := kind.ranks) is None:
        return runtime.or_stock(lambda: _attend(layer, edge_index, arguments, kind.reduce), lambda: None)
    return runtime.or_stock(lambda: _aggregate(layer, edge_index, arguments, kind, ranks), lambda: None)


def softmax(
    original: Callable[..., Tensor],
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    if torch.compiler.is_compiling() or src.numel() < LEAST_SCORES["cpu" if src.is_cpu else "gpu"]:
        return original(src, index, ptr, num_nodes, dim)
    groups = _without_wrapper(index)
    is_ours = _can_fuse(groups, src) and -src.ndim <= dim < src.ndim
    if not is_ours or groups.shape != (src.shape[dim],) or (ptr is not None and ptr.ndim != 1):
        return original(src, index, ptr, num_nodes, dim)
    dim %= src.ndim
    count = len(ptr) - 1 if ptr is not None else int(groups.max()) + 1 if num_nodes is None else num_nodes
    _counts.general.served["softmax"] += 1
    if not src.is_cpu and src.element_size() == 2 and torch.is_autocast_enabled(src.device.type):
        src = src.float()  # As PyG's exp is.
    shape = [*src.shape[:dim], count, *src.shape[dim + 1 :]]
    # The derivative reads the result, which the caller may change in place.
    return scatter_operators.softmax(src, along(groups, dim, src.ndim), None, shape, dim).clone()

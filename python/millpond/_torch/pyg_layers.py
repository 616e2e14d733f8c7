"""What a PyTorch Geometric layer's `propagate` and its `softmax` come to, where millpond has that as one operator.

Each function returns None for a call that it does not know to be the same, and that stays with PyG.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from millpond import _counts
from millpond._options import Graph, GraphCounts
from millpond._scatter import along
from millpond._torch import graph, internals, routing, runtime, scatter_operators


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
_HOOKS = [f"_{step}_forward{when}_hooks" for step in ("propagate", "message", "aggregate") for when in ("", "_pre")]
_STEPS = ("aggregate", "update", "_index_select", "_check_input")

Layer = Any  # A MessagePassing. PyG may not be installed.


def _name_in_pyg(thing: Callable[..., object]) -> str:
    """Or "" for what is someone else's, even under a borrowed name."""
    is_pyg = getattr(thing, "__module__", "").startswith("torch_geometric.") and not hasattr(thing, "__wrapped__")
    return thing.__qualname__ if is_pyg else ""


@functools.cache
def _steps_are_pygs(*steps: Callable[..., object]) -> bool:
    return all(_name_in_pyg(step) == f"MessagePassing.{name}" for step, name in zip(steps, _STEPS, strict=True))


def _reduction_of(layer: Layer) -> str | None:
    """If nothing but its message sets the layer apart, and nothing watches its steps."""
    own, kind = vars(layer), type(layer)
    if layer._explain or layer._decomposed_layers != 1 or any(own[name] for name in _HOOKS):
        return None
    if not own.keys().isdisjoint(("message", *_STEPS)) or not _steps_are_pygs(
        *(getattr(kind, name) for name in _STEPS)
    ):
        return None
    aggregation = layer.aggr_module
    reduce = _REDUCTIONS.get(_name_in_pyg(type(aggregation)))
    return None if reduce is None or internals.has_hooks(aggregation) else reduce


def _without_wrapper(index: object) -> object:
    return index.as_tensor() if _name_in_pyg(type(index)) in ("EdgeIndex", "Index") else index  # type: ignore[attr-defined]


def _can_fuse(index: object, *floats: object) -> bool:
    tensors: list[Any] = [index, *floats]
    if any(type(each) not in (Tensor, torch.nn.Parameter) for each in tensors):
        return False
    return (
        (internals.are_plain(*tensors) or internals.may_be_recomputed_unwatched(*tensors))
        and tensors[0].dtype == torch.int64
        and tensors[0].numel() < 2**31 - 2**20
        and all(each.dtype in runtime.FLOATS and each.device == tensors[0].device for each in tensors[1:])
        and runtime.can_serve("graph", tensors[0])
    )


class _Ends(NamedTuple):
    source: Tensor
    target: Tensor
    counts: GraphCounts

    def sorted(self) -> Graph:
        """By target alone. A backward pass that needs the other way sorts then, and so keeps less."""
        return Graph(self.counts, graph.sort_edges(self.source, self.target, self.counts))


def _ends(
    layer: Layer, edge_index: Any, size: Sequence[int | None] | None, x: Tensor, at_targets: object
) -> _Ends | None:
    if not -x.ndim <= layer.node_dim < x.ndim or len(given := layer._check_input(edge_index, size)) != 2:
        return None
    source, target = cast(Tensor, _without_wrapper(edge_index)).unbind()
    sources = x.shape[layer.node_dim]
    targets = at_targets.shape[layer.node_dim] if isinstance(at_targets, Tensor) else given[1]
    targets = sources if targets is None else int(targets)
    if given[0] not in (None, sources) or given[1] not in (None, targets):
        return None
    if layer.flow == "source_to_target":
        return _Ends(source, target, GraphCounts(sources, len(source), targets))
    is_square = at_targets is None and sources == targets
    return _Ends(target, source, GraphCounts(sources, len(source), targets)) if is_square else None


@functools.cache
def _scaled_neighbour(message: Callable[..., Tensor]) -> tuple[_Ranks, str, str | None] | None:
    """The ranks, and the names under which `propagate` is given the nodes and the weight."""
    owner, _, name = _name_in_pyg(message).partition(".")
    if name != "message" or owner not in SCALED_NEIGHBOURS:
        return None
    _, neighbour, *weight = inspect.signature(message).parameters
    return SCALED_NEIGHBOURS[owner], neighbour.removesuffix("_j"), weight[0] if weight else None


def _aggregate(
    layer: Layer,
    edge_index: object,
    arguments: Mapping[str, Any],
    reduce: str,
    ranks: _Ranks,
    nodes: str,
    weights: str | None,
) -> Tensor | None:
    x, weight = arguments.get(nodes), None if weights is None else arguments.get(weights)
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
    again = functools.partial(_propagate_again, layer)
    routing.count_served(
        "aggregate", routing.Served(f"{type(layer).__name__}.propagate", again, [edge_index], arguments)
    )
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
    if key.requires_grad and torch.is_grad_enabled():  # Two gradients need it.
        edges = edges._replace(by_source=graph.reverse_edges(edges.by_target, edges.counts))
    scores = graph.edge_dot(key, query, edges) / math.sqrt(layer.out_channels)
    layer._alpha = sys.modules[type(layer).message.__module__].softmax(scores, ends.target, None, ends.counts.targets)
    weight = torch.nn.functional.dropout(layer._alpha, layer.dropout, layer.training)
    return graph.aggregate(value, weight, edges, reduce)


def propagate(layer: Layer, edge_index: object, arguments: Mapping[str, Any]) -> Tensor | None:
    message = type(layer).message
    scaled = _scaled_neighbour(message)
    if "graph" not in routing.enabled or not (scaled or _name_in_pyg(message) == "TransformerConv.message"):
        return None
    if (reduce := _reduction_of(layer)) is None:
        return None
    return (
        _aggregate(layer, edge_index, arguments, reduce, *scaled)
        if scaled
        else _attend(layer, edge_index, arguments, reduce)
    )


def softmax(
    original: Callable[..., Tensor],
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    groups: Any = None if torch.compiler.is_compiling() else _without_wrapper(index)
    is_ours = groups is not None and _can_fuse(groups, src) and -src.ndim <= dim < src.ndim
    if not is_ours or groups.shape != (src.shape[dim],) or src.numel() == 0 or (ptr is not None and ptr.ndim != 1):
        return original(src, index, ptr, num_nodes, dim)
    dim %= src.ndim
    count = len(ptr) - 1 if ptr is not None else int(groups.max()) + 1 if num_nodes is None else num_nodes
    _counts.general.served["softmax"] += 1
    if not src.is_cpu and src.element_size() == 2 and torch.is_autocast_enabled(src.device.type):
        src = src.float()  # As PyG's exp is.
    shape = [*src.shape[:dim], count, *src.shape[dim + 1 :]]
    # The derivative reads the result, which the caller may change in place.
    return scatter_operators.softmax(src, along(groups, dim, src.ndim), None, shape, dim).clone()

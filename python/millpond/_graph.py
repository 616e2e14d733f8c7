"""Message passing over the edges of a graph, with no tensor of messages."""

from collections.abc import Mapping
from typing import SupportsIndex

from millpond._frameworks import operators_for
from millpond._options import Array, Graph, GraphCounts

_REDUCTIONS = {name: name for name in ("sum", "mean", "amax", "amin")} | {"max": "amax", "min": "amin"}


class Edges:
    """Edges from `source[e]` to `target[e]`, sorted for any number of calls: by target now, and by source when a
    gradient first needs that.

    `size` is the number of nodes, or `(sources, targets)` for a bipartite graph. It keeps its own copy of the edges.
    """

    def __init__(self, source: Array, target: Array, size: int | tuple[int, int]) -> None:
        sizes = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
        operators = operators_for(source)
        target = operators.as_index("Edges", source, target)
        if source.ndim != 1 or target.ndim != 1 or operators.certainly(source.shape[0] != target.shape[0]):
            raise ValueError(
                f"Edges: source has shape {list(source.shape)} and target {list(target.shape)}, "
                "but they must be vectors of one length"
            )
        if len(sizes) != 2 or not all(isinstance(each, SupportsIndex) for each in sizes):
            raise TypeError(f"Edges: size is {size!r}, but must be an integer or a pair of them")
        sources, targets = (operators.as_size(each) for each in sizes)
        if operators.certainly(sources < 0) or operators.certainly(targets < 0):
            raise ValueError(f"Edges: size is {size!r}, but must not be negative")
        self._source, self._target = operators.own_copy(source), operators.own_copy(target)
        self._size = sources, targets
        self._sorted: Graph | None = None
        self._sorted = self._graph(both_ways=False)

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of sources and of targets."""
        return self._size

    def __len__(self) -> int:
        return len(self._source)

    def to(self, device: object) -> "Edges":
        """The same edges on a device."""
        source, target = (operators_for(end).moved(end, device) for end in (self._source, self._target))
        return self if source is self._source else Edges(source, target, self._size)

    def _graph(self, both_ways: bool) -> Graph:
        operators, graph, is_new = operators_for(self._source), self._sorted, False
        if graph is None or operators.is_saving_a_program():  # The bytes of a sort hold for one build only.
            counts = GraphCounts(self._size[0], self._source.shape[0], self._size[1])
            graph, is_new = Graph(counts, operators.sort_edges(self._source, self._target, counts)), True
        if both_ways and graph.by_source is None:
            by_source = operators.reverse_edges(graph.by_target, graph.counts)
            graph, is_new = Graph(graph.counts, graph.by_target, by_source), True
        if is_new and operators.outlives_the_call(graph.by_target):
            self._sorted = graph
        return graph

    def __getstate__(self) -> dict[str, Array]:
        return {"_source": self._source, "_target": self._target, "_size": self._size}

    def __setstate__(self, state: Mapping[str, Array]) -> None:
        # Sorted on first use: until a file has been read to its end, the edges may not have their values.
        self._source, self._target, self._size, self._sorted = state["_source"], state["_target"], state["_size"], None


def _graph_for(name: str, edges: Edges, at_sources: Array) -> Graph:
    if not isinstance(edges, Edges):
        raise TypeError(f"{name}: edges is a {type(edges).__name__}, but must be a millpond.Edges")
    return edges._graph(operators_for(at_sources).trains(at_sources))


def aggregate(x: Array, edges: Edges, reduce: str = "sum", weight: Array = None) -> Array:
    """For each target, the reduction of `weight[e] * x[source[e]]` over its edges, or 0 if it has none.

    `reduce` is sum, mean, amax or amin. A mean divides by the number of edges, and ties share a gradient equally.
    `weight` has the first axes of the messages: for `x` of `[N, H, D]` it is `[E]`, `[E, H]` or `[E, H, D]`.
    """
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"aggregate: reduce is {reduce!r}, but must be sum, mean, amax or amin")
    return operators_for(x).aggregate(x, weight, _graph_for("aggregate", edges, x), _REDUCTIONS[reduce])


def edge_dot(a: Array, b: Array, edges: Edges) -> Array:
    """For each edge, the sum of `a[source[e]] * b[target[e]]` over the last axis."""
    if a.ndim < 2:
        raise RuntimeError(f"edge_dot: a has shape {list(a.shape)}, but must have an axis of nodes and one to sum over")
    return operators_for(a).edge_dot(a, b, _graph_for("edge_dot", edges, a))

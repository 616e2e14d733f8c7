"""Message passing. One operator, `aggregate`, is every sum over edges and so its own derivative: see graph/products.h.

It multiplies a factor at the sources, one at the edges and one at the targets, but for the one that it is asked for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from millpond import _core
from millpond._options import PLACES, Graph, GraphCounts, GraphOptions, GraphTensors
from millpond._torch import internals
from millpond._torch.primitive import (
    Composite,
    Derivative,
    Gradients,
    Primitive,
    Saved,
    for_any_later_call,
    same_library,
)
from millpond._torch.scatter_operators import dense

MOST_EDGES = 2**31 - 2**20  # The core's limit, for callers that leave a larger graph to stock.

_SORTED = "Tensor by_target, Tensor? by_source"
_TENSORS = (
    f"Tensor? at_sources, Tensor? at_edges, Tensor? at_targets, {_SORTED}, "
    "Tensor? x, Tensor? weight, Tensor? out, Tensor? ties"
)
_OPTIONS = "SymInt[] counts, int edge_rank, str reduce, str to"
_COUNT = len(GraphTensors._fields)


def sort_edges(source: Tensor, target: Tensor, counts: GraphCounts) -> Tensor:
    with for_any_later_call(source):
        return cast(Tensor, torch.ops.millpond.sort_edges.default(source, target, counts.sources, counts.targets))


def reverse_edges(by_target: Tensor, counts: Sequence[int]) -> Tensor:
    with for_any_later_call(by_target):
        return cast(Tensor, torch.ops.millpond.reverse_edges.default(by_target, list(counts)))


def _sum_products(tensors: GraphTensors, options: GraphOptions) -> Tensor:
    if options.to == "sources" and tensors.by_source is None:  # An operator of its own, which layers can share.
        tensors = tensors._replace(by_source=reverse_edges(tensors.by_target, options.counts))
    return cast(Tensor, torch.ops.millpond.aggregate.default(*tensors, *options))


def _promoted(name: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if first.dtype == same_library(name, second).dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def aggregate(x: Tensor, weight: Tensor | None, graph: Graph, reduce: str) -> Tensor:
    if weight is not None:
        x, weight = _promoted("aggregate", x, weight)
    by_target, by_source, counts = same_library("aggregate", graph.by_target), graph.by_source, list(graph.counts)
    if reduce in ("amax", "amin"):
        out, _ = torch.ops.millpond.aggregate_extremes.default(x, weight, by_target, by_source, counts, reduce)
        return cast(Tensor, out)
    options = GraphOptions(counts, 1 if weight is None else weight.ndim, reduce, "targets")
    return _sum_products(GraphTensors(x, weight, None, by_target, by_source), options)


def edge_dot(a: Tensor, b: Tensor, graph: Graph) -> Tensor:
    a, b = _promoted("edge_dot", a, b)
    tensors = GraphTensors(a, None, b, same_library("edge_dot", graph.by_target), graph.by_source)
    return _sum_products(tensors, GraphOptions(list(graph.counts), a.ndim - 1, "sum", "edges"))


def _with_factor(tensors: GraphTensors, place: str, factor: Tensor | None) -> GraphTensors:
    return tensors._replace(**{f"at_{place}": factor})


def _gradient(grad: Tensor, tensors: GraphTensors, options: GraphOptions, of: str) -> Tensor:
    """`options.to` is the factor to differentiate by, and `of` where the result stood."""
    return _sum_products(_with_factor(_with_factor(tensors, of, grad), options.to, None), options)


def _derivative(tensors: GraphTensors, options: GraphOptions) -> Derivative:
    given = {place: factor for place, factor in zip(PLACES, tensors, strict=False) if factor is not None}
    places = list(given)
    for place in places:
        is_read = any(factor.requires_grad for other, factor in given.items() if other != place)
        if not is_read and not internals.transforms_are_active():
            tensors = _with_factor(tensors, place, None)

    def backward(grad: Tensor, saved: Saved, wanted: Sequence[bool]) -> Gradients:
        return [
            _gradient(grad, GraphTensors(*saved), options._replace(to=place), options.to) if is_wanted else None
            for place, is_wanted in zip(places, wanted, strict=True)
        ]

    def jvp(tangents: Sequence[Tensor], saved: Saved) -> Tensor:
        pairs = zip(places, tangents, strict=True)
        return functools.reduce(
            torch.add, (_sum_products(_with_factor(GraphTensors(*saved), *pair), options) for pair in pairs)
        )

    return Derivative(tensors, backward, jvp)


def _one_by_one(operator: Callable[..., Any], tensors: Sequence[Tensor | None], *options: object) -> list[Any]:
    batch = next(len(each) for each in tensors if each is not None)
    return [operator(*(None if each is None else each[at] for each in tensors), *options) for at in range(batch)]


def _as_first_feature(tensors: GraphTensors) -> GraphTensors | None:
    """Under vmap, if all share one graph, the batch is one more axis of every row."""
    if any(
        each is not None and len(each) > 1 and each.stride(0) != 0 for each in (tensors.by_target, tensors.by_source)
    ):
        return None
    moved = GraphTensors(*(None if each is None else each.movedim(0, 1) for each in tensors))
    return moved._replace(
        by_target=tensors.by_target[0], by_source=None if tensors.by_source is None else tensors.by_source[0]
    )


class Aggregate(Primitive[Tensor]):
    schema = f"aggregate({_TENSORS}, {_OPTIONS}) -> Tensor"
    family = "graph"

    def __init__(self, *args: Any) -> None:
        self.options = GraphOptions(*args[_COUNT:])
        if self.options.to not in PLACES:
            raise ValueError(f"aggregate: to is {self.options.to!r}, but must be one of {PLACES}")
        self.tensors = _with_factor(GraphTensors(*args[:_COUNT]), self.options.to, None)
        self.inputs = [factor for factor in self.tensors[: len(PLACES)] if factor is not None]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        tensors = self.tensors
        if isinstance(tensors.by_target, Tensor):  # And no outline.
            vectors = {name: dense(getattr(tensors, name)) for name in ("by_target", "by_source", "ties")}
            tensors = tensors._replace(**vectors)
        return cast(Tensor, _core.aggregate(runtime, tensors, self.options))

    def fake(self) -> Tensor:
        to = self.options.to
        like = cast(Tensor, self.tensors.at_targets if to == "sources" else self.tensors.at_sources)
        rank = self.options.edge_rank if to == "edges" else like.ndim
        return like.new_empty(self.options.counts[PLACES.index(to)], *like.shape[1:rank])

    def derivative(self, output: Tensor) -> Derivative:
        return _derivative(self.tensors, self.options)

    def over_batch(self) -> Tensor:
        if (tensors := _as_first_feature(self.tensors)) is None:
            return torch.stack(_one_by_one(torch.ops.millpond.aggregate.default, self.tensors, *self.options))
        return _sum_products(tensors, self.options._replace(edge_rank=self.options.edge_rank + 1)).movedim(1, 0)


class AggregateExtremes(Primitive[tuple[Tensor, Tensor]]):
    """The second result is the ties. Once they are known, the derivatives are those of a sum."""

    schema = f"aggregate_extremes(Tensor x, Tensor? weight, {_SORTED}, SymInt[] counts, str reduce) -> (Tensor, Tensor)"
    family = "graph"

    def __init__(
        self,
        x: Tensor,
        weight: Tensor | None,
        by_target: Tensor,
        by_source: Tensor | None,
        counts: Sequence[int],
        reduce: str,
    ) -> None:
        self.tensors, self.counts, self.reduce = (
            GraphTensors(x, weight, None, by_target, by_source, x, weight),
            counts,
            reduce,
        )
        self.inputs = [x] if weight is None else [x, weight]

    def compute(self, runtime: _core.Runtime) -> tuple[Tensor, Tensor]:
        tensors = self.tensors
        return _core.aggregate_extremes(runtime, tensors.x, tensors.weight, tensors.by_target, self.counts, self.reduce)

    def fake(self) -> tuple[Tensor, Tensor]:
        out = self.tensors.x.new_empty(GraphCounts(*self.counts).targets, *self.tensors.x.shape[1:])
        return out, torch.empty_like(out, dtype=torch.int32)

    def derivative(self, output: tuple[Tensor, Tensor]) -> Derivative:
        (out, ties), weight = output, self.tensors.weight
        options = GraphOptions(self.counts, 1 if weight is None else weight.ndim, self.reduce, "targets")
        return _derivative(self.tensors._replace(out=out, ties=ties), options)

    def over_batch(self) -> tuple[Tensor, Tensor]:
        operator, moved = torch.ops.millpond.aggregate_extremes.default, _as_first_feature(self.tensors)
        given = moved or self.tensors
        tensors = given.x, given.weight, given.by_target, given.by_source
        if moved is None:
            out, ties = map(torch.stack, zip(*_one_by_one(operator, tensors, self.counts, self.reduce), strict=True))
        else:
            out, ties = (each.movedim(1, 0) for each in operator(*tensors, self.counts, self.reduce))
        return out, ties


class _Sort(Primitive[Tensor]):
    family = "graph"
    inputs = ()

    def derivative(self, output: Tensor) -> Derivative:
        raise AssertionError("a sort has no input to differentiate by")


class SortEdges(_Sort):
    schema = "sort_edges(Tensor source, Tensor target, SymInt sources, SymInt targets) -> Tensor"

    def __init__(self, source: Tensor, target: Tensor, sources: int, targets: int) -> None:
        self.source, self.target, self.sources, self.targets = source, target, sources, targets

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.sort_edges(runtime, self.source, self.target, self.sources, self.targets))

    def fake(self) -> Tensor:
        return self.source.new_empty(3 * self.source.shape[0] + self.targets + 1, dtype=torch.int32)

    def over_batch(self) -> Tensor:
        operator = torch.ops.millpond.sort_edges.default
        return torch.stack(_one_by_one(operator, [self.source, self.target], self.sources, self.targets))


class ReverseEdges(_Sort):
    schema = "reverse_edges(Tensor by_target, SymInt[] counts) -> Tensor"

    def __init__(self, by_target: Tensor, counts: Sequence[int]) -> None:
        self.by_target, self.counts = by_target, GraphCounts(*counts)

    def compute(self, runtime: _core.Runtime) -> Tensor:
        by_target = dense(self.by_target) if isinstance(self.by_target, Tensor) else self.by_target
        return cast(Tensor, _core.reverse_edges(runtime, by_target, self.counts))

    def fake(self) -> Tensor:
        return self.by_target.new_empty(3 * self.counts.edges + self.counts.sources + 1)

    def over_batch(self) -> Tensor:
        return torch.stack(_one_by_one(reverse_edges, [self.by_target], self.counts))


def _aggregate_backward(grad: Tensor, *args: Any) -> Tensor:
    *options, of = args[_COUNT:]
    return _gradient(grad, GraphTensors(*args[:_COUNT]), GraphOptions(*options), of)


OPERATORS = (
    *(Aggregate, AggregateExtremes, SortEdges, ReverseEdges),
    Composite(f"aggregate_backward(Tensor grad, {_TENSORS}, {_OPTIONS}, str of) -> Tensor", _aggregate_backward),
)

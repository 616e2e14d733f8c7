"""Adds nodes to a graph, each with the fake value that Inductor needs, and none twice."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor
from torch.fx import Node

from millpond._torch import internals

aten, prims = torch.ops.aten, torch.ops.prims
Size: TypeAlias = int | Node


def value_of(node: Node) -> Tensor:
    return cast(Tensor, node.meta["val"])


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def same(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether these sizes are equal whatever the graph's inputs. Asking adds no guard."""
    return len(first) == len(second) and all(internals.is_known(a == b) for a, b in zip(first, second, strict=True))


def _frozen(argument: object) -> object:
    return tuple(map(_frozen, argument)) if isinstance(argument, (list, tuple)) else (type(argument), argument)


class Builder:
    """Nodes must be replaced in the graph's order, so that what one replacement added precedes the next."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._graph = graph
        self._known: dict[object, Node] = {}
        self._firsts: dict[Node, Node] = {}
        self._meta: dict[str, object] = {}

    @contextlib.contextmanager
    def before(self, node: Node, example: Tensor) -> Iterator[None]:
        """New nodes are in the same pass as `node`, and under the same checkpoint."""
        self._meta = {name: each for name, each in node.meta.items() if name not in internals.META_OF_A_VALUE}
        with self._graph.inserting_before(node), internals.faking(example):
            yield

    def call(self, operator: object, *args: object, **kwargs: object) -> Node:
        key = operator, _frozen(args), _frozen(list(kwargs.items()))
        if key not in self._known:
            node = self._known[key] = self._graph.call_function(operator, args, kwargs)  # type: ignore[arg-type]
            values = torch.fx.map_arg(node.args, lambda each: each.meta["val"])
            node.meta = self._meta | {"val": operator(*values, **kwargs)}  # type: ignore[operator]
        return self._known[key]

    def first_equal_to(self, node: Node) -> Node:
        """Each layer takes its own `edge_index[0]`. One node stands for them all, so that the layers share a sort."""
        if node not in self._firsts:
            first = node
            if is_tensor(node) and not value_of(node).is_floating_point() and internals.is_pure(node):
                args = torch.fx.map_arg((node.args, tuple(node.kwargs.items())), self.first_equal_to)
                first = self._known.setdefault(("as given", node.target, _frozen(args)), node)
            self._firsts[node] = first
        return self._firsts[node]

    def size(self, node: Node, axis: int) -> Size:
        length = value_of(node).shape[axis]
        return length if isinstance(length, int) else self.call(aten.sym_size.int, node, axis)

    def sizes(self, node: Node, axes: slice = slice(None)) -> list[Size]:
        return [self.size(node, axis) for axis in range(value_of(node).ndim)[axes]]

    def reshaped(self, node: Node, shape: Sequence[Size]) -> Node:
        wanted = [each.meta["val"] if isinstance(each, Node) else each for each in shape]
        return node if same(value_of(node).shape, wanted) else self.call(aten.reshape.default, node, list(shape))

    def expanded(self, node: Node, shape: Sequence[Size]) -> Node:
        wanted = [each.meta["val"] if isinstance(each, Node) else each for each in shape]
        return node if same(value_of(node).shape, wanted) else self.call(aten.expand.default, node, list(shape))

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def moved(self, node: Node, source: int, destination: int) -> Node:
        order = [axis for axis in range(value_of(node).ndim) if axis != source]
        return self.permuted(node, [*order[:destination], source, *order[destination:]])

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value_of(node).dtype == dtype else self.call(prims.convert_element_type.default, node, dtype)

    def scalar(self, like: Node, number: float) -> Node:
        value = value_of(like)
        return self.call(aten.full.default, [], number, dtype=value.dtype, device=value.device)

    def where(self, condition: Node, node: Node, otherwise: float) -> Node:
        return self.call(aten.where.self, condition, node, self.scalar(node, otherwise))

    def pointwise(self, packet: internals.Packet, node: Node, other: object) -> Node:
        """A comparison or an arithmetic operator, with a tensor or a number."""
        takes_tensor = is_tensor(other) or packet not in (aten.lt, aten.ge)
        return self.call(packet.Tensor if takes_tensor else packet.Scalar, node, other)

    def wrapped(self, index: Node, length: Size) -> Node:
        """With negative values counted from the end."""
        from_the_end = self.pointwise(aten.add, index, length)
        return self.call(aten.where.self, self.pointwise(aten.lt, index, 0), from_the_end, index)

    def is_within(self, index: Node, length: Size) -> Node:
        return self.call(
            aten.logical_and.default, self.pointwise(aten.ge, index, 0), self.pointwise(aten.lt, index, length)
        )

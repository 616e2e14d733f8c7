"""Sees through the spellings of a gather, of a scatter, and of the scaling between them."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from millpond._options import ScatterOptions
from millpond._torch import internals
from millpond._torch.compiler.builder import Builder, aten, is_tensor, prims, same, value_of

_COPIES = (aten.alias, aten.clone, aten.detach)
_VIEWS = (aten.view, aten._unsafe_view, aten.reshape, aten.unsqueeze, aten.squeeze)
_INDEX_PUTS = (aten.index_put, aten._unsafe_index_put)


def packet_of(node: object) -> object:
    return getattr(node.target, "overloadpacket", None) if isinstance(node, Node) else None


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, length in enumerate(value_of(node).shape) if not internals.is_known(length == 1)]


def vector_along(build: Builder, index: Node, axis: int) -> Node | None:
    """The values of a tensor that varies along no other axis."""
    value, packet = value_of(index), packet_of(index)
    if packet in (*_COPIES, *_VIEWS, aten.expand, aten.repeat):
        given: Any = index.args[0]
        long_axes = _long_axes(given)
        at = long_axes[0] if packet in _VIEWS and len(long_axes) == 1 else axis - value.ndim + value_of(given).ndim
        is_same_axis = packet not in _VIEWS or (len(long_axes) == 1 and _long_axes(index) == [axis])
        if is_same_axis and at >= 0 and same([value_of(given).shape[at]], [value.shape[axis]]):
            return vector_along(build, given, at)
    if any(other != axis and not internals.is_known(value.stride(other) == 0) for other in _long_axes(index)):
        return None
    index = build.first_equal_to(index)
    for other in reversed(range(value.ndim)):
        index = index if other == axis else build.call(aten.select.int, index, other, 0)
    return index


def is_zeros(node: Node) -> bool:
    while packet_of(node) in (*_COPIES, *_VIEWS, aten.expand, aten.permute, prims.convert_element_type):
        node = node.args[0]  # type: ignore[assignment]
    return packet_of(node) is aten.full and bool(node.args[1] == 0)


class Scatter(NamedTuple):
    """As millpond's operator takes it, but with `indices` as yet without its negative values wrapped."""

    result: Node
    base: Node
    indices: Node
    src: Node
    options: ScatterOptions
    wraps: bool = False


def _along(build: Builder, vector: Node, axis: int, rank: int) -> Node:
    return build.reshaped(vector, [*[1] * axis, build.size(vector, 0), *[1] * (rank - axis - 1)])


def _of_ours(node: Node) -> Scatter | None:
    base, index, src, plan, *options = node.args
    results = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]
    is_simple = plan is None and len(results) == 1 and not ScatterOptions(*options).takes_first()  # type: ignore[arg-type]
    return Scatter(results[0], base, index, src, ScatterOptions(*options)) if is_simple else None  # type: ignore[arg-type]


def _by_element(build: Builder, node: Node, given: dict[str, Any]) -> Scatter | None:
    base, index, src = given["self"], given["index"], given["src"]
    reduce = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(
        name := given.get("reduce", "sum"), name
    )
    if not value_of(base).ndim == value_of(index).ndim == value_of(src).ndim > 0:
        return None
    for axis, (covered, whole) in enumerate(zip(value_of(index).shape, value_of(src).shape, strict=True)):
        src = src if same([covered], [whole]) else build.call(aten.slice.Tensor, src, axis, 0, build.size(index, axis))
    options = ScatterOptions(
        "scatter_reduce", given["dim"] % value_of(base).ndim, reduce, given.get("include_self", True)
    )
    return Scatter(node, base, index, src, options)


def _by_slice(build: Builder, node: Node, given: dict[str, Any]) -> Scatter | None:
    base, index, alpha = given["self"], given["index"], given.get("alpha", 1)
    rank = value_of(base).ndim
    if rank == 0 or value_of(index).ndim != 1 or value_of(given["source"]).ndim != rank or isinstance(alpha, Node):
        return None
    options = ScatterOptions("index_add", given["dim"] % rank, alpha=alpha)
    return Scatter(node, base, _along(build, index, options.dim, rank), given["source"], options)


def scatter_of(build: Builder, node: Node) -> Scatter | None:
    """For an operator with one index. index_put is `Subscripted`'s."""
    packet = packet_of(node)
    if packet is torch.ops.millpond.scatter_reduce:
        return _of_ours(node)
    if packet in (aten.scatter_add, aten.scatter_reduce) or node.target is aten.scatter.reduce:
        return _by_element(build, node, internals.arguments_of(node))
    return _by_slice(build, node, internals.arguments_of(node)) if packet is aten.index_add else None


class Subscripted(NamedTuple):
    """`base[indices] += values`."""

    base: Node
    indices: dict[int, Node]  # By axis.
    values: Node
    mask: Node | None

    @staticmethod
    def of(node: Node) -> "Subscripted | None":
        is_masked = packet_of(node) is aten._unsafe_masked_index_put_accumulate
        if not is_masked and packet_of(node) not in _INDEX_PUTS:
            return None
        given = internals.arguments_of(node)
        indices = {axis: index for axis, index in enumerate(given["indices"]) if index is not None}
        device = value_of(node).device
        are_numbers = all(value_of(each).dtype in (torch.int64, torch.int32) for each in indices.values())
        if not (is_masked or given["accumulate"]) or not indices or not are_numbers:
            return None
        if any(value_of(each).device != device for each in (given["values"], *indices.values())):
            return None
        return Subscripted(given["self"], indices, given["values"], given.get("mask"))

    def as_scatter(self, build: Builder, node: Node) -> tuple[Scatter, Sequence[int]]:
        """Into a view of `base` whose indexed axes are one. Also gives the order in which that takes the axes."""
        axes, rank = list(self.indices), value_of(self.base).ndim
        dim = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        others = [axis for axis in range(rank) if axis not in axes]
        order = [*others[:dim], *axes, *others[dim:]]
        base = build.permuted(self.base, order)
        before, after = build.sizes(base, slice(dim)), build.sizes(base, slice(dim + len(axes), None))
        places = self._places(build)
        values = self.values if self.mask is None else build.where(self.mask, self.values, 0)
        picked = [*before, *build.sizes(places), *after]
        values = build.reshaped(values, build.sizes(values, slice(-len(picked), None))) if picked else values
        values = build.expanded(values, picked)
        if value_of(places).ndim != 1:
            places = build.reshaped(places, [-1])
            values = build.reshaped(values, [*before, build.size(places, 0), *after])
        base = base if len(axes) == 1 else build.reshaped(base, [*before, -1, *after])
        index = _along(build, places, dim, len(others) + 1)
        return Scatter(node, base, index, values, ScatterOptions("index_put", dim), len(axes) == 1), order

    def _places(self, build: Builder) -> Node:
        lengths = {axis: build.size(self.base, axis) for axis in self.indices}
        indices = {axis: build.first_equal_to(index) for axis, index in self.indices.items()}
        if self.mask is not None:  # What is masked may be out of range.
            last = {
                axis: each - 1 if isinstance(each, int) else build.call(operator.sub, each, 1)
                for axis, each in lengths.items()
            }
            indices = {
                axis: build.call(
                    aten.clamp_max.default,
                    build.call(aten.clamp_min.default, build.wrapped(index, lengths[axis]), 0),
                    last[axis],
                )
                for axis, index in indices.items()
            }
        if len(indices) == 1:
            return next(iter(indices.values()))
        places = is_good = None
        for axis, given in indices.items():
            index = build.wrapped(build.cast(given, torch.int64), lengths[axis])
            within = build.is_within(index, lengths[axis])
            places = (
                index
                if places is None
                else build.pointwise(aten.add, build.pointwise(aten.mul, places, lengths[axis]), index)
            )
            is_good = within if is_good is None else build.call(aten.logical_and.default, is_good, within)
        assert places is not None and is_good is not None
        return build.where(is_good, places, -1)


class Messages(NamedTuple):
    """`weight[e] * table[source[e]]`, with the edges along the first axis."""

    table: Node
    source: Node
    wraps: bool
    weight: Node | None = None  # It has the first axes of the messages.

    def is_weighed_by_edge_alone(self) -> bool:
        return self.weight is None or value_of(self.weight).ndim == 1


def _gathered(build: Builder, node: Node, axis: int) -> Messages | None:
    packet, source, wraps = packet_of(node), None, False
    if packet not in (
        aten.index,
        aten._unsafe_index,
        aten.index_select,
        aten.embedding,
        aten.gather,
        torch.ops.millpond.gather,
    ):
        return None
    table: Any = node.args[0]
    given, shape, whole = internals.arguments_of(node), value_of(node).shape, value_of(table).shape
    if len(shape) != len(whole) or not same([*shape[:axis], *shape[axis + 1 :]], [*whole[:axis], *whole[axis + 1 :]]):
        return None
    if packet in (aten.index, aten._unsafe_index):
        if [at for at, index in enumerate(given["indices"]) if index is not None] == [axis]:
            source, wraps = given["indices"][axis], True
    elif packet is aten.embedding:
        source = given["indices"] if axis == 0 else None
    elif given["dim"] % len(shape) == axis:
        source = given["index"]
    if (
        source is None
        or value_of(source).dtype not in (torch.int64, torch.int32)
        or value_of(source).device != value_of(node).device
    ):
        return None
    source = vector_along(build, source, axis if value_of(source).ndim > 1 else 0)
    return None if source is None else Messages(build.moved(table, axis, 0), source, wraps)


def _without_expansion(node: Node) -> Node:
    return _without_expansion(node.args[0]) if packet_of(node) is aten.expand else node  # type: ignore[arg-type]


def _scaled(build: Builder, product: Node, axis: int, messages: Messages, factor: Any) -> Messages | None:
    packet: Any = packet_of(product)
    shape, table = value_of(product).shape, messages.table
    if not is_tensor(factor):
        return messages._replace(table=build.pointwise(packet, table, factor))
    if value_of(factor).device != value_of(product).device:
        return None
    has_same_rows = same(value_of(table).shape[1:], [*shape[:axis], *shape[axis + 1 :]])
    others = messages_of(build, factor, axis) if has_same_rows and same(value_of(factor).shape, shape) else None
    other = others[0] if others is not None and len(others) == 1 else None
    is_same_gather = other is not None and other[1:] == (messages.source, messages.wraps, None)
    if other is not None and is_same_gather and same(value_of(other.table).shape, value_of(table).shape):
        return messages._replace(table=build.pointwise(packet, table, other.table))
    factor = _without_expansion(factor)
    factor = build.moved(
        build.reshaped(factor, [*[1] * (len(shape) - value_of(factor).ndim), *build.sizes(factor)]), axis, 0
    )
    long_axes = _long_axes(factor)
    if 0 not in long_axes:
        return messages._replace(table=build.pointwise(packet, table, factor)) if has_same_rows else None
    if long_axes != [0] and not has_same_rows:
        return None
    weight = build.reshaped(factor, build.sizes(factor, slice(long_axes[-1] + 1)))
    if not same(value_of(weight).shape[1:], value_of(table).shape[1 : long_axes[-1] + 1]):
        return None
    if not value_of(weight).is_floating_point():
        weight = build.cast(weight, value_of(product).dtype)
    if packet is aten.div:
        weight = build.call(
            aten.reciprocal.default, build.cast(weight, torch.promote_types(value_of(weight).dtype, torch.float32))
        )
    if messages.weight is not None:
        short, long = sorted((weight, messages.weight), key=lambda each: value_of(each).ndim)
        padding = [1] * (value_of(long).ndim - value_of(short).ndim)
        weight = build.pointwise(aten.mul, long, build.reshaped(short, [*build.sizes(short), *padding]))
    return messages._replace(weight=weight)


def _all_or_none(terms: Sequence[Messages | None]) -> list[Messages] | None:
    return None if None in terms else [each for each in terms if each is not None]


def _weight_rank(terms: Sequence[Messages]) -> int:
    return max(0 if each.weight is None else value_of(each.weight).ndim for each in terms)


def messages_of(build: Builder, node: Node, axis: int) -> list[Messages] | None:
    """The terms whose sum is `node`, which has its edges along `axis`. A table's rows may be of another shape."""
    packet, shape = packet_of(node), value_of(node).shape
    if not value_of(node).is_floating_point():
        return None
    if (gathered := _gathered(build, node, axis)) is not None:
        return [gathered]

    def terms_of(argument: Any) -> list[Messages] | None:
        return (
            messages_of(build, argument, axis)
            if is_tensor(argument) and same(value_of(argument).shape, shape)
            else None
        )

    given: Any = node.args[0] if node.args else None
    if packet in (*_COPIES, aten.expand):
        return terms_of(given)
    if packet is prims.convert_element_type and (terms := terms_of(given)):
        dtype = value_of(node).dtype
        return [each._replace(table=build.cast(each.table, dtype)) if each.weight is None else each for each in terms]
    if packet is aten.neg and (terms := terms_of(given)):
        return [each._replace(table=build.call(aten.neg.default, each.table)) for each in terms]
    if (
        packet in _VIEWS
        and axis == 0
        and same(value_of(given).shape[:1], shape[:1])
        and (terms := messages_of(build, given, 0))
    ):
        row = build.sizes(node, slice(1, None))
        return [
            each._replace(table=build.reshaped(each.table, [build.size(each.table, 0), *row]))
            if each.is_weighed_by_edge_alone()
            else each
            for each in terms
        ]
    if node.target is aten.add.Tensor and not node.kwargs:
        first, second = terms_of(given), terms_of(node.args[1])
        return first + second if first and second else None
    if node.target in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
        orders = [node.args, node.args[::-1]] if packet is aten.mul else [node.args]
        readings = (
            _all_or_none([_scaled(build, node, axis, each, factor) for each in terms])
            for rows, factor in orders
            if (terms := terms_of(rows))
        )
        return min(filter(None, readings), key=_weight_rank, default=None)
    return None

"""Rewrites a graph that holds both passes of a step, before Inductor decides what to save and what to fuse.

Gather, scale and scatter become `aggregate`. Other scatters of floats become our operator, where Inductor would add by
atomics. Our gathers become stock's, which Inductor fuses well.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from millpond import _core
from millpond._torch import internals, routing, runtime
from millpond._torch.compiler.builder import Builder, aten, is_tensor, prims, same, value_of
from millpond._torch.compiler.forms import (
    Messages,
    Scatter,
    Subscripted,
    is_zeros,
    messages_of,
    packet_of,
    scatter_of,
    vector_along,
)
from millpond._torch.graph import MOST_EDGES

_LEAST_SORTED_ENTRIES, _MOST_UNSORTED_ROW_BYTES = 2**16, 32  # Roughly, in scatter/cuda/choose.cu.


def _aggregate(build: Builder, scatter: Scatter, target: Node, messages: Messages) -> Node:
    ours, dim, reduce = torch.ops.millpond, scatter.options.dim, scatter.options.reduce
    counts = sources, _, targets = build.size(messages.table, 0), build.size(target, 0), build.size(scatter.base, dim)
    source = build.wrapped(messages.source, sources) if messages.wraps else messages.source
    target = build.wrapped(target, targets) if scatter.wraps else target
    edges = build.call(ours.sort_edges.compiled, source, target, sources, targets)
    factors = [each for each in (messages.table, messages.weight) if each is not None]
    dtype = functools.reduce(torch.promote_types, (value_of(each).dtype for each in (*factors, scatter.base)))
    x, weight, *_ = *(build.cast(each, dtype) for each in factors), None
    if reduce in ("amax", "amin"):
        out = build.call(
            operator.getitem,
            build.call(ours.aggregate_extremes.compiled, x, None, edges, None, list(counts), reduce),
            0,
        )
    else:
        rank = 1 if weight is None else value_of(weight).ndim
        out = build.call(
            ours.aggregate.compiled, x, weight, None, edges, *[None] * 5, list(counts), rank, reduce, "targets"
        )
    return build.moved(build.reshaped(out, build.sizes(build.moved(scatter.base, dim, 0))), 0, dim)


def _as_their_own_table(build: Builder, scatter: Scatter) -> list[Messages] | None:
    """Messages that must be written out. Where a scatter would sort them, `aggregate` can share its sort."""
    src = value_of(scatter.src)
    if scatter.options.dim != 0 or scatter.options.reduce not in ("sum", "mean") or src.ndim < 2:
        return None
    entries, row, step = (
        internals.example_of(each) or 0 for each in (src.shape[0], math.prod(src.shape[1:]), src.stride(0))
    )
    if (
        not src.is_cuda
        or entries < _LEAST_SORTED_ENTRIES
        or row * src.itemsize <= _MOST_UNSORTED_ROW_BYTES
        or step != row
    ):
        return None
    options = {"start": 0, "step": 1, "dtype": torch.int32, "device": src.device, "requires_grad": False}
    return [Messages(scatter.src, build.call(prims.iota.default, build.size(scatter.src, 0), **options), False)]


def _fused(build: Builder, scatter: Scatter) -> Node | None:
    options, shape, whole = scatter.options, value_of(scatter.src).shape, value_of(scatter.base).shape
    dim, starts_at_zero = options.dim, is_zeros(scatter.base)
    adds = options.passes_self()
    if not adds and (
        options.include_self or not starts_at_zero or options.reduce not in ("sum", "mean", "amax", "amin")
    ):
        return None
    if not same([*shape[:dim], *shape[dim + 1 :]], [*whole[:dim], *whole[dim + 1 :]]):
        return None
    if (target := vector_along(build, scatter.indices, dim)) is None:
        return None
    if not (terms := messages_of(build, scatter.src, dim) or _as_their_own_table(build, scatter)):
        return None
    # The gradient of an extreme compares it with the messages as Inductor rounds them.
    if options.reduce in ("amax", "amin") and _is_more_than_a_gather(scatter.src):
        return None
    parts = [_aggregate(build, scatter, target, each) for each in terms]
    total = functools.reduce(functools.partial(build.pointwise, aten.add), parts)
    total = total if options.alpha == 1 else build.pointwise(aten.mul, total, options.alpha)
    total = total if starts_at_zero else build.pointwise(aten.add, scatter.base, total)
    return build.cast(total, value_of(scatter.base).dtype)


def _is_more_than_a_gather(node: Node) -> bool:
    return packet_of(node) not in (aten.index, aten.index_select, aten.gather, aten.embedding)


def _unfused(build: Builder, scatter: Scatter) -> Node:
    base, index, dim = scatter.base, scatter.indices, scatter.options.dim
    if (vector := vector_along(build, index, dim)) is not None:  # Inductor may have made a copy of an expanded index.
        index = build.reshaped(
            vector, [build.size(vector, 0) if axis == dim else 1 for axis in range(value_of(base).ndim)]
        )
    index = build.wrapped(index, build.size(base, dim)) if scatter.wraps else index
    base = build.expanded(build.scalar(base, 0), build.sizes(base)) if is_zeros(base) else base
    results = build.call(torch.ops.millpond.scatter_reduce.compiled, base, index, scatter.src, None, *scatter.options)
    return build.call(operator.getitem, results, 0)


def _served(build: Builder, node: Node, scatter: Scatter) -> Node | None:
    base, src = value_of(scatter.base), value_of(scatter.src)
    sizes = [internals.example_of(each.numel()) for each in (value_of(scatter.indices), base)]
    if (
        base.dtype != src.dtype
        or base.ndim > _core.MAX_RANK
        or any(size is not None and not 0 < size <= MOST_EDGES for size in sizes)
    ):
        return None
    fused = _fused(build, scatter)
    how = "is kept" if packet_of(node) is torch.ops.millpond.scatter_reduce else "is rewritten to scatter_reduce"
    routing.trace_compiler(
        f"{scatter.options.name} of {list(src.shape)} {how if fused is None else 'is rewritten to aggregate'}"
    )
    return _unfused(build, scatter) if fused is None else fused


def _depends_on_data(node: Node, seen: set[Node]) -> bool:
    if node in seen or not is_tensor(node):
        return False
    seen.add(node)
    return not internals.is_pure(node) or any(_depends_on_data(each, seen) for each in node.all_input_nodes)


def _is_resampling(node: Node, subscripted: Subscripted) -> bool:
    """The gradient of upsampling, padding or unfolding, whose indices are a formula. Inductor fuses that."""
    origin = str(node.meta.get("original_aten", ""))
    is_internal = any(word in origin for word in ("unsafe", "upsample", "pad", "col2im", "unfold"))
    return is_internal and not any(_depends_on_data(index, set()) for index in subscripted.indices.values())


def _replacement_for_subscript(build: Builder, node: Node, subscripted: Subscripted) -> Node | None:
    if _is_resampling(node, subscripted):
        routing.trace_compiler(f"index_put into {list(value_of(node).shape)} is left to Inductor, as it resamples")
        return None
    scatter, order = subscripted.as_scatter(build, node)
    if (result := _served(build, node, scatter)) is None:
        return None
    result = build.reshaped(result, build.sizes(build.permuted(subscripted.base, order)))
    return build.permuted(result, [order.index(axis) for axis in range(len(order))])


def _stock_gather(build: Builder, node: Node) -> Node | None:
    """A bad index gives 0, as in ours."""
    given: dict[str, Any] = internals.arguments_of(node)
    input, dim = given["input"], given["dim"]
    if internals.example_of(value_of(input).numel()) == 0:
        return None
    index = build.cast(given["index"], torch.int64)
    is_good = build.is_within(index, build.size(input, dim))
    index = build.expanded(build.where(is_good, index, 0), given["shape"])
    return build.where(is_good, build.call(aten.gather.default, input, dim, index), 0)


def _rewrite_scatter(build: Builder, node: Node) -> None:
    result, replacement = node, None
    if (subscripted := Subscripted.of(node)) is not None:
        replacement = _replacement_for_subscript(build, node, subscripted) if "gather" in routing.enabled else None
    elif "scatter" in routing.enabled and (scatter := scatter_of(build, node)) is not None:
        result, replacement = scatter.result, _served(build, node, scatter)
    elif getattr(node.target, "namespace", "") == "millpond" and packet_of(node) is not torch.ops.millpond.gather:
        routing.trace_compiler(f"{packet_of(node).__name__} is kept")  # type: ignore[attr-defined]
    if replacement is None:
        return
    if not same(value_of(replacement).stride(), value_of(result).stride()) and result is node:
        replacement = build.call(aten.copy.default, node.args[0], replacement)  # Stock's is laid out like `self`.
    result.replace_all_uses_with(replacement)


def _first_float(node: Node) -> torch.Tensor | None:
    """The first argument of an operator that we might have something to say about."""
    if (
        getattr(node.target, "namespace", "") not in ("aten", "millpond")
        or not node.args
        or not is_tensor(node.args[0])
    ):
        return None
    first = value_of(node.args[0])  # type: ignore[arg-type]
    return first if first.dtype in runtime.FLOATS and first.layout == torch.strided else None


_WATCHED = ("scatter", "index_add", "index_put", "millpond")


def rewrite(module: torch.fx.GraphModule) -> None:
    if internals.is_compiling_ahead_of_time():  # Its packages must load without us.
        return
    graph = module.graph
    watched = [
        (node, first)
        for node in graph.nodes
        if any(word in str(node.target) for word in _WATCHED)
        and (first := _first_float(node)) is not None
        and runtime.can_serve("scatter", first)
    ]
    if not watched:
        return
    build = Builder(graph)
    for node, first in watched:
        with build.before(node, first):
            _rewrite_scatter(build, node)
    graph.eliminate_dead_code()
    build = Builder(graph)
    for node, first in watched:
        if node.users and packet_of(node) is torch.ops.millpond.gather:
            with build.before(node, first):
                if (replacement := _stock_gather(build, node)) is not None:
                    node.replace_all_uses_with(replacement)
    graph.eliminate_dead_code()
    module.recompile()

"""Message passing, and the gathers around it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import millpond
from millpond._bench.workloads import BF16, F32, Problem, Workload, destinations, features

_ARXIV = 169_343, 2_315_598


def _aggregate(name: str, reduce: str, nodes: int, count: int, width: int, kind: str) -> Workload:
    """`millpond` has its edges sorted beforehand, as `sparse` has its matrix. The others gather and scatter."""

    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        x = features((nodes // shrink, width), device, dtype, layout)
        source, target = (destinations(count // shrink, len(x), kind, device) for _ in range(2))
        edges, slots = millpond.Edges(source, target, len(x)), target[:, None].expand(-1, width)

        @functools.cache
        def matrix() -> Tensor:
            pairs = torch.stack([target, source])
            return torch.sparse_coo_tensor(pairs, x.new_ones(len(source)), (len(x), len(x))).to_sparse_csr()

        def call(api: Any, x: Tensor) -> Any:
            if api is millpond:
                return millpond.aggregate(x, edges, reduce)
            return torch.zeros_like(x).scatter_reduce(0, slots, x.index_select(0, source), reduce, include_self=False)

        by_matrix = (lambda x: torch.sparse.mm(matrix(), x)) if reduce == "sum" else None
        return Problem(call, [x], 4 * len(source), 4 * len(source), by_matrix=by_matrix)

    return Workload("graph", name, make, [(F32, "rows"), (BF16, "rows")])


def _rows(
    name: str,
    take: Callable[[Tensor, Tensor], Tensor],
    rows: int,
    picks: int,
    width: int,
    dtypes: Sequence[torch.dtype] = (F32, BF16),
) -> Workload:
    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        x = features((rows // shrink if rows > 4096 else rows, width), device, dtype, layout)
        index = destinations(picks // shrink, len(x), "skewed", device)
        return Problem(lambda _, x: take(x, index), [x], index.nbytes, index.nbytes)

    return Workload("gather", name, make, [(dtype, "rows") for dtype in dtypes])


def _splat(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
    src, side = features((2_000_000 // shrink, 64), device, dtype, layout), 200
    cell = destinations(len(src), side * side, "skewed", device)
    at = cell // side, cell % side
    return Problem(
        lambda _, src: src.new_zeros(side, side, 64).index_put_(at, src, True), [src], 2 * cell.nbytes, 2 * cell.nbytes
    )


def _segments(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
    nodes, count = (each // shrink for each in _ARXIV)
    lengths = destinations(count, nodes, "skewed", device).bincount(minlength=nodes)
    src = features((count, 128), device, dtype, layout)
    return Problem(lambda _, src: torch.segment_reduce(src, "sum", lengths=lengths, unsafe=True), [src])


WORKLOADS = [
    _aggregate("arxiv_sum", "sum", *_ARXIV, 128, "skewed"),
    _aggregate("arxiv_sum_uniform", "sum", *_ARXIV, 128, "uniform"),
    _aggregate("arxiv_mean", "mean", *_ARXIV, 128, "skewed"),
    _aggregate("reddit_sum", "sum", 60_000, 1_500_000, 602, "skewed"),
    _aggregate("forces_sum", "sum", 120_000, 6_000_000, 3, "uniform"),
    _aggregate("products_sum", "sum", 1_200_000, 12_000_000, 48, "skewed"),
    _rows("node_features", lambda x, index: x[index], *_ARXIV, 128),
    _rows("head_scores", lambda x, index: x.index_select(0, index), *_ARXIV, 4),
    _rows("species_table", lambda x, index: x[index], 10, 500_000, 64, [F32]),
    _rows("token_embedding", lambda x, index: torch.nn.functional.embedding(index, x), 50_304, 65_536, 768),
    Workload("gather", "bev_splat", _splat, [(F32, "rows"), (BF16, "rows")]),
    Workload("gather", "node_segments", _segments, [(F32, "rows")]),
]

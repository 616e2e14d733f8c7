"""Reductions of, and gathers to, the runs of a sorted index (coo) or the ranges between pointers (csr)."""

import torch
from torch import Tensor

from millpond.torch_scatter._groups import Groups, Index, counts, group, spread, total, values_of
from millpond.torch_scatter._scatter import scatter_by_name, scatter_max, scatter_mean, scatter_min, scatter_sum


def _last_axis(index: Index) -> int:
    return values_of(index).dim() - 1


def segment_sum_coo(src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """The sum of each run of equal values along the last axis of a sorted index."""
    return scatter_sum(src, index, _last_axis(index), out, dim_size)


def segment_mean_coo(src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """The mean of each run of equal values along the last axis of a sorted index."""
    return scatter_mean(src, index, _last_axis(index), out, dim_size)


def segment_min_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least value of each run of equal values along the last axis of a sorted index, and its position."""
    return scatter_min(src, index, _last_axis(index), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The largest value of each run of equal values along the last axis of a sorted index, and its position."""
    return scatter_max(src, index, _last_axis(index), out, dim_size)


def segment_coo(
    src: Tensor, index: Index, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """The values of segment_sum_coo, segment_mean_coo, segment_min_coo or segment_max_coo."""
    return scatter_by_name("segment_coo", reduce, src, index, _last_axis(index), out, dim_size)


def _segments(indptr: Tensor) -> int:
    return max(indptr.size(-1) - 1, 0)


def _segment_numbers(name: str, indptr: Tensor, length: int) -> Tensor:
    """The segment of each position, or the number of segments for a position that is in none.

    The pointers are counted by a scatter, which also refuses one that is out of range.
    """
    ones = indptr.new_ones([]).expand(indptr.size())
    starts = total(group(name, ones, indptr, -1, None, length + 1), ones)
    numbers = starts.narrow(-1, 0, length).cumsum(-1) - 1
    return numbers.masked_fill(numbers < 0, _segments(indptr))


def _without_the_rest(values: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    """Drops the group of the positions that are in no segment."""
    values = values.narrow(indptr.dim() - 1, 0, _segments(indptr))
    return values.contiguous() if out is None else out.copy_(values)


def _extreme_csr(extreme: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor]:
    dim, size = indptr.dim() - 1, _segments(indptr) + 1
    numbers = _segment_numbers("segment_csr", indptr, src.size(dim))
    if extreme == "min":
        values, positions = scatter_min(src, numbers, dim, None, size)
    else:
        values, positions = scatter_max(src, numbers, dim, None, size)
    return _without_the_rest(values, indptr, out), _without_the_rest(positions, indptr, None)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """The values of segment_sum_csr, segment_mean_csr, segment_min_csr or segment_max_csr."""
    dim, size = indptr.dim() - 1, _segments(indptr) + 1
    numbers = _segment_numbers("segment_csr", indptr, src.size(dim))
    if reduce == "mean" and not src.is_floating_point() and not src.is_complex():
        groups = group("segment_csr", src, numbers, dim, None, size)
        values = total(groups, src.long()).div(counts(groups).clamp(min=1), rounding_mode="trunc").to(src.dtype)
    else:
        values = scatter_by_name("segment_csr", reduce, src, numbers, dim, None, size)
    return _without_the_rest(values, indptr, out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each range along the last axis of `indptr`. It overwrites `out`."""
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each range along the last axis of `indptr`. It overwrites `out`."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The least value of each range along the last axis of `indptr`, and its position. It overwrites `out`."""
    return _extreme_csr("min", src, indptr, out)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The largest value of each range along the last axis of `indptr`, and its position. It overwrites `out`."""
    return _extreme_csr("max", src, indptr, out)


def _groups_to_fill(src: Tensor, index: Index) -> Groups:
    shape = list(src.size())
    shape[_last_axis(index)] = values_of(index).size(-1)
    return group("gather_coo", src.new_empty([]).expand(shape), index, _last_axis(index), src, None)


def gather_coo(src: Tensor, index: Index, out: Tensor | None = None) -> Tensor:
    """The slice of `src` that each value along the last axis of `index` names."""
    values = spread(_groups_to_fill(src, index), src)
    return values if out is None else out.copy_(values)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each slice of `src` over its range in `indptr`. A position in no range keeps `out`, or gets 0."""
    dim, shape = indptr.dim() - 1, list(src.size())
    length = out.size(dim) if out is not None else int(indptr.flatten()[-1]) if indptr.numel() > 0 else 0
    shape[dim] = 1
    padded = torch.cat([src, src.new_zeros(shape)], dim)
    groups = _groups_to_fill(padded, _segment_numbers("gather_csr", indptr, length))
    values = spread(groups, padded)
    return values if out is None else out.copy_(torch.where(groups.indices < _segments(indptr), values, out))

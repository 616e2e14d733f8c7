"""The functions of the torch_scatter package, with its signatures: `import millpond.torch_scatter as torch_scatter`.

Wherever `index` is 1-D it may also be a millpond.ScatterPlan. Without `dim_size` or `out`, the size is read from the
index, which waits for a GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from millpond._options import ScatterOptions
from millpond._scatter import ScatterPlan, along, wrap_dim
from millpond._torch.operators import scatter_into
from millpond._torch.scatter_operators import gather, scatter_with_winners, softmax

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

_Index = Tensor | ScatterPlan


def _spread_over(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """A 1-D index lies along `dim`; any other starts at the first axis."""
    index = along(index, dim, len(shape)) if index.ndim == 1 else index[(..., *[None] * (len(shape) - index.ndim))]
    return index.expand(*shape)


class _Groups:
    """How the elements of a `src` are grouped into targets."""

    def __init__(self, name: str, src: Tensor, index: _Index, dim: int, out: Tensor | None, size: int | None) -> None:
        self.name, self.dim, self.plan = name, wrap_dim(name, dim, src.ndim), None
        size = size if out is None else out.shape[self.dim]
        if isinstance(index, ScatterPlan):
            if size not in (None, index.size):
                raise RuntimeError(f"{name}: the output has length {size}, but must have the plan's size, {index.size}")
            size, (index, self.plan) = index.size, index._index_and_sort()
        if size is None:
            size = int(index.max()) + 1 if index.numel() > 0 else 0
        self.index = _spread_over(index, self.dim, src.shape)
        self.shape = (*src.shape[: self.dim], size, *src.shape[self.dim + 1 :])

    def filled(self, like: Tensor, value: float) -> Tensor:
        return like.new_full((), value).expand(self.shape)

    def reduce_with_winners(self, src: Tensor, reduce: str, empty: float = 0) -> tuple[Tensor, Tensor]:
        options = ScatterOptions(self.name, self.dim, reduce, reduce in ("sum", "prod"))
        return scatter_with_winners(self.filled(src, empty), self.index, src, self.plan, options)

    def reduce(self, src: Tensor, reduce: str, empty: float = 0, into: Tensor | None = None) -> Tensor:
        if into is None:
            values, _ = self.reduce_with_winners(src, reduce, empty)
            return values
        scatter_into(into, True, into, self.index, src, self.plan, ScatterOptions(self.name, self.dim, reduce))
        return into

    def counts(self, dtype: torch.dtype) -> Tensor:
        """With length 1 along the axes over which the index is spread."""
        kept = [length if axis == self.dim or self.index.stride(axis) else 1 for axis, length in enumerate(self.shape)]
        index = self.index[tuple(slice(None if axis == self.dim else length) for axis, length in enumerate(kept))]
        one, options = index.new_ones((), dtype=dtype), ScatterOptions(self.name, self.dim)
        counts, _ = scatter_with_winners(one.new_zeros(kept), index, one.expand(index.shape), self.plan, options)
        return counts

    def spread(self, values: Tensor) -> Tensor:
        return gather(values, self.index, self.plan, self.index.shape, self.dim)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def scatter_sum(
    src: Tensor, index: _Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each group, added to `out` if that is given."""
    return _Groups("scatter_sum", src, index, dim, out, dim_size).reduce(src, "sum", 0, out)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor, index: _Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The product of each group, multiplied into `out` if that is given."""
    return _Groups("scatter_mul", src, index, dim, out, dim_size).reduce(src, "prod", 1, out)


def scatter_mean(
    src: Tensor, index: _Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each group, or 0. A given `out` joins the sum but not the count."""
    groups = _Groups("scatter_mean", src, index, dim, out, dim_size)
    if out is None:
        return groups.reduce(src, "mean")
    counts = groups.counts(torch.int64).clamp(min=1)
    if not src.is_floating_point():
        return out.copy_(groups.reduce(src.long(), "sum").add_(out).div(counts, rounding_mode="floor"))
    return out.copy_((groups.reduce(_widened(src), "sum") + out) / counts)


def _extreme(
    name: str, src: Tensor, index: _Index, dim: int, out: Tensor | None, size: int | None
) -> tuple[Tensor, Tensor]:
    groups = _Groups(f"scatter_{name}", src, index, dim, out, size)
    values, winners = groups.reduce_with_winners(src, f"first_{name}")
    found = winners > 0
    if out is not None:
        found &= ~(out >= values if name == "max" else out <= values) & ~out.isnan()
        values = out.copy_(torch.where(found, values, out))
    return values, torch.where(found, winners.long() - 1, src.shape[groups.dim])


def scatter_min(
    src: Tensor, index: _Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each group and its first position along `dim`; for an empty group, 0 and the length of `src`."""
    return _extreme("min", src, index, dim, out, dim_size)


def scatter_max(
    src: Tensor, index: _Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The largest of each group and its first position along `dim`; for an empty group, 0 and the length of `src`."""
    return _extreme("max", src, index, dim, out, dim_size)


class _Reduced(NamedTuple):
    values: Tensor
    positions: Tensor | None = None  # For a minimum or a maximum.


def _reduced(
    name: str, reduce: str, src: Tensor, index: _Index, dim: int, out: Tensor | None, size: int | None
) -> _Reduced:
    if reduce in ("min", "max"):
        return _Reduced(*_extreme(reduce, src, index, dim, out, size))
    functions = {"sum": scatter_sum, "add": scatter_sum, "mul": scatter_mul, "mean": scatter_mean}
    if reduce not in functions:
        raise ValueError(f"{name}: reduce is {reduce!r}, but must be one of sum, add, mul, mean, min, max")
    return _Reduced(functions[reduce](src, index, dim, out, size))


def scatter(
    src: Tensor,
    index: _Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The values of scatter_sum, scatter_mul, scatter_mean, scatter_min or scatter_max."""
    return _reduced("scatter", reduce, src, index, dim, out, dim_size).values


def _log_softmax(groups: _Groups, src: Tensor) -> Tensor:
    shifted = _widened(src) - groups.spread(groups.reduce(src.detach(), "amax"))
    return shifted - groups.spread(groups.reduce(shifted, "logsumexp"))


def _float_groups(name: str, src: Tensor, index: _Index, dim: int, out: Tensor | None, size: int | None) -> _Groups:
    if not src.is_floating_point():
        raise ValueError(f"{name}: src has dtype {src.dtype}, but must be floating-point")
    return _Groups(name, src, index, dim, out, size)


def scatter_softmax(src: Tensor, index: _Index, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The softmax within each group."""
    groups = _float_groups("scatter_softmax", src, index, dim, None, dim_size)
    # The derivative reads the softmax, so the caller gets a copy that it may change in place.
    return softmax(src, groups.index, groups.plan, groups.shape, groups.dim).clone()


def scatter_log_softmax(
    src: Tensor, index: _Index, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of the softmax within each group. No `eps` is needed, so it is not used."""
    return _log_softmax(_float_groups("scatter_log_softmax", src, index, dim, None, dim_size), src).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: _Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """log(sum(exp(x))) of each group, or 0. A given `out` joins its group. No `eps` is needed, so it is not used."""
    groups = _float_groups("scatter_logsumexp", src, index, dim, out, dim_size)
    if out is None:
        return groups.reduce(src, "logsumexp")
    return out.copy_(torch.logaddexp(_widened(out).clone(), groups.reduce(_widened(src), "logsumexp", -torch.inf)))


def scatter_std(
    src: Tensor,
    index: _Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group, with torch_scatter's 1e-6 added to the count."""
    groups = _float_groups("scatter_std", src, index, dim, out, dim_size)
    wide = _widened(src)
    squares = groups.reduce((wide - groups.spread(groups.reduce(wide, "mean"))).square(), "sum")
    counts = (groups.counts(torch.int64) - int(unbiased)).clamp(min=1).to(wide.dtype)
    deviation = ((squares if out is None else squares + out) / (counts + 1e-6)).sqrt()
    return deviation.to(src.dtype) if out is None else out.copy_(deviation)


def _last_axis(index: _Index) -> int:
    return 0 if isinstance(index, ScatterPlan) else index.ndim - 1


def segment_sum_coo(src: Tensor, index: _Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """The sum of each run of equal values along the last axis of a sorted index."""
    return scatter_sum(src, index, _last_axis(index), out, dim_size)


def segment_mean_coo(src: Tensor, index: _Index, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """The mean of each run of equal values along the last axis of a sorted index."""
    return scatter_mean(src, index, _last_axis(index), out, dim_size)


def segment_min_coo(
    src: Tensor, index: _Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least value of each run of equal values along the last axis of a sorted index, and its position."""
    return scatter_min(src, index, _last_axis(index), out, dim_size)


def segment_max_coo(
    src: Tensor, index: _Index, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The largest value of each run of equal values along the last axis of a sorted index, and its position."""
    return scatter_max(src, index, _last_axis(index), out, dim_size)


def _segment_numbers(indptr: Tensor, length: int) -> Tensor:
    """The segment of each position, or the number of segments for a position that is in none."""
    positions = torch.arange(length, dtype=indptr.dtype, device=indptr.device).expand(*indptr.shape[:-1], length)
    numbers = torch.searchsorted(indptr.contiguous(), positions.contiguous(), right=True) - 1
    return torch.where(numbers < 0, indptr.shape[-1] - 1, numbers)


def _segment_csr(reduce: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> _Reduced:
    dim, count = indptr.ndim - 1, max(indptr.shape[-1] - 1, 0)
    numbers = _segment_numbers(indptr, src.shape[dim])
    values, positions = _reduced("segment_csr", reduce, src, numbers, dim, None, count + 1)
    values = values.narrow(dim, 0, count)
    return _Reduced(
        values.contiguous() if out is None else out.copy_(values),
        None if positions is None else positions.narrow(dim, 0, count).contiguous(),
    )


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each range along the last axis of `indptr`. It overwrites `out`."""
    return _segment_csr("sum", src, indptr, out).values


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each range along the last axis of `indptr`. It overwrites `out`."""
    return _segment_csr("mean", src, indptr, out).values


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The least value of each range along the last axis of `indptr`, and its position. It overwrites `out`."""
    values, positions = _segment_csr("min", src, indptr, out)
    return values, cast(Tensor, positions)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The largest value of each range along the last axis of `indptr`, and its position. It overwrites `out`."""
    values, positions = _segment_csr("max", src, indptr, out)
    return values, cast(Tensor, positions)


segment_add_coo, segment_add_csr = segment_sum_coo, segment_sum_csr


def segment_coo(
    src: Tensor, index: _Index, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """The values of segment_sum_coo, segment_mean_coo, segment_min_coo or segment_max_coo."""
    return _reduced("segment_coo", reduce, src, index, _last_axis(index), out, dim_size).values


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """The values of segment_sum_csr, segment_mean_csr, segment_min_csr or segment_max_csr."""
    return _segment_csr(reduce, src, indptr, out).values


def gather_coo(src: Tensor, index: _Index, out: Tensor | None = None) -> Tensor:
    """The slice of `src` that each value along the last axis of `index` names."""
    dim, length = _last_axis(index), (index._index if isinstance(index, ScatterPlan) else index).shape[-1]
    like = src.new_empty(()).expand(*src.shape[:dim], length, *src.shape[dim + 1 :])
    values = _Groups("gather_coo", like, index, dim, src, None).spread(src)
    return values if out is None else out.copy_(values)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each slice of `src` over its range in `indptr`. Positions in no range get 0."""
    dim = indptr.ndim - 1
    length = out.shape[dim] if out is not None else int(indptr.flatten()[-1]) if indptr.numel() > 0 else 0
    padded = torch.cat([src, src.new_zeros(*src.shape[:dim], 1, *src.shape[dim + 1 :])], dim)
    return gather_coo(padded, _segment_numbers(indptr, length), out)

"""The reductions in those of stock's operators that both ONNX exporters can express."""

import torch
from torch import Tensor


def _count(base: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.zeros_like(base, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))


def _scatter_reduce(base: Tensor, dim: int, index: Tensor, src: Tensor, reduction: str) -> Tensor:
    """The tracing exporter mistakes the shape of this operator's result, so it is stated."""
    return base.scatter_reduce(dim, index, src, reduction).reshape(base.size())


def _extreme(base: Tensor, dim: int, index: Tensor, src: Tensor, extreme: str) -> Tensor:
    """Each group starts from one of its own members, so that no dtype needs its limit named."""
    return _scatter_reduce(base.scatter(dim, index, src), dim, index, src, "a" + extreme)


def reduce(base: Tensor, dim: int, index: Tensor, src: Tensor, reduction: str) -> Tensor:
    """`base` holds what an empty group gives, which for a sum or a product leaves the rest unchanged."""
    index = index.long()
    if reduction == "sum":
        return base.scatter_add(dim, index, src)
    if reduction == "prod":
        return _scatter_reduce(base, dim, index, src, "prod")
    if reduction == "mean":
        sums, count = base.scatter_add(dim, index, src), _count(base, dim, index).clamp(min=1).to(src.dtype)
        return sums / count if src.is_floating_point() else sums.div(count, rounding_mode="floor")
    peaks = _extreme(base, dim, index, src, "max")
    if reduction == "amax":
        return peaks
    peaks = torch.where(peaks.isinf(), torch.zeros_like(peaks), peaks)
    powers = torch.zeros_like(peaks).scatter_add(dim, index, (src - peaks.gather(dim, index)).exp())
    return torch.where(_count(base, dim, index) > 0, peaks + powers.log(), base)


def first_extreme(base: Tensor, dim: int, index: Tensor, src: Tensor, extreme: str) -> tuple[Tensor, Tensor]:
    index = index.long()
    values, places = _extreme(base, dim, index, src, extreme), torch.ones_like(index).cumsum(dim)
    candidates = torch.where(src == values.gather(dim, index), places, places + src.size(dim))
    return values, _extreme(torch.zeros_like(base, dtype=torch.int64), dim, index, candidates, "min")

"""Reductions by an index in any order."""

import torch
from torch import Tensor

from millpond.torch_scatter._groups import Index, counts, first_extreme, group, join, total, widened


def scatter_sum(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each group, added to `out` if that is given."""
    groups = group("scatter_sum", src, index, dim, out, dim_size)
    return total(groups, src) if out is None else join(groups, out, src, "sum")


def scatter_mul(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The product of each group, multiplied into `out` if that is given."""
    groups = group("scatter_mul", src, index, dim, out, dim_size)
    return total(groups, src, "prod", 1.0) if out is None else join(groups, out, src, "prod")


def scatter_mean(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each group, or 0. A given `out` joins the sum but not the count."""
    groups = group("scatter_mean", src, index, dim, out, dim_size)
    if out is None:
        return total(groups, src, "mean")
    members = counts(groups).clamp(min=1)
    if src.is_floating_point() or src.is_complex():
        return out.copy_((total(groups, widened(src)) + out) / members)
    return out.copy_((total(groups, src.long()) + out).div(members, rounding_mode="floor"))


def _extreme(
    extreme: str, src: Tensor, index: Index, dim: int, out: Tensor | None, size: int | None
) -> tuple[Tensor, Tensor]:
    groups = group("scatter_" + extreme, src, index, dim, out, size)
    values, winners = first_extreme(groups, src, extreme)
    found = winners > 0
    if out is not None:
        found = found & ~(out >= values if extreme == "max" else out <= values) & ~out.isnan()
        values = out.copy_(torch.where(found, values, out))
    return values, torch.where(found, winners.long() - 1, src.size(groups.dim))


def scatter_min(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each group and its first position along `dim`; for an empty group, 0 and the length of `src`."""
    return _extreme("min", src, index, dim, out, dim_size)


def scatter_max(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The largest of each group and its first position along `dim`; for an empty group, 0 and the length of `src`."""
    return _extreme("max", src, index, dim, out, dim_size)


def scatter_by_name(
    name: str, reduce: str, src: Tensor, index: Index, dim: int, out: Tensor | None, size: int | None
) -> Tensor:
    if reduce in ["sum", "add"]:
        return scatter_sum(src, index, dim, out, size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, size)
    if reduce not in ["min", "max"]:
        raise ValueError(f"{name}: reduce is '{reduce}', but must be one of sum, add, mul, mean, min, max")
    if out is None:  # Its positions would take three more passes.
        values, _ = first_extreme(group("scatter_" + reduce, src, index, dim, None, size), src, reduce)
    else:
        values, _ = _extreme(reduce, src, index, dim, out, size)
    return values


def scatter(
    src: Tensor,
    index: Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The values of scatter_sum, scatter_mul, scatter_mean, scatter_min or scatter_max."""
    return scatter_by_name("scatter", reduce, src, index, dim, out, dim_size)

"""torch_scatter.composite: what is made of several reductions."""

import torch
from torch import Tensor

from millpond._windows import flag
from millpond.torch_scatter._groups import Groups, Index, counts, group, needs_stock_operators, spread, total, widened

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def _float_groups(name: str, src: Tensor, index: Index, dim: int, out: Tensor | None, size: int | None) -> Groups:
    if not src.is_floating_point():
        raise ValueError(f"{name}: src has dtype {src.dtype}, but must be floating-point")
    return group(name, src, index, dim, out, size)


def _log_softmax(groups: Groups, src: Tensor) -> Tensor:
    shifted = widened(src) - spread(groups, total(groups, src.detach(), "amax"))
    return shifted - spread(groups, total(groups, shifted, "logsumexp"))


def scatter_softmax(src: Tensor, index: Index, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The softmax within each group. As in torch.softmax, a group that is all -inf is NaN."""
    groups = _float_groups("scatter_softmax", src, index, dim, None, dim_size)
    if needs_stock_operators():
        return _log_softmax(groups, src).exp().to(src.dtype)
    softmax: Tensor = torch.ops.millpond.scatter_softmax(src, groups.indices, groups.plan, groups.shape, groups.dim)
    return softmax.clone()  # The derivative reads it, and the caller may change the result in place.


def scatter_log_softmax(
    src: Tensor, index: Index, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of the softmax within each group. No `eps` is needed, so it is not used."""
    return _log_softmax(_float_groups("scatter_log_softmax", src, index, dim, None, dim_size), src).to(src.dtype)


def scatter_logsumexp(
    src: Tensor, index: Index, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None, eps: float = 1e-12
) -> Tensor:
    """log(sum(exp(x))) of each group, or 0. A given `out` joins its group. No `eps` is needed, so it is not used."""
    groups = _float_groups("scatter_logsumexp", src, index, dim, out, dim_size)
    if out is None:
        return total(groups, src, "logsumexp").clone()  # As for the softmax.
    return out.copy_(torch.logaddexp(widened(out).clone(), total(groups, widened(src), "logsumexp", float("-inf"))))


def scatter_std(
    src: Tensor,
    index: Index,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group, with torch_scatter's 1e-6 added to the count."""
    if not torch.jit.is_scripting():
        unbiased = flag("scatter_std", "unbiased", unbiased)
    groups, wide = _float_groups("scatter_std", src, index, dim, out, dim_size), widened(src)
    squares = total(groups, (wide - spread(groups, total(groups, wide, "mean"))).square())
    divisors = (counts(groups) - int(unbiased)).clamp(min=1).to(wide.dtype) + 1e-6
    variance = (squares if out is None else squares + out) / divisors
    is_flat = variance == 0  # As in torch.std its gradient is 0, where that of the root is infinite.
    deviation = variance.masked_fill(is_flat, 1.0).sqrt().masked_fill(is_flat, 0.0)
    return deviation.to(src.dtype) if out is None else out.copy_(deviation)

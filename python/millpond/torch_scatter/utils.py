"""torch_scatter.utils."""

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands `src` to the shape of `other`. A vector lies along `dim`; anything else starts at the first axis."""
    before = dim % max(other.dim(), 1) if src.dim() == 1 else 0
    after = other.dim() - src.dim() - before
    if before > 0 or after > 0:
        src = src.view([1] * before + list(src.size()) + [1] * after)
    return src.expand(other.size())

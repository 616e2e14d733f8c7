"""What the public functions need of PyTorch. millpond._arrays has the same names for other libraries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from millpond._torch.pool import lp_pool, max_unpool
from millpond._torch.pool_fused import avg_pool, max_pool
from millpond._torch.roi import number_boxes, roi_pool
from millpond._torch.scatter_fused import assign, scatter, scatter_plan

__all__ = [
    "assign",
    "avg_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "no_entries",
    "number_boxes",
    "promoted_by_autocast",
    "random_like",
    "roi_pool",
    "scatter",
    "scatter_plan",
    "widened_by_autocast",
]

_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def widened_by_autocast(tensor: Tensor | None, on_cpu: bool = True, on_gpu: bool = False) -> Tensor | None:
    """For the operators that autocast runs in float32."""
    if tensor is None or tensor.is_meta or tensor.dtype not in _AUTOCAST_TYPES:
        return tensor
    widens = (on_cpu if tensor.is_cpu else on_gpu) and torch.is_autocast_enabled(tensor.device.type)
    return tensor.float() if widens else tensor


def promoted_by_autocast(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For the operators that a GPU's autocast runs in the wider of two types."""
    on = not first.is_cpu and not first.is_meta and torch.is_autocast_enabled(first.device.type)
    if on and first.dtype in _AUTOCAST_TYPES and second.dtype in _AUTOCAST_TYPES:
        return first.float(), second.float()
    return first, second


def random_like(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, dtype=like.dtype, device=like.device)


def no_entries(self: Tensor, index: Tensor, src: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """An empty index may have any rank and dtype. These are an index and a src that fit `self` and mean the same."""
    shape = [0 if axis == dim else length for axis, length in enumerate(self.shape or (1,))]
    return index.new_empty(shape, dtype=torch.int64), src[:0].reshape(shape)

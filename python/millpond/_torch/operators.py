"""The `Operators` of millpond._frameworks, for PyTorch. Importing this defines torch.ops.millpond."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from millpond._torch import definitions, internals
from millpond._torch.graph import aggregate, edge_dot, reverse_edges, sort_edges
from millpond._torch.internals import certainly, is_saving_a_program, outlives_the_call
from millpond._torch.pool import avg_pool, lp_pool, lp_pool_by_variable, max_pool, max_pool_with_indices, max_unpool
from millpond._torch.primitive import needs_gradient as trains
from millpond._torch.primitive import same_library
from millpond._torch.roi import number_boxes, roi_pool
from millpond._torch.scatter import own_copy, scatter_into, sort
from millpond._torch.scatter_operators import scatter

__all__ = [
    "aggregate",
    "as_index",
    "as_size",
    "avg_pool",
    "certainly",
    "edge_dot",
    "is_saving_a_program",
    "is_variable",
    "lp_pool",
    "lp_pool_by_variable",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "moved",
    "no_entries",
    "number_boxes",
    "outlives_the_call",
    "own_copy",
    "promoted_by_autocast",
    "random_like",
    "reverse_edges",
    "roi_pool",
    "scatter",
    "scatter_into",
    "sort",
    "sort_edges",
    "trains",
    "widened_by_autocast",
]

definitions.define_all()

_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def widened_by_autocast(tensor: Tensor | None, on_cpu: bool = True, on_gpu: bool = False) -> Tensor | None:
    if tensor is None or tensor.is_meta or tensor.dtype not in _AUTOCAST_TYPES:
        return tensor
    widens = (on_cpu if tensor.is_cpu else on_gpu) and torch.is_autocast_enabled(tensor.device.type)
    return tensor.float() if widens else tensor


def promoted_by_autocast(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    on = not first.is_cpu and not first.is_meta and torch.is_autocast_enabled(first.device.type)
    if on and first.dtype in _AUTOCAST_TYPES and second.dtype in _AUTOCAST_TYPES:
        return first.float(), second.float()
    return first, second


def as_index(name: str, like: Tensor, index: object) -> Tensor:
    if isinstance(index, (list, tuple)):
        return torch.tensor(index, dtype=None if index else torch.int64, device=like.device)
    return same_library(name, index)


def as_size(size: int) -> int:
    return size if isinstance(size, (int, torch.SymInt)) else operator.index(size)


def moved(tensor: Tensor, device: object) -> Tensor:
    return tensor.to(device=device)  # type: ignore[call-overload, no-any-return]


def is_variable(exponent: object) -> bool:
    if not isinstance(exponent, Tensor):
        return False
    return exponent.ndim > 0 or exponent.requires_grad or not internals.are_plain(exponent)


def random_like(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, dtype=like.dtype, device=like.device)


def no_entries(self: Tensor, index: Tensor, src: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    shape = [0 if axis == dim else length for axis, length in enumerate(self.shape or (1,))]
    return index.new_empty(shape, dtype=torch.int64), src[:0].reshape(shape)

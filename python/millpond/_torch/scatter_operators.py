"""Calls of the scatter family's operators, which are defined in scatter.py and of which their derivatives are made."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from millpond._options import ScatterOptions
from millpond._torch import internals
from millpond._torch.primitive import same_library


def scatter_with_winners(
    self: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, options: ScatterOptions
) -> tuple[Tensor, Tensor]:
    """The second result is 1 + each target's winner, for the reductions that have one."""
    return cast("tuple[Tensor, Tensor]", torch.ops.millpond.scatter_reduce.default(self, index, src, plan, *options))


def scatter(self: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, options: ScatterOptions) -> Tensor:
    return scatter_with_winners(self, index, same_library(options.name, src), plan, options)[0]


def gather(input: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], dim: int) -> Tensor:
    """Gives each element of a `src` of this shape the value of its target."""
    return cast(Tensor, torch.ops.millpond.gather.default(input, index, plan, shape, dim))


def gather_backward(grad: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], dim: int) -> Tensor:
    return scatter(grad.new_zeros(()).expand(shape), index, grad, dense(plan), ScatterOptions("gather", dim))


def softmax(src: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], dim: int) -> Tensor:
    """Within each group. `shape` is that of the targets."""
    return cast(Tensor, torch.ops.millpond.scatter_softmax.default(src, index, plan, shape, dim))


def is_dense(tensor: Tensor) -> bool:
    """Whether it is laid out and aligned as a new one would be."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def dense(vector: Tensor | None) -> Tensor | None:
    """A hook may hand a tensor back with other strides, or at any address."""
    if vector is None or not internals.are_plain(vector) or is_dense(vector):
        return vector
    return vector.clone(memory_format=torch.contiguous_format)

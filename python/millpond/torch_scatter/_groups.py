"""How the elements of a `src` are grouped into targets, and the few operations on groups of which all else is made.

Everything in this package keeps to the part of Python that TorchScript compiles.
"""

import sys
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from millpond._options import ScatterOptions
from millpond._scatter import ScatterPlan
from millpond._torch.operators import scatter_into
from millpond.torch_scatter import _stock
from millpond.torch_scatter.utils import broadcast

if TYPE_CHECKING:
    Index: TypeAlias = Tensor | ScatterPlan
else:
    Index = Tensor  # A scripted function takes no plan.


class Groups(NamedTuple):
    name: str
    indices: Tensor  # In the shape of `src`.
    plan: Tensor | None
    dim: int
    shape: list[int]  # Of the targets.


def values_of(index: Index) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript leaves this branch out only if the test stands alone)
        if isinstance(index, ScatterPlan):
            values: Tensor = index._index
            return values
    assert isinstance(index, Tensor), "index must be a tensor or a ScatterPlan"
    return index


def group(name: str, src: Tensor, index: Index, dim: int, out: Tensor | None, size: int | None) -> Groups:
    rank = max(src.dim(), 1)
    if dim < -rank or dim >= rank:
        raise IndexError(f"{name}: dim is {dim}, but must be from {-rank} to {rank - 1}")
    dim = dim % rank
    if out is not None:
        size = out.size(dim)
    plan: Tensor | None = None
    if not torch.jit.is_scripting():  # noqa: SIM102
        if isinstance(index, ScatterPlan):
            if size not in (None, index.size):
                raise RuntimeError(f"{name}: the output has length {size}, but must have the plan's size, {index.size}")
            size, (_, plan) = index.size, index._index_and_sort()
    indices = values_of(index)
    if size is None:
        size = int(indices.max()) + 1 if indices.numel() > 0 else 0
    shape = list(src.size())
    shape[dim] = size
    return Groups(name, broadcast(indices, src, dim), plan, dim, shape)


@torch.jit.unused
def _is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def needs_stock_operators() -> bool:
    if torch.jit.is_scripting():
        return False
    else:
        return _is_for_onnx()


def _reduce_into_copy(groups: Groups, base: Tensor, src: Tensor, reduce: str, joins: bool) -> tuple[Tensor, Tensor]:
    values, winners = torch.ops.millpond.scatter_reduce(
        base, groups.indices, src, groups.plan, groups.name, groups.dim, reduce, joins, 1
    )
    return values, winners


def total(groups: Groups, src: Tensor, reduce: str = "sum", empty: float = 0.0) -> Tensor:
    """The sum, product, mean, amax or logsumexp of each group, or `empty`."""
    base = src.new_full([], empty).expand(groups.shape)
    if needs_stock_operators():
        return _stock.reduce(base, groups.dim, groups.indices, src, reduce)
    if src.is_complex() and reduce in ["sum", "mean"]:
        parts = torch.view_as_real(src.resolve_conj())
        indices = groups.indices.unsqueeze(-1).expand(parts.size())
        pairs = Groups(groups.name, indices, groups.plan, groups.dim, groups.shape + [2])  # noqa: RUF005
        sums, _ = _reduce_into_copy(pairs, parts.new_zeros([]).expand(pairs.shape), parts, reduce, reduce == "sum")
        return torch.view_as_complex(sums)
    values, _ = _reduce_into_copy(groups, base, src, reduce, reduce in ["sum", "prod"])
    return values


def join(groups: Groups, out: Tensor, src: Tensor, reduce: str) -> Tensor:
    """Adds or multiplies each group into `out`."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not needs_stock_operators() and not src.is_complex():
            options = ScatterOptions(groups.name, groups.dim, reduce)
            scatter_into(out, True, out, groups.indices, src, groups.plan, options)
            return out
    if needs_stock_operators() or src.is_complex():
        return out.add_(total(groups, src)) if reduce == "sum" else out.mul_(total(groups, src, reduce, 1.0))
    values, _ = _reduce_into_copy(groups, out.clone(), src, reduce, True)
    return out.copy_(values)


def first_extreme(groups: Groups, src: Tensor, extreme: str) -> tuple[Tensor, Tensor]:
    """The min or max of each group, or 0; and 1 + its first position along `dim`, or 0."""
    base = src.new_zeros([]).expand(groups.shape)
    if needs_stock_operators():
        return _stock.first_extreme(base, groups.dim, groups.indices, src, extreme)
    return _reduce_into_copy(groups, base, src, "first_" + extreme, False)


def counts(groups: Groups) -> Tensor:
    """With length 1 along the axes over which the index is spread."""
    indices, shape = groups.indices, list(groups.shape)
    for axis in range(indices.dim()):
        if axis != groups.dim and indices.size(axis) > 1 and indices.stride(axis) == 0:
            indices = indices.narrow(axis, 0, 1)
            shape[axis] = 1
    ones = indices.new_ones([], dtype=torch.int64).expand(indices.size())
    return total(Groups(groups.name, indices, groups.plan, groups.dim, shape), ones)


def spread(groups: Groups, values: Tensor) -> Tensor:
    """Gives each member the value of its group."""
    if needs_stock_operators() or values.is_complex():
        return values.gather(groups.dim, groups.indices.long())
    members: Tensor = torch.ops.millpond.gather(values, groups.indices, groups.plan, groups.indices.size(), groups.dim)
    return members


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in [torch.float16, torch.bfloat16] else tensor

"""Scatter reductions and their transpose, the gather, with derivatives of any order built from those two.

Ordinary training does not come this way: scatter_fused.py has a faster first derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from millpond import _core
from millpond._scatter import along
from millpond._torch.primitive import absent, batch_first, primitive
from millpond._torch.runtime import runtimes_of

runtime_for = runtimes_of("scatter")
TAKES_FIRST = ("first_max", "first_min")
_Saved = Sequence[Any]


def scatter_sum(self: Tensor, index: Tensor, src: Tensor, dim: int) -> Any:
    return scatter_reduce(self, index, src, None, "scatter_add", dim, "sum", True, 1)[0]


def saved_for(reduce: str, include_self: bool, self: Tensor, src: Tensor, out: Tensor) -> tuple[Any, Any, Any]:
    """Those of (src, out, self) that the derivative reads."""
    if reduce in ("sum", "mean", *TAKES_FIRST):
        return None, None, None
    return src, out if reduce != "prod" else None, self if include_self else None


class Slopes:
    """The derivative of each target by its members: `of_self` and `of_src`, in at least float32.

    They are made of differentiable operators, so products and logsumexp get their higher derivatives from them.
    """

    def __init__(self, ctx: Any, like: Tensor, index: Tensor, winners: Tensor, saved: _Saved) -> None:
        _, self.dim, reduce, include_self, alpha = ctx.how
        self.index, self.src_shape = index, ctx.src_shape
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        self.zeros = torch.zeros(ctx.shape, dtype=self.dtype, device=like.device)
        widened: list[Any] = [None if each is None else each.to(self.dtype) for each in saved]
        src, out, base = widened
        self.of_self: Any = 1
        self.of_src: Any = alpha
        if reduce == "sum" and include_self:
            return
        count = self.total(self.zeros.new_ones(()).expand(self.src_shape))
        if reduce == "mean":
            self.of_self = 1 / (count + include_self).clamp(min=1)
            self.of_src = self.spread(self.of_self)
        elif reduce in TAKES_FIRST:
            places = torch.arange(1, self.src_shape[self.dim] + 1, device=like.device)
            self.of_src = (self.spread(winners) == along(places, self.dim, len(ctx.shape))).to(self.dtype)
        elif reduce == "logsumexp":
            powers = (src - self.spread(out.detach())).exp()  # Normalised again, as `out` is rounded.
            self.of_src = powers / self.spread(self.total(powers))
        elif reduce == "prod":
            self._of_product(base if include_self else self.zeros + 1, src)
        elif reduce != "sum":
            self._of_extreme(base, src, out)
        self.of_self = torch.where(count == 0, 1, self.of_self if include_self else self.zeros)

    def total(self, values: Tensor, base: Tensor | None = None) -> Any:
        return scatter_sum(self.zeros if base is None else base, self.index, values, self.dim)

    def spread(self, values: Tensor) -> Any:
        return gather(values, self.index, None, self.src_shape, self.dim)

    def _of_extreme(self, base: Any, src: Any, out: Any) -> None:
        own = self.zeros if base is None else (base == out).to(self.dtype)
        ties = (src == self.spread(out.detach())).to(self.dtype)
        share = torch.where(out.isnan(), torch.nan, 1 / self.total(ties, own).clamp(min=1))
        self.of_self, self.of_src = own * share, ties * self.spread(share)

    def _of_product(self, base: Any, src: Any) -> None:
        def parts(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            zero = values == 0
            return torch.where(zero, 1, values), zero.to(self.dtype), torch.where(zero, values, 0)

        def product_of_others(whole: Sequence[Tensor], own: Sequence[Tensor]) -> Tensor:
            # A lone other zero stays in the product as a variable, so that the derivative by it survives.
            zeros = whole[1] - own[1]
            return whole[0] / own[0] * torch.where(zeros == 0, 1, torch.where(zeros == 1, whole[2] - own[2], 0))

        own, members = parts(base), parts(src)
        product = scatter_reduce(own[0], self.index, members[0], None, "scatter_reduce", self.dim, "prod", True, 1)[0]
        whole = (product, self.total(members[1], own[1]), self.total(members[2], own[2]))
        self.of_self = product_of_others(whole, own)
        self.of_src = product_of_others([self.spread(each) for each in whole], members)


def gradients(ctx: Any, grad: Tensor, index: Tensor, winners: Tensor, saved: _Saved) -> tuple[Tensor, None, Tensor]:
    if tuple(ctx.how[2:]) == ("sum", True, 1):
        return grad, None, gather(grad, index, None, ctx.src_shape, ctx.how[1])
    slopes = Slopes(ctx, grad, index, winners, saved)
    return (
        (grad * slopes.of_self).to(grad.dtype),
        None,
        (slopes.spread(grad.to(slopes.dtype)) * slopes.of_src).to(grad.dtype),
    )


class ScatterReduce:
    """The second output is 1 + each target's winner, for the reductions that have one."""

    @staticmethod
    def compute(self: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, *how: Any) -> tuple[Tensor, Any]:
        out, record, _ = _core.scatter_reduce(
            runtime_for(self), self, index, src, None, plan, how[2] in TAKES_FIRST, how
        )
        return out, winners_in(record, out, how[2])

    @staticmethod
    def fake(self: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, *how: Any) -> tuple[Tensor, Tensor]:
        out = self.new_empty(self.shape)
        return out, torch.empty_like(out, dtype=torch.int32) if how[2] in TAKES_FIRST else absent(out)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: tuple[Tensor, Tensor]) -> _Saved:
        self, index, src, _, *ctx.how = args
        ctx.shape, ctx.src_shape = self.shape, src.shape
        return index, output[1], *saved_for(ctx.how[2], ctx.how[3], self, src, output[0])

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return gradients(ctx, grad, saved[0], saved[1], saved[2:])

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, of_self: Tensor, _: None, of_src: Tensor, *rest: None) -> tuple[Tensor, None]:
        slopes = Slopes(ctx, of_src, saved[0], saved[1], saved[2:])
        tangent = slopes.total(of_src.to(slopes.dtype) * slopes.of_src, of_self.to(slopes.dtype) * slopes.of_self)
        return tangent.to(of_src.dtype), None

    @staticmethod
    def vmap(
        size: int, dims: Any, self: Tensor, index: Tensor, src: Tensor, plan: Any, name: str, dim: int, *rest: Any
    ) -> Any:
        self, index, src = (batch_first(*each, size) for each in zip((self, index, src), dims, strict=False))
        return scatter_reduce(self, index, src, None, name, dim + 1, *rest)


def winners_in(record: Tensor | None, out: Tensor, reduce: str) -> Tensor | None:
    if reduce not in TAKES_FIRST:
        return None
    return out.new_empty(out.shape, dtype=torch.int32) if record is None else record.view(out.shape)


class Gather:
    """Gives each element of a `src` of this shape the value of its target."""

    @staticmethod
    def compute(input: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], dim: int) -> Any:
        how = ("gather", dim, "sum", True, 1)
        return _core.scatter_backward(runtime_for(input), input, index, shape, plan, (None,) * 4, False, how)

    @staticmethod
    def fake(input: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], *_: Any) -> Tensor:
        return input.new_empty(shape)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Tensor) -> _Saved:
        ctx.shape, ctx.src_shape, ctx.dim = args[0].shape, args[3], args[4]
        return args[1], args[2]

    @staticmethod
    def backward(ctx: Any, saved: _Saved, grad: Tensor) -> tuple[Tensor]:
        zeros = grad.new_zeros(()).expand(ctx.shape)
        return (scatter_reduce(zeros, saved[0], grad, saved[1], "gather", ctx.dim, "sum", True, 1)[0],)

    @staticmethod
    def jvp(ctx: Any, saved: _Saved, tangent: Tensor, *_: Any) -> Any:
        return gather(tangent, saved[0], saved[1], ctx.src_shape, ctx.dim)

    @staticmethod
    def vmap(size: int, dims: Any, input: Tensor, index: Tensor, plan: Any, shape: Sequence[int], dim: int) -> Any:
        return gather(
            batch_first(input, dims[0], size), batch_first(index, dims[1], size), None, [size, *shape], dim + 1
        )


scatter_reduce = primitive(
    ScatterReduce,
    "scatter_reduce(Tensor self, Tensor index, Tensor src, Tensor? plan, str name, int dim, str reduce, "
    "bool include_self, Scalar alpha) -> (Tensor, Tensor)",
)
gather = primitive(Gather, "gather(Tensor input, Tensor index, Tensor? plan, SymInt[] shape, int dim) -> Tensor")

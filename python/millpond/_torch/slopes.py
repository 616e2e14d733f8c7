"""The derivative of a scatter reduction, made of differentiable operators.

It serves forward mode, higher derivatives, tracers and subclasses. Ordinary training has the core's one-pass gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from millpond._options import ScatterOptions, ScatterSaved
from millpond._torch.internals import certainly
from millpond._torch.scatter_operators import gather, scatter


class _Product(NamedTuple):
    """Members of a product, or a whole one."""

    of_non_zeros: Tensor
    zeros: Tensor  # Their number.
    zero: Tensor  # Their sum. A lone zero stays in the product as a variable, so that the derivative by it survives.


class Slopes:
    """The derivative of each target by its members: `of_self` and `of_src`, in at least float32."""

    def __init__(
        self, like: Tensor, saved: ScatterSaved, shape: Sequence[int], src_shape: Sequence[int], options: ScatterOptions
    ) -> None:
        self.index, self.src_shape, self.dim = saved.indices, src_shape, options.dim
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        self.zeros = torch.zeros(shape, dtype=self.dtype, device=like.device)
        self.of_self: Tensor | float = 1
        self.of_src: Tensor | float = options.alpha
        if options.passes_self():
            return
        count = self._count(shape)
        if options.reduce == "mean":
            self.of_self = 1 / (count + options.include_self).clamp(min=1)
            self.of_src = self.spread(self.of_self)
        elif options.takes_first():
            places = torch.arange(1, src_shape[self.dim] + 1, device=like.device)
            places = places.view(-1, *[1] * (len(shape) - self.dim - 1))
            self.of_src = (self.spread(saved.record.reshape(shape)) == places).to(self.dtype)
        elif options.reads_values():
            self._of_values(options.reduce, saved)
        self.of_self = torch.where(count == 0, 1, self.of_self if options.include_self else self.zeros)

    def _count(self, shape: Sequence[int]) -> Tensor:
        """Each target's members, counted once along the axes on which the index does not vary."""
        if certainly(self.zeros.numel() == 0):
            return self.zeros
        index, targets, members = self.index, list(shape), list(self.src_shape)
        for axis, (length, step) in enumerate(zip(index.shape, index.stride(), strict=True)):
            if (
                axis != self.dim
                and certainly(members[axis] == targets[axis])
                and (certainly(length == 1) or certainly(step == 0))
            ):
                index, targets[axis], members[axis] = index[(slice(None),) * axis + (slice(1),)], 1, 1
        zero, options = self.zeros.new_zeros(()), ScatterOptions("scatter_reduce", self.dim)
        return scatter(zero.expand(targets), index, (zero + 1).expand(members), None, options).expand(shape)

    def total(self, values: Tensor, base: Tensor | None = None, reduce: str = "sum") -> Tensor:
        options = ScatterOptions("scatter_reduce", self.dim, reduce)
        return scatter(self.zeros if base is None else base, self.index, values, None, options)

    def spread(self, values: Tensor) -> Tensor:
        return gather(values, self.index, None, self.src_shape, self.dim)

    def _of_values(self, reduce: str, saved: ScatterSaved) -> None:
        src, base = saved.src.to(self.dtype), None if saved.self is None else saved.self.to(self.dtype)
        if reduce == "prod":
            return self._of_product(self.zeros + 1 if base is None else base, src)
        out = saved.out.to(self.dtype).detach()
        if reduce == "logsumexp":
            powers = (src - self.spread(out)).exp()  # Normalised again, as `out` is rounded.
            self.of_src = powers / self.spread(self.total(powers))
            return None
        own = self.zeros if base is None else (base == out).to(self.dtype)
        ties = (src == self.spread(out)).to(self.dtype)
        share = torch.where(out.isnan(), torch.nan, 1 / self.total(ties, own).clamp(min=1))
        self.of_self, self.of_src = own * share, ties * self.spread(share)
        return None

    def _of_product(self, base: Tensor, src: Tensor) -> None:
        def parts(values: Tensor) -> _Product:
            is_zero = values == 0
            return _Product(torch.where(is_zero, 1, values), is_zero.to(self.dtype), torch.where(is_zero, values, 0))

        def of_others(whole: _Product, own: _Product) -> Tensor:
            zeros, others = whole.zeros - own.zeros, whole.of_non_zeros / own.of_non_zeros
            beside_a_zero = torch.where(others.isinf(), 0, others) * torch.where(zeros == 1, whole.zero - own.zero, 0)
            return torch.where(zeros == 0, others, beside_a_zero)

        own, members = parts(base), parts(src)
        whole = _Product(
            self.total(members.of_non_zeros, own.of_non_zeros, "prod"),
            self.total(members.zeros, own.zeros),
            self.total(members.zero, own.zero),
        )
        self.of_self = of_others(whole, own)
        self.of_src = of_others(_Product(*map(self.spread, whole)), members)

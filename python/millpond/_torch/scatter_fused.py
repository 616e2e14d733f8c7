"""Scatter reductions on plain tensors: in place or not, with a one-pass gradient that reuses the sort."""

from typing import Any

import torch
from torch import Tensor

from millpond import _core
from millpond._scatter import ScatterOptions
from millpond._torch import internals
from millpond._torch.primitive import needs_gradient
from millpond._torch.scatter import (
    TAKES_FIRST,
    ScatterReduce,
    gather,
    gradients,
    runtime_for,
    saved_for,
    scatter_reduce,
    winners_in,
)


class FusedScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, self: Tensor, index: Tensor, src: Tensor, plan: Any, how: Any, in_place: bool) -> Any:
        reads_self = saved_for(how[2], how[3], self, src, self)[2] is not None
        if in_place:
            assert not reads_self, "the gradient would read what the update overwrote"
            ctx.mark_dirty(self)
        out, record, plan = _core.scatter_reduce(
            runtime_for(self), self, index, src, self if in_place else None, plan, True, how
        )
        ctx.how, ctx.shape, ctx.src_shape = how, self.shape, src.shape
        ctx.save_for_backward(index, record, plan, *saved_for(how[2], how[3], self, src, out))
        ctx.set_materialize_grads(False)
        return (out, winners_in(record, out, how[2])) if how[2] in TAKES_FIRST else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        index, record, plan, *saved = ctx.saved_tensors
        if torch.is_grad_enabled() or not internals.are_plain(grad):
            winners: Any = record.view(ctx.shape) if ctx.how[2] in TAKES_FIRST and record is not None else None
            return *gradients(ctx, grad, index, winners, saved), None, None, None

        def gradient(of_self: bool) -> Any:
            kept = (record, *saved)
            return _core.scatter_backward(runtime_for(grad), grad, index, ctx.src_shape, plan, kept, of_self, ctx.how)

        passes_through = ctx.how[2] == "sum" and ctx.how[3]
        of_self = None if not ctx.needs_input_grad[0] else grad if passes_through else gradient(True)
        return of_self, None, gradient(False) if ctx.needs_input_grad[2] else None, None, None, None


_fused_scatter = internals.plain_apply(FusedScatter)


class FusedSoftmax(torch.autograd.Function):
    """The softmax of each group is the gradient of its logsumexp, so it takes the same two kernels."""

    @staticmethod
    def forward(ctx: Any, zeros: Tensor, index: Tensor, src: Tensor, dim: int, plan: Tensor | None) -> Any:
        runtime, how = runtime_for(src), ("scatter_softmax", dim, "logsumexp", False, 1)
        _, record, plan = _core.scatter_reduce(runtime, zeros, index, src, None, plan, True, how)
        ones = src.new_ones(()).expand(zeros.shape)
        output = _core.scatter_backward(runtime, ones, index, src.shape, plan, (record, src, None, None), False, how)
        ctx.dim = dim
        ctx.save_for_backward(zeros, index, plan, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zeros, index, plan, output = ctx.saved_tensors
        wide = output.to(torch.promote_types(output.dtype, torch.float32))
        weighted = wide * grad
        base = wide.new_zeros(()).expand(zeros.shape)
        totals = scatter_reduce(base, index, weighted, plan, "scatter_softmax", ctx.dim, "sum", True, 1)[0]
        return (
            None,
            None,
            (weighted - wide * gather(totals, index, plan, wide.shape, ctx.dim)).to(grad.dtype),
            None,
            None,
        )


def _prepare_out(name: str, out: Tensor, shape: torch.Size, in_place: bool, *inputs: Tensor) -> None:
    if not in_place and needs_gradient(out, *inputs):
        raise RuntimeError(f"{name}: out= does not support automatic differentiation, but an argument requires grad")
    if out.shape != shape:
        out.resize_(shape)


def assign(out: Tensor, result: Tensor, in_place: bool) -> Tensor:
    if out.dtype != result.dtype:
        raise RuntimeError(f"out has dtype {out.dtype}, but must be {result.dtype}")
    _prepare_out("out", out, result.shape, in_place, result)
    return out.copy_(result)


def scatter(
    self: Tensor, index: Tensor, src: Tensor, out: Tensor | None, plan: Any, how: ScatterOptions, in_place: bool
) -> tuple[Tensor, Any]:
    """Returns the result and its winners. `in_place` says that `out` is `self`, and autograd follows the update."""
    if not torch.compiler.is_compiling() and internals.are_plain(self, index, src, out):
        if out is None:
            if not needs_gradient(self, src):
                return ScatterReduce.compute(self, index, src, plan, *how)
            result = _fused_scatter(self, index, src, plan, how, False)
            return result if how[2] in TAKES_FIRST else (result, None)
        if not (in_place and needs_gradient(self, src)):
            if out.dtype == self.dtype:
                _prepare_out(how[0], out, self.shape, in_place, self, src)
            _core.scatter_reduce(runtime_for(self), self, index, src, out, plan, False, how)
            if not internals.is_below_autograd():
                torch.autograd.graph.increment_version(out)
            return out, None
        # Where autograd may refuse the update, copy_ below lets it do so before anything is written.
        may_refuse = internals.is_view(self) or (self.is_leaf and self.requires_grad)
        if not may_refuse and saved_for(how[2], how[3], self, src, self)[2] is None:
            return _fused_scatter(self, index, src, plan, how, True), None
    if out is None:
        return scatter_reduce(self, index, src, plan, *how)  # type: ignore[no-any-return]
    base = self.clone() if in_place and needs_gradient(self, src) else self
    return assign(out, scatter(base, index, src, None, plan, how, False)[0], in_place), None


def scatter_plan(index: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
    """A private copy of the index, and its sort if it can be read now."""
    index = index.clone(memory_format=torch.contiguous_format)
    readable = not torch.compiler.is_compiling() and internals.are_plain(index)
    return index, _core.scatter_plan(runtime_for(index), index, size) if readable else None

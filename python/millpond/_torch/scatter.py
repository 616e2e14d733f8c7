"""Scatter reductions and their transpose, the gather, with derivatives of any order built from those two."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from millpond import _core
from millpond._options import ScatterOptions, ScatterSaved
from millpond._torch import internals
from millpond._torch.primitive import (
    Composite,
    Derivative,
    Gradients,
    Primitive,
    Saved,
    absent,
    for_any_later_call,
    is_present,
    needs_gradient,
    same_library,
    unary,
)
from millpond._torch.runtime import runtime_for
from millpond._torch.scatter_operators import (
    dense,
    gather,
    gather_backward,
    is_dense,
    scatter,
    scatter_with_winners,
    softmax,
)
from millpond._torch.slopes import Slopes

_OPTIONS = "str name, int dim, str reduce, bool include_self, Scalar alpha"
_TENSORS = "Tensor self, Tensor index, Tensor src, Tensor? plan"
_GATHER = "Tensor index, Tensor? plan, SymInt[] shape, int dim"


def _index_to_save(index: Tensor, dim: int) -> Tensor:
    """Without the axes along which it is expanded: a hook may hand it back dense, and the record depends on them."""
    if not internals.are_plain(index):
        return index
    return index[tuple(slice(None if step or axis == dim else 1) for axis, step in enumerate(index.stride()))]


def _one_gradient(
    grad: Tensor, saved: ScatterSaved, src_shape: Sequence[int], of_self: bool, options: ScatterOptions
) -> Tensor:
    has_record = saved.record is not None or options.passes_self()
    if has_record and internals.are_plain(grad, *saved) and not needs_gradient(grad, *saved):
        saved = saved._replace(plan=dense(saved.plan), record=dense(saved.record))
        runtime = runtime_for("scatter", grad)
        return cast(Tensor, _core.scatter_backward(runtime, grad, saved, src_shape, of_self, options))
    slopes = Slopes(grad, saved, grad.shape, src_shape, options)
    return (grad * slopes.of_self if of_self else slopes.spread(grad.to(slopes.dtype)) * slopes.of_src).to(grad.dtype)


def _gradients(
    grad: Tensor, saved: Saved, wanted: Sequence[bool], src_shape: Sequence[int], options: ScatterOptions
) -> Gradients:
    def gradient(of_self: bool) -> Tensor:
        if of_self and options.passes_self():
            return grad
        if options.is_plain_sum():
            index, plan = saved
            return gather(grad, cast(Tensor, index), dense(plan), src_shape, options.dim)
        return _one_gradient(grad, ScatterSaved(*saved), src_shape, of_self, options)

    wants_self, wants_src = wanted
    return gradient(True) if wants_self else None, gradient(False) if wants_src else None


def _tangent(tangents: Sequence[Tensor], saved: Saved, options: ScatterOptions) -> Tensor:
    of_self, of_src = tangents
    kept = ScatterSaved(saved[0]) if options.is_plain_sum() else ScatterSaved(*saved)
    slopes = Slopes(of_src, kept, of_self.shape, of_src.shape, options)
    wide = slopes.total(of_src.to(slopes.dtype) * slopes.of_src, of_self.to(slopes.dtype) * slopes.of_self)
    return wide.to(of_src.dtype)


class ScatterReduce(Primitive[tuple[Tensor, Tensor]]):
    schema = f"scatter_reduce({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)"
    family = "scatter"

    def __init__(self, base: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, *options: Any) -> None:
        self.base, self.index, self.src, self.plan, self.options = base, index, src, plan, ScatterOptions(*options)
        self.inputs = [base, src]
        self.record: Tensor | None = None

    def compute(self, runtime: _core.Runtime, keep: bool = False) -> tuple[Tensor, Tensor]:
        has_winners = self.options.takes_first()
        out, self.record, self.plan = _core.scatter_reduce(
            runtime, self.base, self.index, self.src, self.plan, None, keep or has_winners, self.options
        )
        if not has_winners or out is None:
            return out, cast(Tensor, None)
        return out, out.new_empty(out.shape, dtype=torch.int32) if self.record is None else self.record.view(out.shape)

    def fake(self) -> tuple[Tensor, Tensor]:
        out = self.base.new_empty(self.base.shape)
        return out, torch.empty_like(out, dtype=torch.int32) if self.options.takes_first() else absent(out)

    def _saves(self) -> bool:
        return not self.options.passes_self() or self.src.requires_grad or internals.transforms_are_active()

    def train(self, run: Callable[[], tuple[Tensor, Tensor]]) -> tuple[tuple[Tensor, Tensor], Derivative]:
        if not internals.are_plain(self.base, self.index, self.src, self.plan):
            return super().train(run)
        # The record and the sort are no outputs of the operator, as no tracer could know their sizes.
        out, winners = self.compute(runtime_for(self.family, self.base), self._saves())
        output = out, absent(out) if winners is None else winners
        return output, self.derivative(output)

    def derivative(self, output: tuple[Tensor, Tensor]) -> Derivative:
        (out, winners), options = output, self.options
        index, reads = _index_to_save(self.index, options.dim), options.reads_values()
        saved: Saved = ScatterSaved(
            indices=index,
            src=self.src if reads else None,
            self=self.base if reads and options.include_self else None,
            plan=self.plan,
            record=winners.flatten() if is_present(winners) else self.record,
            out=out if reads and options.reduce != "prod" else None,
        )
        saved = [] if not self._saves() else [index, self.plan] if options.is_plain_sum() else saved
        backward = partial(_gradients, src_shape=tuple(self.src.shape), options=options)
        return Derivative(saved, backward, partial(_tangent, options=options))

    def over_batch(self) -> tuple[Tensor, Tensor]:
        options = self.options._replace(dim=self.options.dim + 1)
        return scatter_with_winners(self.base, self.index, self.src, None, options)


def _write(
    out: Tensor, in_place: bool, self: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, options: ScatterOptions
) -> None:
    follows = needs_gradient(out, self, src)
    if follows and not in_place:
        raise RuntimeError(
            f"{options.name}: out= does not support automatic differentiation, but an argument requires grad"
        )
    if out.dtype != self.dtype:
        raise RuntimeError(f"{options.name}: out has dtype {out.dtype}, but must be {self.dtype}")
    if not in_place and out.shape != self.shape:
        out.resize_(self.shape)
    if self.ndim == 0:
        self, out = self[None], out[None]
    is_plain = internals.are_plain(out, self, index, src, plan)
    if follows or not is_plain:
        before = self.detach().clone() if is_plain and not is_dense(self) else None
        # A derivative may read `self`, and autograd refuses a bad update in copy_, before anything is written.
        out.copy_(scatter(self.clone() if in_place and options.reads_values() else self, index, src, plan, options))
        if before is not None:  # Its layout may choose another kernel, whose bits the adapter would give.
            values = out.data.copy_(before)
            _core.scatter_reduce(runtime_for("scatter", self), values, index, src, plan, values, True, options)
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{options.name}: Inplace update to inference tensor outside InferenceMode is not allowed")
    _core.scatter_reduce(runtime_for("scatter", self), self, index, src, plan, out, False, options)
    torch.autograd.graph.increment_version(out)


def scatter_into(
    out: Tensor, in_place: bool, self: Tensor, index: Tensor, src: Tensor, plan: Tensor | None, options: ScatterOptions
) -> None:
    out, src = same_library(options.name, out), same_library(options.name, src)
    if self.ndim > 0 and internals.are_plain(out, self, index, src, plan):
        torch.ops.millpond.scatter_into.default(out, in_place, self, index, src, plan, *options)
    else:  # A graph holds the operators that this is made of.
        _write(out, in_place, self, index, src, plan, options)


def own_copy(index: Tensor) -> Tensor:
    index = index.as_tensor() if hasattr(index, "as_tensor") else index  # A row of PyG's EdgeIndex is a subclass.
    with for_any_later_call(index):
        return index.clone(memory_format=torch.contiguous_format)


def sort(index: Tensor, size: int) -> Tensor | None:
    if not internals.outlives_the_call(index):
        return None
    with internals.without_modes(), torch.inference_mode(False):  # It may serve training later.
        return cast(Tensor, _core.scatter_plan(runtime_for("scatter", index), index, size))


class _Spreading(Primitive[Tensor]):
    """The arguments that a gather and a softmax share."""

    family = "scatter"

    def __init__(self, input: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], dim: int) -> None:
        self.input, self.index, self.plan, self.shape, self.dim, self.inputs = input, index, plan, shape, dim, [input]

    def _over_batch(self, itself: Callable[..., Tensor]) -> Tensor:
        return itself(self.input, self.index, None, [self.input.shape[0], *self.shape], self.dim + 1)


class Gather(_Spreading):
    schema = f"gather(Tensor input, {_GATHER}) -> Tensor"

    def compute(self, runtime: _core.Runtime) -> Tensor:
        saved, options = ScatterSaved(self.index, plan=self.plan), ScatterOptions("gather", self.dim)
        return cast(Tensor, _core.scatter_backward(runtime, self.input, saved, self.shape, False, options))

    def fake(self) -> Tensor:
        return self.input.new_empty(self.shape)

    def derivative(self, output: Tensor) -> Derivative:
        backward = partial(gather_backward, shape=tuple(self.input.shape), dim=self.dim)
        saved = [_index_to_save(self.index, self.dim), self.plan]
        return unary(saved, backward, partial(gather, shape=self.shape, dim=self.dim))

    def over_batch(self) -> Tensor:
        return self._over_batch(gather)


def _softmax_slope(
    vector: Tensor, output: Tensor, index: Tensor, plan: Tensor | None, shape: Sequence[int], dim: int
) -> Tensor:
    """The Jacobian is symmetric, so this serves both modes."""
    wide = output.to(torch.promote_types(output.dtype, torch.float32))
    weighted, plan = wide * vector, dense(plan)
    totals = gather_backward(weighted, index, plan, shape, dim)
    return (weighted - wide * gather(totals, index, plan, wide.shape, dim)).to(vector.dtype)


class Softmax(_Spreading):
    """The softmax of each group is the gradient of its logsumexp, so it takes the same two kernels."""

    schema = f"scatter_softmax(Tensor src, {_GATHER}) -> Tensor"
    is_in_adapter = False

    def compute(self, runtime: _core.Runtime) -> Tensor:
        if not isinstance(self.input, Tensor):  # An outline: its arguments are checked by its caller.
            return self.input
        one = self.input.new_ones(())
        options = ScatterOptions("scatter_softmax", self.dim, "logsumexp", False)
        totals, record, self.plan = _core.scatter_reduce(
            runtime, one.expand(self.shape), self.index, self.input, self.plan, None, True, options
        )
        ones = torch.add(one, totals, alpha=0)  # NaN for a group that is all -inf, which has no softmax.
        saved = ScatterSaved(self.index, src=self.input, plan=self.plan, record=record)
        return cast(Tensor, _core.scatter_backward(runtime, ones, saved, self.input.shape, False, options))

    def fake(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def train(self, run: Callable[[], Tensor]) -> tuple[Tensor, Derivative]:
        is_plain = internals.are_plain(self.input, self.index, self.plan)  # Then the backward pass reuses the sort.
        return super().train(partial(self.compute, runtime_for(self.family, self.input)) if is_plain else run)

    def derivative(self, output: Tensor) -> Derivative:
        slope = partial(_softmax_slope, shape=self.shape, dim=self.dim)
        return unary([output, _index_to_save(self.index, self.dim), self.plan], slope, slope)

    def over_batch(self) -> Tensor:
        return self._over_batch(softmax)


def _scatter_backward(
    grad: Tensor,
    index: Tensor,
    src: Tensor | None,
    self: Tensor | None,
    plan: Tensor | None,
    record: Tensor | None,
    out: Tensor | None,
    src_shape: Sequence[int],
    of_self: bool,
    *options: Any,
) -> Tensor:
    saved = ScatterSaved(index, src, self, plan, record, out)
    return _one_gradient(grad, saved, src_shape, of_self, ScatterOptions(*options))


OPERATORS = (
    *(ScatterReduce, Gather, Softmax),
    Composite(f"gather_backward(Tensor grad, {_GATHER}) -> Tensor", gather_backward),
    Composite(
        "scatter_backward(Tensor grad, Tensor index, Tensor? src, Tensor? base, Tensor? plan, Tensor? record, "
        f"Tensor? out, SymInt[] src_shape, bool of_self, {_OPTIONS}) -> Tensor",
        _scatter_backward,
    ),
    Composite(
        f"scatter_into(Tensor(a!) out, bool in_place, {_TENSORS}, {_OPTIONS}) -> ()",
        lambda out, in_place, self, index, src, plan, *options: _write(
            out, in_place, self, index, src, plan, ScatterOptions(*options)
        ),
    ),
)

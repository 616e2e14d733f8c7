"""Pooling with derivatives. Once its winners are known each operator is linear, so its derivatives are each other."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from millpond import _core
from millpond._options import ScatterOptions
from millpond._torch import internals
from millpond._torch.outlines import empty_in_layout, outline
from millpond._torch.primitive import Composite, Derivative, Primitive, absent, is_present, needs_gradient, unary
from millpond._torch.runtime import runtime_for
from millpond._torch.scatter_operators import scatter
from millpond._windows import Divisor, InputForm, Windows, per_axis

_WINDOWS = (
    "int rank, str rule, SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
    "SymInt[] output_size, bool ceil_mode"
)
_DIVISOR = "bool count_include_pad, int? divisor_override"
_INPUT = "SymInt[] shape, bool channels_last"


def _max_pool(input: Tensor, samples: Tensor | None, record: str, windows: Windows) -> tuple[Tensor, Tensor]:
    return cast("tuple[Tensor, Tensor]", torch.ops.millpond.max_pool.default(input, samples, record, *windows))


def max_pool(input: Tensor, samples: Tensor | None, windows: Windows) -> Tensor:
    record = "winners" if needs_gradient(input) or internals.transforms_are_active() else "none"
    return _max_pool(input, samples, record, windows)[0]


def max_pool_with_indices(input: Tensor, samples: Tensor | None, windows: Windows) -> tuple[Tensor, Tensor]:
    return _max_pool(input, samples, "indices", windows)


def max_pool_backward(grad: Tensor, positions: Tensor, input: InputForm, windows: Windows) -> Tensor:
    return cast(Tensor, torch.ops.millpond.max_pool_backward.default(grad, positions, *input, *windows))


def max_pool_select(input: Tensor, positions: Tensor, windows: Windows) -> Tensor:
    return cast(Tensor, torch.ops.millpond.max_pool_select.default(input, positions, *windows))


def avg_pool(input: Tensor, divisor: Divisor, windows: Windows) -> Tensor:
    return cast(Tensor, torch.ops.millpond.avg_pool.default(input, *divisor, *windows))


def avg_pool_backward(grad: Tensor, divisor: Divisor, input: InputForm, windows: Windows) -> Tensor:
    return cast(Tensor, torch.ops.millpond.avg_pool_backward.default(grad, *divisor, *input, *windows))


def lp_pool(input: Tensor, norm: float, windows: Windows) -> Tensor:
    return cast(Tensor, torch.ops.millpond.lp_pool.default(input, norm, *windows))


def max_unpool(input: Tensor, indices: Tensor, size: Sequence[int], backward: bool = False) -> Tensor:
    return cast(Tensor, torch.ops.millpond.max_unpool.default(input, indices, size, backward))


def form_of(pooling: str, input: Tensor, windows: Windows) -> InputForm:
    return InputForm(tuple(input.shape), _core.pool_gradient_is_channels_last(pooling, outline(input), windows))


def _empty_output(
    pooling: str, input: Tensor, windows: Windows, record: str = "none", dtype: torch.dtype | None = None
) -> Tensor:
    channels_last = _core.pool_output_is_channels_last(pooling, outline(input), windows, record)
    return empty_in_layout(input, _core.pooled_shape(input.shape, windows), windows.rank, channels_last, dtype)


def _merged(tensor: Tensor, rank: int) -> Tensor:
    """With vmap's axis as the batch, or merged into the batch if there is one."""
    return tensor if tensor.ndim == rank + 2 else tensor.flatten(0, 1)


def _unmerged(result: Tensor, like: Tensor) -> Tensor:
    return result if result.ndim == like.ndim else result.unflatten(0, like.shape[:2])


def _over_batch(function: Callable[..., Tensor], rank: int, *tensors: Tensor) -> Tensor:
    return _unmerged(function(*(_merged(tensor, rank) for tensor in tensors)), tensors[0])


def _with_batch_of(grad: Tensor, input: InputForm, rank: int) -> InputForm:
    return input._replace(shape=[*_merged(grad, rank).shape[:-rank], *input.shape[-rank:]])


class MaxPool(Primitive[tuple[Tensor, Tensor]]):
    schema = f"max_pool(Tensor input, Tensor? samples, str record, {_WINDOWS}) -> (Tensor, Tensor)"
    family = "pool"

    def __init__(self, input: Tensor, samples: Tensor | None, record: str, *windows: Any) -> None:
        self.input, self.samples, self.record, self.windows = input, samples, record, Windows(*windows)
        self.inputs = [input]

    def compute(self, runtime: _core.Runtime) -> tuple[Tensor, Tensor]:
        return _core.max_pool(runtime, self.input, self.samples, self.record, self.windows)

    def fake(self) -> tuple[Tensor, Tensor]:
        empty = partial(_empty_output, "max", self.input, self.windows, self.record)
        if self.record == "none":
            return empty(), absent(self.input)
        as_bytes = self.record == "winners" and _core.winners_fit_a_byte(self.input.shape, self.windows)
        return empty(), empty(torch.uint8 if as_bytes else torch.int64)

    def derivative(self, output: tuple[Tensor, Tensor]) -> Derivative:
        _, positions = output
        if self.record == "none":  # A graph captured without gradients is being trained.
            _, positions = _max_pool(self.input, self.samples, "winners", self.windows)
        backward = partial(max_pool_backward, input=form_of("max", self.input, self.windows), windows=self.windows)
        return unary([positions], backward, partial(max_pool_select, windows=self.windows))

    def over_batch(self) -> tuple[Tensor, Tensor]:
        samples = None if self.samples is None else self.samples.flatten(0, 1)
        values, positions = _max_pool(_merged(self.input, self.windows.rank), samples, self.record, self.windows)
        return _unmerged(values, self.input), _unmerged(positions, self.input) if is_present(positions) else positions


class MaxPoolBackward(Primitive[Tensor]):
    schema = f"max_pool_backward(Tensor grad, Tensor at, {_INPUT}, {_WINDOWS}) -> Tensor"
    family = "pool"

    def __init__(self, grad: Tensor, at: Tensor, shape: Sequence[int], channels_last: bool, *windows: Any) -> None:
        self.grad, self.at, self.form, self.windows = grad, at, InputForm(shape, channels_last), Windows(*windows)
        self.inputs = [grad]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.max_pool_backward(runtime, self.grad, self.at, self.form, self.windows))

    def fake(self) -> Tensor:
        return empty_in_layout(self.grad, self.form.shape, self.windows.rank, self.form.channels_last)

    def derivative(self, output: Tensor) -> Derivative:
        itself = partial(max_pool_backward, input=self.form, windows=self.windows)
        return unary([self.at], partial(max_pool_select, windows=self.windows), itself)

    def over_batch(self) -> Tensor:
        form = _with_batch_of(self.grad, self.form, self.windows.rank)
        itself = partial(max_pool_backward, input=form, windows=self.windows)
        return _over_batch(itself, self.windows.rank, self.grad, self.at)


class MaxPoolSelect(Primitive[Tensor]):
    schema = f"max_pool_select(Tensor input, Tensor at, {_WINDOWS}) -> Tensor"
    family = "pool"

    def __init__(self, input: Tensor, at: Tensor, *windows: Any) -> None:
        self.input, self.at, self.windows = input, at, Windows(*windows)
        self.inputs = [input]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.max_pool_select(runtime, self.input, self.at, self.windows))

    def fake(self) -> Tensor:
        return self.input.new_empty(self.at.shape)

    def derivative(self, output: Tensor) -> Derivative:
        backward = partial(max_pool_backward, input=InputForm(tuple(self.input.shape)), windows=self.windows)
        return unary([self.at], backward, partial(max_pool_select, windows=self.windows))

    def over_batch(self) -> Tensor:
        return _over_batch(partial(max_pool_select, windows=self.windows), self.windows.rank, self.input, self.at)


class AvgPool(Primitive[Tensor]):
    schema = f"avg_pool(Tensor input, {_DIVISOR}, {_WINDOWS}) -> Tensor"
    family = "pool"

    def __init__(self, input: Tensor, count_include_pad: bool, override: int | None, *windows: Any) -> None:
        self.input, self.divisor, self.windows = input, Divisor(count_include_pad, override), Windows(*windows)
        self.inputs = [input]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.avg_pool(runtime, self.input, self.divisor, self.windows))

    def fake(self) -> Tensor:
        return _empty_output("avg", self.input, self.windows)

    def derivative(self, output: Tensor) -> Derivative:
        form = form_of("avg", self.input, self.windows)
        backward = partial(avg_pool_backward, divisor=self.divisor, input=form, windows=self.windows)
        return unary([], backward, partial(avg_pool, divisor=self.divisor, windows=self.windows))

    def over_batch(self) -> Tensor:
        return _over_batch(partial(avg_pool, divisor=self.divisor, windows=self.windows), self.windows.rank, self.input)


class AvgPoolBackward(Primitive[Tensor]):
    schema = f"avg_pool_backward(Tensor grad, {_DIVISOR}, {_INPUT}, {_WINDOWS}) -> Tensor"
    family = "pool"

    def __init__(
        self, grad: Tensor, pads: bool, override: int | None, shape: Sequence[int], channels_last: bool, *windows: Any
    ) -> None:
        self.grad, self.divisor, self.windows = grad, Divisor(pads, override), Windows(*windows)
        self.form, self.inputs = InputForm(shape, channels_last), [grad]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.avg_pool_backward(runtime, self.grad, self.divisor, self.form, self.windows))

    def fake(self) -> Tensor:
        return empty_in_layout(self.grad, self.form.shape, self.windows.rank, self.form.channels_last)

    def derivative(self, output: Tensor) -> Derivative:
        itself = partial(avg_pool_backward, divisor=self.divisor, input=self.form, windows=self.windows)
        return unary([], partial(avg_pool, divisor=self.divisor, windows=self.windows), itself)

    def over_batch(self) -> Tensor:
        form = _with_batch_of(self.grad, self.form, self.windows.rank)
        itself = partial(avg_pool_backward, divisor=self.divisor, input=form, windows=self.windows)
        return _over_batch(itself, self.windows.rank, self.grad)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _volume(windows: Windows) -> int:
    return math.prod(per_axis(windows.kernel_size, windows.rank))


def _power_of_sums(wide: Tensor, norm: float | Tensor, exponent: float | Tensor, windows: Windows) -> Tensor:
    """Each window's sum of `wide ** norm`, to the `exponent`. A sum of 0 gives 0, and has no derivative."""
    total = avg_pool(wide**norm, Divisor(), windows) * _volume(windows)
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** exponent)


def lp_pool_by_variable(input: Tensor, exponent: Tensor, windows: Windows) -> Tensor:
    norm = _widened(exponent)
    return _power_of_sums(_widened(input), norm, 1 / norm, windows).to(torch.result_type(input, exponent))


def _lp_slopes(input: Tensor, norm: float, windows: Windows) -> tuple[Tensor, Tensor]:
    """Differentiable factors of the derivative: one per input, and one per output for the mean of its window."""
    wide = _widened(input)
    return wide ** (norm - 1), _power_of_sums(wide, norm, 1 / norm - 1, windows) * _volume(windows)


def _lp_backward(grad: Tensor, input: Tensor, norm: float, windows: Windows) -> Tensor:
    if internals.are_plain(grad, input) and not needs_gradient(grad, input):
        return cast(Tensor, _core.lp_pool_backward(runtime_for("pool", grad), grad, input, norm, windows))
    inner, outer = _lp_slopes(input, norm, windows)
    return (inner * avg_pool_backward(grad * outer, Divisor(), InputForm(input.shape), windows)).to(grad.dtype)


def _lp_tangent(tangent: Tensor, input: Tensor, norm: float, windows: Windows) -> Tensor:
    inner, outer = _lp_slopes(input, norm, windows)
    return (outer * avg_pool(tangent * inner, Divisor(), windows)).to(tangent.dtype)


class LpPool(Primitive[Tensor]):
    schema = f"lp_pool(Tensor input, float norm, {_WINDOWS}) -> Tensor"
    family = "pool"

    def __init__(self, input: Tensor, norm: float, *windows: Any) -> None:
        self.input, self.norm, self.windows, self.inputs = input, norm, Windows(*windows), [input]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.lp_pool(runtime, self.input, self.norm, self.windows))

    def fake(self) -> Tensor:
        return _empty_output("lp", self.input, self.windows)

    def derivative(self, output: Tensor) -> Derivative:
        backward, jvp = (partial(rule, norm=self.norm, windows=self.windows) for rule in (_lp_backward, _lp_tangent))
        return unary([self.input], backward, jvp)

    def over_batch(self) -> Tensor:
        return _over_batch(partial(lp_pool, norm=self.norm, windows=self.windows), self.windows.rank, self.input)


def _add_at_indices(grad: Tensor, indices: Tensor, shape: Sequence[int], rank: int) -> Tensor:
    zeros = grad.new_zeros(shape).flatten(-rank)  # Reads of one index add up, so this is no unpooling.
    options = ScatterOptions("scatter_add", zeros.ndim - 1)
    return scatter(zeros, indices.flatten(-rank), grad.flatten(-rank), None, options).view(shape)


class MaxUnpool(Primitive[Tensor]):
    """With `backward`, reads the input at the indices instead of writing the output there."""

    schema = "max_unpool(Tensor input, Tensor indices, SymInt[] size, bool backward) -> Tensor"
    family = "pool"

    def __init__(self, input: Tensor, indices: Tensor, size: Sequence[int], backward: bool) -> None:
        self.input, self.indices, self.size, self.is_backward, self.inputs = input, indices, size, backward, [input]

    def compute(self, runtime: _core.Runtime) -> Tensor:
        return cast(Tensor, _core.max_unpool(runtime, self.input, self.indices, self.size, self.is_backward))

    def fake(self) -> Tensor:
        rank = len(self.size)
        channels_last = not self.is_backward and _core.unpool_output_is_channels_last(outline(self.input), rank)
        return empty_in_layout(self.input, [*self.input.shape[:-rank], *self.size], rank, channels_last)

    def derivative(self, output: Tensor) -> Derivative:
        shape, rank = tuple(self.input.shape), len(self.size)
        itself = partial(max_unpool, size=self.size, backward=self.is_backward)
        if self.is_backward:
            return unary([self.indices], partial(_add_at_indices, shape=shape, rank=rank), itself)
        return unary([self.indices], partial(max_unpool, size=shape[-rank:], backward=True), itself)

    def over_batch(self) -> Tensor:
        itself = partial(max_unpool, size=self.size, backward=self.is_backward)
        return _over_batch(itself, len(self.size), self.input, self.indices)


OPERATORS = (
    *(MaxPool, MaxPoolBackward, MaxPoolSelect, AvgPool, AvgPoolBackward, LpPool, MaxUnpool),
    Composite(
        f"lp_pool_backward(Tensor grad, Tensor input, float norm, {_WINDOWS}) -> Tensor",
        lambda grad, input, norm, *windows: _lp_backward(grad, input, norm, Windows(*windows)),
    ),
)

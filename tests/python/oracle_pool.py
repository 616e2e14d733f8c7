"""Pooling in float64 NumPy, straight from its definition. It shares nothing with the library.

An axis is a list of windows, and a window is (its positions on the input, its taps counting padding).
"""

import math

import numpy as np


def sliding_axis(length, kernel, stride, before, after, dilation, ceil_mode):
    slack = length + before + after - (kernel - 1) * dilation - 1
    count = (-(-slack // stride) if ceil_mode else slack // stride) + 1
    if ceil_mode and (count - 1) * stride >= length + before:
        count -= 1
    windows = [[at * stride - before + tap * dilation for tap in range(kernel)] for at in range(count)]
    return [([x for x in taps if 0 <= x < length], sum(x < length + after for x in taps)) for taps in windows]


def adaptive_axis(length, count):
    spans = [range(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]
    return [(list(span), len(span)) for span in spans]


def fractional_axis(length, kernel, count, sample):
    """Windows are placed in the precision of `sample`."""
    real = type(sample)
    step = real(length - kernel) / real(max(count - 1, 1))
    starts = [int((real(at) + sample) * step) - int(sample * step) for at in range(count - 1)] + [length - kernel]
    return [(list(range(start, start + kernel)), kernel) for start in starts]


def _taps(shape, axes):
    """[windows, taps] flat positions in row-major order, with -1 in the gaps."""
    flat, real = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for length, axis in zip(shape, axes, strict=True):
        width = max(1, *(len(positions) for positions, _ in axis))
        table = np.array([positions + [-1] * (width - len(positions)) for positions, _ in axis])
        merged = (len(flat) * len(table), -1)
        flat = (flat[:, None, :, None] * length + table[None, :, None, :]).reshape(merged)
        real = (real[:, None, :, None] & (table >= 0)[None, :, None, :]).reshape(merged)
    return np.where(real, flat, -1)


def _planes(x, axes):
    shape = x.shape[-len(axes) :]
    return x.reshape(-1, math.prod(shape)), _taps(shape, axes), (*x.shape[: -len(axes)], *map(len, axes))


def _spread(x, planes, positions, amounts):
    """Adds `amounts` at `positions`, both [planes, ...], except where those are -1."""
    count, pitch = len(planes), planes.shape[1] + 1
    starts = (np.arange(count) * pitch + 1).reshape(-1, *[1] * (positions.ndim - 1))
    cells, amounts = np.broadcast_arrays(starts + positions, amounts)
    return np.bincount(cells.ravel(), amounts.ravel(), count * pitch).reshape(count, pitch)[:, 1:].reshape(x.shape)


def max_pool(x, axes, lowest=-np.inf):
    """Returns the output, the indices, and the function from the output's gradient to the input's."""
    planes, taps, shape = _planes(x, axes)
    best = np.full((len(planes), len(taps)), lowest, x.dtype)
    winners = np.full(best.shape, -1)
    for tap in taps.T:
        values = planes[:, tap]
        takes = (tap >= 0) & ((winners < 0) | (values > best) | np.isnan(values))
        best, winners = np.where(takes, values, best), np.where(takes, tap, winners)
    return best.reshape(shape), winners.reshape(shape), lambda g: _spread(x, planes, winners, g.reshape(best.shape))


def divisors(axes, count_include_pad):
    counts = np.ones(1, np.int64)
    for axis in axes:
        counts = np.outer(counts, [max(taps if count_include_pad else len(real), 1) for real, taps in axis]).ravel()
    return counts


def sum_pool(x, axes, scales=1):
    """Returns each window's sum times its scale, and the function from its gradient to the input's."""
    sums, steps = x, []
    for at, axis in enumerate(axes, -len(axes)):  # A window is a product of its axes, so they can take turns.
        lines = np.moveaxis(sums, at, -1)
        planes, taps, shape = _planes(lines, [axis])
        with np.errstate(invalid="ignore"):
            sums = np.moveaxis(np.where(taps >= 0, planes[:, taps], 0).sum(2).reshape(shape), -1, at)
        steps.append((at, lines, planes, taps))
    scales = np.reshape(scales, sums.shape[-len(axes) :]) if np.ndim(scales) else scales

    def pullback(grad):
        grad = grad.reshape(sums.shape) * scales
        for at, lines, planes, taps in reversed(steps):
            amounts = np.moveaxis(grad, at, -1).reshape(len(planes), len(taps), 1)
            grad = np.moveaxis(_spread(lines, planes, taps[None], amounts), -1, at)
        return grad

    return sums * scales, pullback

"""Float64 references, and each operator against its own.

A reference returns (output, function from output gradient to input gradient, indices or None). An axis is a list of
windows; a window is (positions in the input, number of positions counting padding).
"""

import itertools
import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch

from conformance.inputs import (
    array,
    check,
    close,
    gradients,
    noise,
)


def sliding(shape, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    axes = []
    options = (np.broadcast_to(v, len(shape)).tolist() for v in (kernel, stride or kernel, padding, dilation))
    for size, k, s, p, d in zip(shape, *options):
        last = (size + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil_mode) // s
        windows = [range(o * s - p, o * s - p + d * k, d) for o in range(last + 1) if not ceil_mode or o * s < size + p]
        axes.append([([i for i in w if 0 <= i < size], sum(i < size + p for i in w)) for w in windows])
    return axes


def adaptive(shape, output):
    return [[(range(o * n // m, -(-(o + 1) * n // m)), None) for o in range(m)] for n, m in zip(shape, output)]


def fractional(shape, kernel, output, samples):
    axes = []
    for n, m, u in zip(shape, output, samples):
        step = (n - kernel) / max(m - 1, 1)
        starts = [int((o + u) * step) - int(u * step) for o in range(m - 1)] + [n - kernel]
        axes.append([(range(s, s + kernel), None) for s in starts])
    return axes


def taps(shape, window):
    return [np.ravel_multi_index(p, shape) for p in itertools.product(*(positions for positions, _ in window))]


def ref_max(x, axes):
    """An empty window gives 0 and index -1, as roi_pool needs."""
    shape, lead = x.shape[-len(axes) :], x.shape[: -len(axes)]
    planes = x.reshape(-1, math.prod(shape))
    rows, columns = np.arange(len(planes)), []
    for window in itertools.product(*axes):
        positions = taps(shape, window)
        best = np.full(len(planes), positions[0] if positions else -1)
        for p in positions:
            best = np.where((planes[:, p] > planes[rows, best]) | np.isnan(planes[:, p]), p, best)
        columns.append(best)
    best, out = np.stack(columns, 1), (*lead, *map(len, axes))

    def pullback(g):
        total = np.zeros_like(planes)
        np.add.at(total, (rows[:, None], best), g.reshape(best.shape) * (best >= 0))
        return total.reshape(x.shape)

    return np.where(best >= 0, planes[rows[:, None], best], 0).reshape(out), pullback, best.reshape(out)


def ref_avg(x, axes, count_include_pad=False, divisor=None):
    shape, lead = x.shape[-len(axes) :], x.shape[: -len(axes)]
    weights = np.zeros((math.prod(map(len, axes)), math.prod(shape)))
    for row, window in zip(weights, itertools.product(*axes)):
        positions = taps(shape, window)
        row[positions] = 1 / (divisor or (math.prod(n for _, n in window) if count_include_pad else len(positions)))
    y = (x.reshape(-1, weights.shape[1]) @ weights.T).reshape(*lead, *map(len, axes))
    return y, lambda g: (g.reshape(-1, len(weights)) @ weights).reshape(x.shape), None


def roi_axis(name, size, low, high, bins, sampling_ratio, aligned):
    """Weights [bins, size] of one box along one axis. For roi_pool the nonzero entries mark the window."""
    weights = np.zeros((bins, size))
    if name.endswith("pool"):
        low, high = (int(math.copysign(math.floor(abs(v) + 0.5), v)) for v in (low, high))
        length, limit = (max(high - low + 1, 1), size) if name == "roi_pool" else (max(high - low, 1), size - 1)
        for b in range(bins):
            start, end = (min(max(low + v, 0), limit) for v in (b * length // bins, -(-(b + 1) * length // bins)))
            weights[b, start:end] = 1 / max(end - start, 1)
        return weights
    start, length = (low - 0.5, high - low) if aligned or name == "ps_roi_align" else (low, max(high - low, 1))
    grid = sampling_ratio if sampling_ratio > 0 else math.ceil(length / bins)
    for b, s in itertools.product(range(bins), range(grid)):
        at = start + (b + (s + 0.5) / grid) * length / bins
        if -1 <= at <= size:
            weights[b] += np.maximum(1 - abs(np.arange(size) - min(max(at, 0), size - 1)), 0) / grid
    return weights


def ref_roi(x, name, boxes, output, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    parts = []
    for n, *corners in boxes:
        x1, y1, x2, y2 = (v * spatial_scale for v in corners)
        image = x[int(n)]
        wy = roi_axis(name, x.shape[2], y1, y2, output[0], sampling_ratio, aligned)
        wx = roi_axis(name, x.shape[3], x1, x2, output[1], sampling_ratio, aligned)
        if name == "roi_pool":
            parts.append(ref_max(image, [[(np.flatnonzero(r), None) for r in w] for w in (wy, wx)])[:2])
        elif name == "roi_align":
            parts.append((wy @ image @ wx.T, lambda g, wy=wy, wx=wx: wy.T @ g @ wx))
        else:
            y = np.einsum("cijhw,ih,jw->cij", image.reshape(-1, *output, *x.shape[2:]), wy, wx)
            parts.append((y, lambda g, wy=wy, wx=wx: np.einsum("cij,ih,jw->cijhw", g, wy, wx).reshape(x.shape[1:])))

    def pullback(grad):
        total = np.zeros_like(x)
        for box, (_, back), g in zip(boxes, parts, grad):
            total[int(box[0])] += back(g)
        return total

    return np.stack([y for y, _ in parts]), pullback, None


def ref_scatter(base, dim, index, src, reduce, include_self, grad):
    """Returns the output and the gradients of base and src."""
    out, base_grad, src_grad, groups = base.copy(), grad.copy(), np.zeros_like(src), defaultdict(list)
    for at in np.ndindex(index.shape):
        groups[(*at[:dim], index[at], *at[dim + 1 :])].append(at)
    for target, members in groups.items():
        values = [src[at] for at in members] + [base[target]] * include_self
        out[target] = result = getattr(np, reduce)(values)
        if reduce == "prod":
            shares = [math.prod(values[:i] + values[i + 1 :]) for i in range(len(values))]
        elif reduce in ("amax", "amin"):
            shares = [(v == result) / values.count(result) for v in values]
        else:
            shares = [1 if reduce == "sum" else 1 / len(values)] * len(values)
        for at, share in zip(members, shares):
            src_grad[at] = grad[target] * share
        base_grad[target] = grad[target] * shares[-1] if include_self else 0
    return out, base_grad, src_grad


def check_max(api, x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False, **how):
    op, args = getattr(api, f"max_pool{x.dim() - 2}d"), (kernel, stride or kernel, padding, dilation)
    reference = partial(ref_max, axes=sliding(x.shape[2:], *args, ceil_mode))
    close(op(x, *args, ceil_mode=ceil_mode), reference(array(x))[0])  # The path that keeps no indices.
    check(lambda t: op(t, *args, ceil_mode=ceil_mode, return_indices=True), x, reference, **how)
    return check(lambda t: op(t, *args, ceil_mode=ceil_mode), x, reference, **how)


def check_avg(api, x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor=None, **how):
    op = getattr(api, f"avg_pool{x.dim() - 2}d")
    args = (kernel, stride or kernel, padding, ceil_mode, count_include_pad, *([divisor] if divisor else []))
    axes = sliding(x.shape[2:], kernel, stride, padding, 1, ceil_mode)
    return check(lambda t: op(t, *args), x, lambda a: ref_avg(a, axes, count_include_pad, divisor), **how)


def check_adaptive(api, kind, x, output, **how):
    op = partial(getattr(api, f"adaptive_{kind}_pool{len(output)}d"), output_size=output)
    op, reference = (partial(op, return_indices=True), ref_max) if kind == "max" else (op, ref_avg)
    return check(op, x, partial(reference, axes=adaptive(x.shape[-len(output) :], output)), **how)


def check_fractional(api, x, kernel, output, samples):
    """`samples` has one value per axis, outermost axis first, and serves every plane."""
    u = x.new_tensor(samples[::-1] if len(output) == 2 else samples).repeat(*x.shape[:2], 1)
    op = getattr(api, f"fractional_max_pool{len(output)}d")
    axes = fractional(x.shape[2:], kernel, output, samples)
    check(lambda t: op(t, kernel, output, return_indices=True, _random_samples=u), x, partial(ref_max, axes=axes))


def check_roi(api, name, x, boxes, output, layout=lambda g: g, **options):
    """`boxes` is a tensor, or rows that become a float32 tensor."""
    boxes = boxes if isinstance(boxes, torch.Tensor) else torch.tensor(boxes, dtype=torch.float32, device=x.device)
    reference = partial(ref_roi, name=name, boxes=boxes.tolist(), output=output, **options)
    y = check(lambda t: getattr(api, name)(t, boxes, output, **options), x, reference, layout)
    assert y.is_contiguous()
    return y


def sampling(name, ratio):
    return {"sampling_ratio": ratio} if name.endswith("align") else {}


def scatter_ops(api, dim, index, reduce, include_self=True):
    """Every operator that computes this reduction, as a function of (base, src). `index` is 1-D."""

    def spread(src):
        return index.view([-1 if d == dim else 1 for d in range(src.dim())]).expand(src.shape)

    ops = [lambda base, src: api.scatter_reduce(base, dim, spread(src), src, reduce, include_self=include_self)]
    if reduce != "sum":
        ops.append(lambda base, src: api.index_reduce(base, dim, index, src, reduce, include_self=include_self))
    elif include_self:
        ops.append(lambda base, src: api.scatter_add(base, dim, spread(src), src))
        ops.append(lambda base, src: api.index_add(base, dim, index, src))
    return ops


def check_scatter(api, base, dim, index, src, reduce, include_self=True):
    """With a 1-D index, checks every operator that applies; otherwise scatter_reduce alone."""
    positions = index.cpu().numpy()
    if index.dim() == 1:
        ops = scatter_ops(api, dim, index, reduce, include_self)
        positions = np.broadcast_to(positions.reshape([-1 if d == dim else 1 for d in range(src.dim())]), src.shape)
    else:
        ops = [lambda b, s: api.scatter_reduce(b, dim, index, s, reduce, include_self=include_self)]
    grad = noise(base.device, *base.shape, dtype=base.dtype, seed=1)
    wanted = ref_scatter(array(base), dim, positions, array(src), reduce, include_self, array(grad))
    for op in ops:
        results = gradients(op, base, src, grad=grad)
        assert results[0].is_contiguous() and results[0].dtype == base.dtype
        for got, want in zip(results, wanted):
            close(got, want)

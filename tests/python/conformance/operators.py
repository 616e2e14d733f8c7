"""Each operator against its oracle."""

from functools import partial

import numpy as np
import oracle_pool
import oracle_roi
import oracle_scatter
import torch
from support import array, assert_close

from conformance.inputs import check, gradients, noise


def sliding(shape, kernel, stride, padding, dilation, ceil_mode):
    options = (np.broadcast_to(each, len(shape)).tolist() for each in (kernel, stride or kernel, padding, dilation))
    return [oracle_pool.sliding_axis(n, k, s, p, p, d, ceil_mode) for n, k, s, p, d in zip(shape, *options)]


def averages(axes, count_include_pad=False, divisor=None):
    scales = 1 / (divisor or oracle_pool.divisors(axes, count_include_pad))
    return partial(oracle_pool.sum_pool, axes=axes, scales=scales)


def pooled_boxes(x, name, boxes, output, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    return oracle_roi.pool_boxes(
        name, x, np.array(boxes), output, spatial_scale, sampling_ratio, aligned, real=np.float64
    )


def check_max(api, x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False, **how):
    op, args = getattr(api, f"max_pool{x.dim() - 2}d"), (kernel, stride or kernel, padding, dilation)
    reference = partial(oracle_pool.max_pool, axes=sliding(x.shape[2:], *args, ceil_mode))
    assert_close(op(x, *args, ceil_mode=ceil_mode), reference(array(x))[0])  # The path that keeps no indices.
    check(lambda t: op(t, *args, ceil_mode=ceil_mode, return_indices=True), x, reference, **how)
    return check(lambda t: op(t, *args, ceil_mode=ceil_mode), x, reference, **how)


def check_avg(api, x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor=None, **how):
    op = getattr(api, f"avg_pool{x.dim() - 2}d")
    args = (kernel, stride or kernel, padding, ceil_mode, count_include_pad, *([divisor] if divisor else []))
    axes = sliding(x.shape[2:], kernel, stride, padding, 1, ceil_mode)
    return check(lambda t: op(t, *args), x, averages(axes, count_include_pad, divisor), **how)


def check_adaptive(api, kind, x, output, **how):
    op = partial(getattr(api, f"adaptive_{kind}_pool{len(output)}d"), output_size=output)
    axes = [oracle_pool.adaptive_axis(*pair) for pair in zip(x.shape[-len(output) :], output)]
    if kind == "max":
        return check(partial(op, return_indices=True), x, partial(oracle_pool.max_pool, axes=axes), **how)
    return check(op, x, averages(axes), **how)


def check_fractional(api, x, kernel, output, samples):
    """`samples` has one value per axis, outermost axis first, and serves every plane."""
    u = x.new_tensor(samples[::-1] if len(output) == 2 else samples).repeat(*x.shape[:2], 1)
    op = getattr(api, f"fractional_max_pool{len(output)}d")
    axes = [oracle_pool.fractional_axis(n, kernel, m, u) for n, m, u in zip(x.shape[2:], output, samples)]
    check(
        lambda t: op(t, kernel, output, return_indices=True, _random_samples=u),
        x,
        partial(oracle_pool.max_pool, axes=axes),
    )


def check_roi(api, name, x, boxes, output, layout=lambda g: g, **options):
    """`boxes` is a tensor, or rows that become a float32 tensor."""
    boxes = boxes if isinstance(boxes, torch.Tensor) else torch.tensor(boxes, dtype=torch.float32, device=x.device)
    reference = partial(pooled_boxes, name=name, boxes=boxes.tolist(), output=output, **options)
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
    used = tuple(map(slice, positions.shape))  # `src` may be larger than its index.
    out, pullback = oracle_scatter.scatter_reduce(array(base), dim, positions, array(src)[used], reduce, include_self)
    wanted = [out, None, np.zeros(src.shape)]
    wanted[1], wanted[2][used] = pullback(array(grad))
    for op in ops:
        results = gradients(op, base, src, grad=grad)
        assert results[0].is_contiguous() and results[0].dtype == base.dtype
        for got, want in zip(results, wanted):
            assert_close(got, want)

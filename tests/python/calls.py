"""One small call of each operator, written against an `api` that is either millpond or stock."""

import types

import torch
import torchvision

import millpond


def stock_api():
    """The stock functions as they are now, so that those which enable() replaces are seen."""
    modules = (torch, torchvision.ops, torch.nn.functional)
    names = {name: getattr(module, name) for module in modules for name in millpond.__all__ if hasattr(module, name)}
    return types.SimpleNamespace(**names, check_errors=millpond.check_errors)


STOCK = stock_api()
BOXES = [[0, 0.5, 1.25, 5.5, 6], [1, 2, 0.25, 6.5, 4.75]]


def _rows(x):
    return torch.arange(x.shape[1], device=x.device) * 5 % 3


def _spread(x):
    return _rows(x)[None, :, None, None].expand(x.shape)


def _boxes(x):
    return torch.tensor(BOXES, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)


def _samples(x):
    return torch.full((*x.shape[:2], 2), 0.375, dtype=x.dtype, device=x.device)


def _reduce(name, include_self):
    return lambda api, x: api.scatter_reduce(x.flip(0) * 0.9, 1, _spread(x), x, name, include_self=include_self)


# Each takes a [2, 4, 7, 8] tensor.
CALLS = {
    "max_pool2d": lambda api, x: api.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "max_pool1d": lambda api, x: api.max_pool1d(x[0], 2),
    "max_pool3d": lambda api, x: api.max_pool3d(x[None], 2, 1),
    "avg_pool2d": lambda api, x: api.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_avg_pool2d": lambda api, x: api.adaptive_avg_pool2d(x, (3, None)),
    "adaptive_max_pool2d": lambda api, x: api.adaptive_max_pool2d(x, 3),
    "fractional_max_pool2d": lambda api, x: api.fractional_max_pool2d(x, 2, 4, _random_samples=_samples(x)),
    "lp_pool2d": lambda api, x: api.lp_pool2d(x, 2, 3, 2),
    "max_unpool2d": lambda api, x: api.max_unpool2d(*api.max_pool2d(x[..., :8], 2, return_indices=True), 2),
    "roi_align": lambda api, x: api.roi_align(x, _boxes(x), 2, sampling_ratio=2),
    "roi_pool": lambda api, x: api.roi_pool(x, _boxes(x), 2),
    "ps_roi_align": lambda api, x: api.ps_roi_align(x, _boxes(x), 2),
    "ps_roi_pool": lambda api, x: api.ps_roi_pool(x, _boxes(x) * 0.9, 2),
    "scatter_add": lambda api, x: api.scatter_add(x * 2, 1, _spread(x), x),
    "index_add": lambda api, x: api.index_add(x * 2, 1, _rows(x), x, alpha=3),
    "index_reduce": lambda api, x: api.index_reduce(x.flip(0), 1, _rows(x), x, "amin"),
    "scatter_mean": _reduce("mean", False),
    "scatter_amax": _reduce("amax", True),
    "scatter_prod": _reduce("prod", True),
}

"""Pooling, ROI operators, scatter reductions and message passing that are fast, accurate and bitwise repeatable.

`millpond.enable()` routes PyTorch's and torchvision's operators here. The functions can also be called directly.
"""

import importlib
from typing import TYPE_CHECKING

from millpond._errors import check_errors
from millpond._graph import Edges, aggregate, edge_dot
from millpond._pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool1d_with_indices,
    adaptive_max_pool2d,
    adaptive_max_pool2d_with_indices,
    adaptive_max_pool3d,
    adaptive_max_pool3d_with_indices,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    fractional_max_pool2d,
    fractional_max_pool2d_with_indices,
    fractional_max_pool3d,
    fractional_max_pool3d_with_indices,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool1d_with_indices,
    max_pool2d,
    max_pool2d_with_indices,
    max_pool3d,
    max_pool3d_with_indices,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from millpond._roi import ps_roi_align, ps_roi_pool, roi_align, roi_align_3d, roi_align_rotated, roi_pool
from millpond._scatter import ScatterPlan, index_add, index_reduce, scatter_add, scatter_reduce
from millpond._switch import disable, enable, stats
from millpond._version import __version__ as __version__

if TYPE_CHECKING:
    from millpond._torch.pyramid import MultiScaleRoIAlign
    from millpond._torch.roi_modules import RoIAlign, RoIAlignRotated

__all__ = [
    "Edges",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIAlignRotated",
    "ScatterPlan",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_with_indices",
    "aggregate",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "check_errors",
    "disable",
    "edge_dot",
    "enable",
    "fractional_max_pool2d",
    "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
    "index_add",
    "index_reduce",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_align_3d",
    "roi_align_rotated",
    "roi_pool",
    "scatter_add",
    "scatter_reduce",
    "stats",
]


def __getattr__(name: str) -> object:
    # Each is a torch.nn.Module, so it cannot exist until torch is wanted.
    homes = {"MultiScaleRoIAlign": "pyramid", "RoIAlign": "roi_modules", "RoIAlignRotated": "roi_modules"}
    if name in homes:
        return getattr(importlib.import_module(f"millpond._torch.{homes[name]}"), name)
    raise AttributeError(f"module 'millpond' has no attribute {name!r}")

"""The functions of the torch_scatter package. Import this in its place, or call `install()`.

Wherever `index` is 1-D it may also be a millpond.ScatterPlan. Without `dim_size` or `out`, the size is read from the
index, which waits for a GPU.
"""

import sys

from millpond.torch_scatter import _scatter, _segment, composite, utils
from millpond.torch_scatter._scatter import scatter, scatter_max, scatter_mean, scatter_min, scatter_mul, scatter_sum
from millpond.torch_scatter._segment import (
    gather_coo,
    gather_csr,
    segment_coo,
    segment_csr,
    segment_max_coo,
    segment_max_csr,
    segment_mean_coo,
    segment_mean_csr,
    segment_min_coo,
    segment_min_csr,
    segment_sum_coo,
    segment_sum_csr,
)
from millpond.torch_scatter.composite import scatter_log_softmax, scatter_logsumexp, scatter_softmax, scatter_std

__version__ = "2.1.2"  # The release of torch_scatter that this stands for.
__all__ = [
    "gather_coo",
    "gather_csr",
    "install",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

scatter_add, segment_add_coo, segment_add_csr = scatter_sum, segment_sum_coo, segment_sum_csr


def install() -> None:
    """Makes `import torch_scatter` give this package. Call it before importing the libraries that look for it."""
    submodules = {
        "composite": composite,
        "utils": utils,
        "scatter": _scatter,
        "segment_coo": _segment,
        "segment_csr": _segment,
    }
    sys.modules.update({f"torch_scatter.{name}": module for name, module in submodules.items()})
    sys.modules["torch_scatter"] = sys.modules[__name__]

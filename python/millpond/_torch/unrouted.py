"""Counts the reductions that stay with stock because millpond has no route for them."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import cast

import torch

from millpond._torch import internals, runtime
from millpond._torch.routing import StockKernel

# Each adds floats by atomics on a GPU, so a run that calls one may not repeat.
_OPERATORS = (
    *(f"grid_sampler_{rank}d_backward" for rank in (2, 3)),
    "cudnn_grid_sampler_backward",
    *(f"upsample_{kind}_backward" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{kind}_aa_backward" for kind in ("bilinear2d", "bicubic2d")),
    *(f"{kind}_pad{rank}d_backward" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    "_embedding_bag_dense_backward",
    "_ctc_loss_backward",
    "nll_loss2d_forward",
    "histc",
    "put_",
)


@contextlib.contextmanager
def counting(counts: Counter[str]) -> Iterator[None]:
    def count(name: str, stock: StockKernel, keys: internals.KeySet, /, *args: object, **kwargs: object) -> object:
        counts[name] += 1
        return stock.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=internals.OVERRIDE_WARNING)
            for name, key in ((name, key) for name in _OPERATORS for key in runtime.keys_to_route()):
                if getattr(torch.ops.aten, name).default.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key)):
                    stock = cast(StockKernel, torch.library.get_kernel(f"aten::{name}", key))
                    library.impl(name, functools.partial(count, name, stock), key, with_keyset=True)
        yield
    finally:
        internals.destroy(library)

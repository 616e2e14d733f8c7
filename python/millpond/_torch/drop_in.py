"""Installs the routes and patches of the chosen families, and returns how to undo that."""

import contextlib
import importlib
import importlib.util
import warnings
from collections.abc import Iterator

import torch
import torch.compiler.config

import millpond
from millpond import _core
from millpond._torch import internals, patches, routes_pool, routes_roi, routes_scatter
from millpond._torch.routing import register


@contextlib.contextmanager
def _separate_compiled_graphs(families: frozenset[str]) -> Iterator[None]:
    """torch.compile's caches do not know of overrides, and would reuse a graph made with the other kernels."""
    before = torch.compiler.config.cache_key_tag
    torch.compiler.config.cache_key_tag = "-".join([before, "millpond", millpond.__version__, *sorted(families)])
    internals.forget_compiled_graphs()
    try:
        yield
    finally:
        torch.compiler.config.cache_key_tag = before
        internals.forget_compiled_graphs()


def _device_keys() -> list[str]:
    if _core.built_with_cuda():
        return ["CPU", "CUDA"]
    if torch.version.cuda is not None and torch.cuda.device_count() > 0:
        warnings.warn("millpond was built without nvcc, so CUDA tensors stay with PyTorch's kernels", stacklevel=5)
    return ["CPU", "MPS"] if torch.backends.mps.is_available() else ["CPU"]


def install(families: frozenset[str]) -> contextlib.ExitStack:
    keys = _device_keys()
    device_types = [key.lower() for key in keys]
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        if families:
            undo.enter_context(_separate_compiled_graphs(families))
        if "pool" in families:
            register(undo.enter_context(internals.overriding("aten")), "pool", routes_pool.ROUTES, keys)
            for rank in (1, 2, 3):
                undo.enter_context(patches.patch_lp_pool(rank, device_types))
        if "scatter" in families:
            register(undo.enter_context(internals.overriding("aten")), "scatter", routes_scatter.ROUTES, keys)
        if "roi" in families and importlib.util.find_spec("torchvision") is not None:
            importlib.import_module("torchvision")  # Defines the operators.
            library = undo.enter_context(internals.overriding("torchvision"))
            register(library, "roi", routes_roi.ROUTES, keys)
            routes_roi.skip_autocast_copy(library, keys)
            undo.enter_context(patches.patch_pyramid(device_types))
            undo.enter_context(patches.patch_deterministic_roi_align(device_types))
        return undo.pop_all()

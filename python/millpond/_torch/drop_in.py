"""Brings the dispatcher, the patches and torch.compile's caches in line with the families that are wanted.

Every step may be repeated, so a switch that was interrupted is mended by the next.
"""

import functools
import hashlib
import importlib
import importlib.util
import pathlib
import re
import warnings
from collections.abc import Sequence

import torch
import torch.compiler.config

from millpond._interrupts import deferred_interrupts
from millpond._torch import (
    adapter,
    definitions,
    internals,
    patches,
    pyg,
    routes_gather,
    routes_pool,
    routes_roi,
    routes_scatter,
    routing,
    runtime,
)

_ROUTES = {
    "pool": routes_pool.ROUTES,
    "roi": routes_roi.ROUTES,
    "scatter": routes_scatter.ROUTES,
    "gather": routes_gather.ROUTES,
}


class _Installation:
    """A family's kernels. Under the adapter they stay for good; without it they go, as they would slow stock down."""

    def __init__(self, family: str, device_keys: Sequence[str], native: adapter.Adapter | None) -> None:
        slots = ((route, slot) for key in device_keys for route in _ROUTES[family] for slot in route.slots(key))
        self._kernels = [routing.Kernel(family, route, slot) for route, slot in slots]
        self.native = native
        self._libraries: list[torch.library.Library] = []
        self._is_registered = self._is_complete = False
        for kernel in self._kernels if native is not None else ():
            native.remember_stock(kernel.slot, family, kernel.stock is not None)  # type: ignore[union-attr]

    def complete(self) -> None:
        if not self._is_registered:
            self._register()
            self._is_registered = True
        if self.native is not None and not self._is_complete:
            self.native.cover(kernel.slot for kernel in self._kernels)
            self._is_complete = True

    def _register(self) -> None:
        self._libraries.append(torch.library.Library(self._kernels[0].slot.operator.partition("::")[0], "IMPL"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=internals.OVERRIDE_WARNING)
            for kernel in self._kernels:
                if kernel.route.serve is None:
                    continue
                name = kernel.slot.operator.partition("::")[2]
                self._libraries[-1].impl(name, kernel, kernel.slot.key, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        self._is_registered = False
        for library in self._libraries:
            internals.destroy(library)


_installed: dict[str, _Installation] = {}


def _has_operators(family: str) -> bool:
    if family != "roi":
        return True
    if importlib.util.find_spec("torchvision") is None:
        return False
    try:
        with deferred_interrupts():
            importlib.import_module("torchvision")
    except (ImportError, RuntimeError) as error:  # As when it was built for another torch.
        runtime.warn_once(f"millpond leaves the ROI operators alone, as torchvision cannot be imported: {error}")
        return False
    return hasattr(torch.ops.torchvision, "roi_align")


@functools.cache
def _digest_of_rules() -> str:
    sources = sorted(pathlib.Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, sources))).hexdigest()[:16]


def _separate_compiled_graphs(families: frozenset[str]) -> None:
    """torch.compile's caches do not know of overrides, and would reuse a graph made under other rules."""
    theirs = re.sub(r"\[millpond .*?\]", "", torch.compiler.config.cache_key_tag)
    ours = f"[millpond {_digest_of_rules()} {' '.join(sorted(families))}]" if families else ""
    torch.compiler.config.cache_key_tag = theirs + ours
    internals.forget_compiled_graphs()


def switch_to(wanted: frozenset[str]) -> None:
    families = frozenset(filter(_has_operators, wanted))
    if families:
        native, device_keys = definitions.define_all_with_adapter(), runtime.keys_to_route()
    for family in families & _ROUTES.keys():
        if family not in _installed:
            _installed[family] = _Installation(family, device_keys, native)
        _installed[family].complete()
    routing.enabled = families
    if adapter.current is not None:
        adapter.current.enable(families)
    for family, installation in list(_installed.items()):
        if family not in families and installation.native is None:
            installation.remove()
            del _installed[family]
    for patch in patches.PATCHES:
        patch.apply() if patch.families & families else patch.remove()
    pyg.apply() if "graph" in families else pyg.remove()
    _separate_compiled_graphs(families)

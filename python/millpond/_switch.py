"""Turning the drop-in on and off."""

import threading
from collections.abc import Iterable

from millpond._counts import FAMILIES, totals
from millpond._interrupts import deferred_interrupts

_lock = threading.RLock()
_enabled: frozenset[str] = frozenset()
_is_settled = True  # False if a switch was interrupted. The next one then finishes or undoes it.


def _switch_to(families: frozenset[str]) -> None:
    global _enabled, _is_settled
    with _lock:
        if families == _enabled and _is_settled:
            return
        _is_settled = False
        with deferred_interrupts():
            from millpond._torch import drop_in
        drop_in.switch_to(families)
        _enabled, _is_settled = families, True


class _Restore:
    """Lets `enable()` stand alone or head a `with` block."""

    def __init__(self, families: frozenset[str]) -> None:
        self._families = families

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _switch_to(self._families)


def enable(only: str | Iterable[str] | None = None) -> _Restore:
    """Routes PyTorch's and torchvision's pooling, ROI, scatter and gather operators to millpond, in every thread.

    `only` names the families to route, of "pool", "roi", "scatter", "gather" and "graph", which is PyTorch Geometric's
    layers; the others go back to stock. In a `with` statement, leaving the block restores what was routed before it.

    The first call on a machine compiles the native adapter, which takes half a minute. The first that routes a family
    needs other threads to run no operators; with the adapter, later calls do not.
    """
    families = frozenset(FAMILIES if only is None else [only] if isinstance(only, str) else only)
    if not families <= set(FAMILIES):
        raise ValueError(f"enable: only is {only!r}, but must name families from {FAMILIES}")
    with _lock:
        restore = _Restore(_enabled)
        _switch_to(families)
    return restore


def disable() -> None:
    """Gives every operator back to stock."""
    _switch_to(frozenset())


def stats() -> dict[str, dict[str, int]]:
    """Counts the stock calls that reached millpond: `{"served": {operator: calls}, "passed_on": {operator: calls}}`."""
    return totals()

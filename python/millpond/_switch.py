"""Turning the drop-in on and off."""

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack

FAMILIES = ("pool", "roi", "scatter")

served: Counter[str] = Counter()
passed_on: Counter[str] = Counter()

_lock = threading.RLock()
_enabled: frozenset[str] = frozenset()
_undo = ExitStack()


def _switch_to(families: frozenset[str]) -> None:
    global _enabled, _undo
    with _lock:
        if families == _enabled:
            return
        from millpond._torch import drop_in

        _undo.close()
        _enabled = frozenset()
        _undo = drop_in.install(families)
        _enabled = families


class _Restore:
    """Lets `enable()` stand alone or head a `with` block."""

    def __init__(self, families: frozenset[str]) -> None:
        self._families = families

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _switch_to(self._families)


def enable(only: str | Iterable[str] | None = None) -> _Restore:
    """Routes PyTorch's and torchvision's pooling, ROI and scatter operators to millpond, in every thread.

    `only` names the families to route, of "pool", "roi" and "scatter"; the others go back to stock. In a `with`
    statement, leaving the block restores what was routed before it. Call this while no other thread runs operators.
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
    return {"served": dict(served), "passed_on": dict(passed_on)}

"""Loads the native adapter (python/adapter in the sources), and passes it what it needs of Python."""

import contextlib
import ctypes
import os
import pathlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from millpond import _core, _counts
from millpond._torch import adapter_build, runtime

_Report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


class Slot(NamedTuple):
    operator: str  # With its namespace and overload.
    key: str


def short_name(operator: str) -> str:
    return operator.partition("::")[2].partition(".")[0]


def _bits(families: Iterable[str]) -> int:
    return sum(1 << _counts.FAMILIES.index(family) for family in families)


class Adapter:
    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._library = ctypes.PyDLL(str(path))  # Its calls keep the GIL, so they never overlap.
        for name in ("millpond_remember_stock", "millpond_remember_general", "millpond_cover"):
            getattr(self._library, name).restype = ctypes.c_char_p
        stream = (
            runtime.address_in("cuda", "aoti_torch_get_current_cuda_stream") if "CUDA" in runtime.NATIVE_KEYS else 0
        )
        self._library.millpond_start(*map(ctypes.c_void_p, (_core.TABLE_ADDRESS, runtime.PARALLEL_FOR, stream)))

    @staticmethod
    def _check(error: bytes | None) -> None:
        if error is not None:
            raise RuntimeError(f"millpond's adapter: {error.decode()}")

    def remember_stock(self, slot: Slot, family: str, has_kernel: bool) -> None:
        """Before the general path covers it."""
        self._check(self._library.millpond_remember_stock(*map(str.encode, slot), _bits([family]), has_kernel))

    def cover(self, slots: Iterable[Slot]) -> None:
        """Lays a kernel over the general path's in each, for good."""
        for slot in slots:
            self._check(self._library.millpond_remember_general(*map(str.encode, slot)))
        self._check(self._library.millpond_cover())

    def enable(self, families: Iterable[str]) -> None:
        self._library.millpond_enable(_bits(families))

    def stand_aside(self, aside: bool) -> None:
        self._library.millpond_stand_aside(aside)

    def counts(self) -> _counts.Counts:
        counts = _counts.Counts(Counter(), Counter())

        def report(operator: bytes, served: int, passed_on: int) -> None:
            counts.served[short_name(operator.decode())] += served
            counts.passed_on[short_name(operator.decode())] += passed_on

        self._library.millpond_count(_Report(report))
        return counts


current: Adapter | None = None
absence = ""  # Why there is none, once a build has been asked for.
_asides = 0


def _is_switched_off() -> bool:
    return os.environ.get("MILLPOND_ADAPTER") == "0"


def _load(path: pathlib.Path) -> Adapter:
    global current
    loaded = Adapter(path)
    loaded.stand_aside(_asides > 0)
    _counts.others["adapter"] = loaded.counts
    current = loaded
    return loaded


def load_if_built() -> Adapter | None:
    if current is None and not _is_switched_off() and (path := adapter_build.find()) is not None:
        with contextlib.suppress(OSError):  # A damaged file is for load_or_build to replace.
            _load(path)
    return current


def load_or_build(retry: bool) -> Adapter | None:
    global absence
    if load_if_built() is not None or (absence and not retry):
        return current
    if _is_switched_off():
        absence = "MILLPOND_ADAPTER is 0"
        return None
    try:
        return _load(adapter_build.build(retry))
    except adapter_build.Unavailable as reason:
        absence = str(reason)
        warnings.warn(
            f"millpond has no native adapter, as {reason}. Results are the same, but each call takes longer on the "
            "host. MILLPOND_ADAPTER=0 silences this.",
            stacklevel=2,
        )
        return None


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    """Within this, the general path serves every call of every thread."""

    def count(change: int) -> None:
        global _asides
        _asides += change
        if current is not None:
            current.stand_aside(_asides > 0)

    count(1)
    try:
        yield
    finally:
        count(-1)

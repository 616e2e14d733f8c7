"""Defines torch.ops.millpond, and lays the adapter over it."""

import functools
from typing import NoReturn

import torch

from millpond._errors import IndexOutOfRange
from millpond._torch import adapter, internals, pool, roi, runtime, scatter
from millpond._torch.primitive import Composite, define


def _raise_index_error(message: str) -> NoReturn:
    raise IndexOutOfRange(message)


_OPERATORS = (
    *pool.OPERATORS,
    *roi.OPERATORS,
    *scatter.OPERATORS,
    Composite("raise_index_error(str message) -> ()", _raise_index_error, is_in_adapter=False),
)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("millpond", "FRAGMENT")
    try:
        for description in _OPERATORS:
            define(library, description)
        library.impl("roi_backward", roi.backward_map_by_map, "Batched")
    except BaseException:
        internals.destroy(library)  # So that it can be tried again, as after an interrupt.
        raise
    return library


def _cover(native: adapter.Adapter | None) -> None:
    if native is not None:
        names = [each.schema.partition("(")[0] for each in _OPERATORS if each.is_in_adapter]
        keys = [kind + device for device in runtime.NATIVE_KEYS for kind in ("", "Autograd")]
        native.cover([adapter.Slot(f"millpond::{name}", key) for name in names for key in keys])


def define_all() -> None:
    """Never compiles: the adapter is used if it was built before."""
    _library()
    _cover(adapter.load_if_built())


def define_all_with_adapter(retry: bool = False) -> adapter.Adapter | None:
    """`retry` compiles even if that has failed before."""
    _library()
    _cover(native := adapter.load_or_build(retry))
    return native

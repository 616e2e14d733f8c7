"""Defines torch.ops.millpond, and lays the adapter over it."""

import functools
import itertools
from typing import Any, NoReturn

import torch

from millpond._errors import IndexOutOfRange
from millpond._torch import adapter, graph, internals, pool, roi, runtime, scatter
from millpond._torch.primitive import Composite, define


def _raise_index_error(message: str) -> NoReturn:
    raise IndexOutOfRange(message)


_OPERATORS: tuple[Any, ...] = (
    *graph.OPERATORS,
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


@functools.cache
def _cover(native: adapter.Adapter | None) -> None:
    if native is None:
        return
    slots = []
    for description, device in itertools.product(_OPERATORS, runtime.NATIVE_KEYS):
        name = "millpond::" + description.schema.partition("(")[0]
        if description.is_in_adapter:
            slots += [adapter.Slot(name, device), adapter.Slot(name, f"Autograd{device}")]
        if description.is_in_adapter and not isinstance(description, Composite):
            slots.append(adapter.Slot(f"{name}.compiled", device))
    native.cover(slots)


def define_all() -> None:
    """Never compiles: the adapter is used if it was built before."""
    _library()
    _cover(adapter.load_if_built())


def define_all_with_adapter(retry: bool = False) -> adapter.Adapter | None:
    """`retry` compiles even if that has failed before."""
    _library()
    _cover(native := adapter.load_or_build(retry))
    return native

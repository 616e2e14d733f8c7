"""Tensors without data, as the core can check them and choose their layout."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from millpond import _core
from millpond._torch import internals

_UNKNOWN_LENGTH = 2  # Like any length but 0 and 1, as far as layout goes.


def examples_of(sizes: Iterable[int]) -> list[int]:
    return [_UNKNOWN_LENGTH if (example := internals.example_of(size)) is None else example for size in sizes]


def outline(tensor: Tensor) -> _core.Outline:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _core.Outline(examples_of(tensor.shape), examples_of(tensor.stride()), dtype, tensor.device.type)


def outlines_of(args: Sequence[object]) -> Sequence[object] | None:
    """An operator's arguments with outlines for tensors and examples for sizes. None if one depends on data."""
    unknown: list[object] = []

    def convert(value: Tensor | torch.SymInt) -> object:
        sizes = [*value.shape, *value.stride()] if isinstance(value, Tensor) else [value]
        unknown.extend(size for size in sizes if internals.example_of(size) is None)
        return outline(value) if isinstance(value, Tensor) else internals.example_of(value)

    converted: Sequence[object] = internals.tree_map_only((Tensor, torch.SymInt, torch.SymFloat), convert, args)
    return None if unknown else converted


def empty_in_layout(
    like: Tensor, shape: Sequence[int], rank: int, channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """The channels are the axis before the last `rank`."""
    order = list(range(len(shape)))
    if channels_last:
        order.append(order.pop(-rank - 1))
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)

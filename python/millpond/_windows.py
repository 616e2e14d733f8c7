"""From pooling arguments, as people type them, to the description that the core takes. The core checks the values."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
OutputSize: TypeAlias = int | Sequence[int | None] | None


class Windows(NamedTuple):
    """Where the windows lie, as millpond/pool.h describes. A list has one value per axis, or one for all, or none."""

    rank: int
    rule: str  # "sliding", "padded", "same", "adaptive" or "fractional"
    kernel_size: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    output_size: Sequence[int] = ()
    ceil_mode: bool = False


class Divisor(NamedTuple):
    count_include_pad: bool = True
    override: int | None = None


class InputForm(NamedTuple):
    """The input of a forward pass, as its backward pass knows it."""

    shape: Sequence[int]
    channels_last: bool = False


def as_sequence(value: object) -> Sequence[Any]:
    if isinstance(value, (tuple, list)):
        return value
    is_array = not isinstance(value, int) and getattr(value, "ndim", 0) > 0
    return value.tolist() if is_array else (value,)  # type: ignore[attr-defined]


def per_axis(value: object, rank: int) -> Sequence[Any]:
    values = as_sequence(value)
    return tuple(values) * rank if len(values) == 1 else values


def _integer(value: int) -> int:
    is_symbol = type(value).__name__ == "SymInt"  # Asking for its value would tie a traced graph to it.
    return value if is_symbol or isinstance(value, int) else operator.index(value)


def integers(name: str, argument: str, value: Ints) -> Sequence[int]:
    """Python's own integers, from any that an operator was given."""
    if isinstance(value, int):
        return (value,)
    values = as_sequence(value)
    if not all(hasattr(each, "__index__") for each in values if not isinstance(each, int)):
        raise TypeError(f"{name}: {argument} is {values!r}, but must be a few 64-bit integers")
    return [_integer(each) for each in values]


def flag(name: str, argument: str, value: object) -> bool:
    """Any string is true, so one here is an argument that was meant for another place."""
    if isinstance(value, (str, bytes)):
        raise TypeError(f"{name}: {argument} is {value!r}, but must be True or False")
    return bool(value)


def sliding(
    name: str, rank: int, kernel_size: Ints, stride: Ints | None, padding: Padding, dilation: Ints, ceil_mode: bool
) -> Windows:
    rule, ceil_mode = "sliding", flag(name, "ceil_mode", ceil_mode)
    pads = as_sequence(padding)
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"{name}: padding is {padding!r}, but the only names are 'same' and 'valid'")
        rule, pads, ceil_mode = ("same", (), False) if padding == "same" else (rule, (), ceil_mode)
    elif not isinstance(padding, int) and any(isinstance(pad, (tuple, list)) for pad in pads):
        pairs = [per_axis(pad, 2) for pad in per_axis(pads, rank)]
        if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
            raise RuntimeError(f"{name}: padding is {padding!r}, but must be {rank} (before, after) pairs")
        rule, pads = "padded", [side for pair in pairs for side in pair]
    return Windows(
        rank,
        rule,
        integers(name, "kernel_size", kernel_size),
        () if stride is None else integers(name, "stride", stride),
        integers(name, "padding", padding if isinstance(padding, int) else pads),
        integers(name, "dilation", dilation),
        (),
        ceil_mode,
    )


def adaptive(name: str, rank: int, shape: Sequence[int], output_size: OutputSize) -> Windows:
    sizes = per_axis(output_size, rank)
    if len(sizes) == rank <= len(shape):
        sizes = [shape[axis - rank] if size is None else size for axis, size in enumerate(sizes)]
    return Windows(rank, "adaptive", output_size=integers(name, "output_size", sizes))

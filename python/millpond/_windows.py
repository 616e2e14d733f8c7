"""From pooling arguments, as people type them, to the tuple that the core takes. The core checks the values."""

from collections.abc import Sequence
from typing import Any, TypeAlias

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
# (rank, rule, kernel_size, stride, padding, dilation, output_size, ceil_mode)
Windows: TypeAlias = tuple[int, str, Sequence[int], Sequence[int], Sequence[int], Sequence[int], Sequence[int], bool]


def as_sequence(value: Any) -> Sequence[Any]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, int):
        return (value,)
    return value.tolist() if getattr(value, "ndim", 0) > 0 else (value,)


def per_axis(value: Any, rank: int) -> Sequence[Any]:
    values = as_sequence(value)
    return tuple(values) * rank if len(values) == 1 else values


def sliding(rank: int, kernel_size: Ints, stride: Ints | None, padding: Padding, dilation: Ints, ceil: bool) -> Windows:
    rule = "sliding"
    pads = as_sequence(padding)
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"pooling: padding is {padding!r}, but the only names are 'same' and 'valid'")
        rule, pads, ceil = ("same", (), False) if padding == "same" else (rule, (), ceil)
    elif not isinstance(padding, int) and any(isinstance(pad, (tuple, list)) for pad in pads):
        pairs = [per_axis(pad, 2) for pad in per_axis(pads, rank)]
        if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
            raise RuntimeError(f"pooling: padding is {padding!r}, but must be {rank} (before, after) pairs")
        rule, pads = "padded", [side for pair in pairs for side in pair]
    strides = () if stride is None else as_sequence(stride)
    return rank, rule, as_sequence(kernel_size), strides, pads, as_sequence(dilation), (), bool(ceil)


def adaptive(shape: Sequence[int], rank: int, output_size: int | Sequence[int | None] | None) -> Windows:
    sizes = per_axis(output_size, rank)
    if len(sizes) == rank <= len(shape):
        sizes = [shape[axis - rank] if size is None else size for axis, size in enumerate(sizes)]
    return rank, "adaptive", (), (), (), (), sizes, False


def fractional(rank: int, kernel_size: Ints, output_size: Ints) -> Windows:
    return rank, "fractional", as_sequence(kernel_size), (), (), (), as_sequence(output_size), False


def keeps_layout(windows: Sequence[Any], is_max: bool) -> bool:
    """Whether PyTorch gives a channels-last output for a channels-last input."""
    rank, rule = windows[0], windows[1]
    return bool(rule != "fractional" and (rank == 2 or (rank == 3 and is_max and rule != "adaptive")))

"""The ROI operators of torchvision.ops, and three more."""

from collections.abc import Sequence

from millpond._frameworks import operators_for
from millpond._options import Array, RoiOptions
from millpond._windows import Ints, flag, integers, per_axis


def _options(method: str, scale: float, ratio: int = 0, aligned: bool = False, clockwise: bool = False) -> RoiOptions:
    (ratio,) = integers(method, "sampling_ratio", ratio)
    return RoiOptions(
        method, (float(scale),), ratio, flag(method, "aligned", aligned), flag(method, "clockwise", clockwise)
    )


def pool_boxes(maps: Sequence[Array], boxes: Array, output_size: Ints, options: RoiOptions, rank: int = 2) -> Array:
    name, operators = options.method, operators_for(maps[0])
    columns = 5 if name == "roi_align_rotated" else 2 * rank
    listed = isinstance(boxes, (list, tuple))
    for rows in boxes if listed else [boxes]:
        shape = getattr(rows, "shape", None)
        if shape is None or len(shape) != 2 or shape[1] != columns + (not listed):
            raise BadBoxes(
                f"{name}: boxes has shape {shape}, but must be [K, {columns + 1}] or a list of [L, {columns}] tensors"
            )
    size = per_axis(integers(name, "output_size", output_size), rank)
    if len(size) != rank:
        raise RuntimeError(f"{name}: output_size is {output_size}, but must be one integer or {rank}")
    return operators.roi_pool(maps, operators.number_boxes(boxes) if listed else boxes, size, options)


class BadBoxes(AssertionError, RuntimeError):
    """torchvision asserts the shape of the boxes in Python, and checks it again in C++."""


def roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: str = "avg",
) -> Array:
    """The mean of each bin's bilinear samples, as in torchvision.ops; with `mode="max"`, the largest, as in mmcv."""
    if mode not in ("avg", "max"):
        raise ValueError(f"roi_align: mode is {mode!r}, but must be 'avg' or 'max'")
    method = "roi_align" if mode == "avg" else "roi_align_max"
    return pool_boxes((input,), boxes, output_size, _options(method, spatial_scale, sampling_ratio, aligned))


def roi_pool(input: Array, boxes: Array | Sequence[Array], output_size: Ints, spatial_scale: float = 1.0) -> Array:
    """The largest pixel of each bin, as in torchvision.ops."""
    return pool_boxes((input,), boxes, output_size, _options("roi_pool", spatial_scale))


def ps_roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Array:
    """Position-sensitive roi_align, as in torchvision.ops."""
    return pool_boxes((input,), boxes, output_size, _options("ps_roi_align", spatial_scale, sampling_ratio))


def ps_roi_pool(input: Array, boxes: Array | Sequence[Array], output_size: Ints, spatial_scale: float = 1.0) -> Array:
    """The position-sensitive mean of each bin's pixels, as in torchvision.ops."""
    return pool_boxes((input,), boxes, output_size, _options("ps_roi_pool", spatial_scale))


def roi_align_rotated(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Array:
    """roi_align for rows of (image, centre x, centre y, width, height, radians), with mmcv's arguments and defaults."""
    options = _options("roi_align_rotated", spatial_scale, sampling_ratio, aligned, clockwise)
    return pool_boxes((input,), boxes, output_size, options)


def roi_align_3d(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    """roi_align on an [N, C, D, H, W] map, for rows of (image, x1, y1, z1, x2, y2, z2). Bins are (D, H, W)."""
    return pool_boxes((input,), boxes, output_size, _options("roi_align", spatial_scale, sampling_ratio, aligned), 3)

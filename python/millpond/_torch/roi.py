"""The ROI operators with their gradient. Boxes get none, and there is no second derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from millpond import _core
from millpond._roi import RoiOptions
from millpond._torch import internals
from millpond._torch.pool_shapes import empty_in_layout
from millpond._torch.primitive import absent, is_present, needs_gradient, primitive
from millpond._torch.runtime import runtimes_of

runtime_for = runtimes_of("roi")
_OPTIONS = "str method, float[] scales, int sampling_ratio, bool aligned, bool clockwise, float canonical, int level"
_OPTION_COUNT = 7
_HAS_WINNERS = ("roi_pool", "roi_align_max")


def number_boxes(boxes: Sequence[Tensor]) -> Tensor:
    """One tensor of boxes per image, as rows that start with the image's number."""
    rows = torch.cat(list(boxes))
    rows = rows.float() if rows.dtype.itemsize == 2 else rows  # 16 bits cannot count a large batch.
    numbers = torch.arange(len(boxes), dtype=rows.dtype, device=rows.device).unbind()
    images = torch.cat([number.expand(each.shape[0], 1) for number, each in zip(numbers, boxes, strict=True)])
    return torch.cat([images, rows], 1)


def roi_pool(maps: Sequence[Tensor], boxes: Tensor, size: Sequence[int], how: RoiOptions, winners: bool = False) -> Any:
    """Returns the output and, if they are asked for or the gradient needs them, the winners."""
    if boxes.dtype != maps[0].dtype and boxes.dtype.itemsize == 2 and torch.is_autocast_enabled(boxes.device.type):
        boxes = boxes.float()
    record = how[0] in _HAS_WINNERS and (winners or needs_gradient(*maps) or internals.transforms_are_active())
    return _roi_forward(boxes.detach() if boxes.requires_grad else boxes, size, record, *how, *maps)


def _each_in_turn(function: Any, size: int, dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    return [
        function(*(arg.select(dim, at) if isinstance(dim, int) else arg for arg, dim in zip(args, dims, strict=True)))
        for at in range(size)
    ]


class RoiForward:
    @staticmethod
    def compute(boxes: Tensor, size: Sequence[int], record: bool, *rest: Any) -> tuple[Tensor, Tensor | None]:
        maps = rest[_OPTION_COUNT:]
        return _core.roi_forward(runtime_for(boxes), maps, boxes, size, record, rest[:_OPTION_COUNT])

    @staticmethod
    def fake(boxes: Tensor, size: Sequence[int], record: bool, *rest: Any) -> tuple[Tensor, Tensor]:
        first = rest[_OPTION_COUNT]
        channels = first.shape[1] // (size[0] * size[1]) if rest[0].startswith("ps_") else first.shape[1]
        output = first.new_empty(boxes.shape[0], channels, *size)
        return output, torch.empty_like(output, dtype=torch.int32) if record else absent(output)

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: tuple[Tensor, Tensor]) -> Sequence[Tensor | None]:
        boxes, ctx.size, record, *rest = args
        ctx.how, maps = rest[:_OPTION_COUNT], rest[_OPTION_COUNT:]
        ctx.shapes = [each.shape for each in maps]
        # Position-sensitive bins of one pixel are far apart among the channels, so those gradients are contiguous.
        ctx.channels_last = bool(maps[0].stride(1) == 1) and not ctx.how[0].startswith("ps_")
        if ctx.how[0] in _HAS_WINNERS and not record:  # A graph captured without gradients is being trained.
            return boxes, _roi_forward(boxes, ctx.size, True, *ctx.how, maps[0].detach())[1]
        return boxes, output[1] if record else None

    @staticmethod
    def backward(ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor | None]:
        grads = roi_backward(grad, saved[0], saved[1], ctx.shapes, ctx.channels_last, ctx.how)
        return *(None,) * (3 + _OPTION_COUNT), *grads

    @staticmethod
    def jvp(ctx: Any, saved: Sequence[Tensor], *tangents: Tensor) -> tuple[Tensor, None]:
        if ctx.how[0] in _HAS_WINNERS:
            raise NotImplementedError(
                f"{ctx.how[0]}: forward-mode derivatives are only defined for the averaging methods"
            )
        return _roi_forward(saved[0], ctx.size, False, *ctx.how, *tangents[3 + _OPTION_COUNT :])[0], None

    @staticmethod
    def vmap(size: int, dims: Sequence[Any], *args: Any) -> tuple[Tensor, Tensor | None]:
        outputs, winners = zip(*_each_in_turn(_roi_forward, size, dims, args), strict=True)
        return torch.stack(outputs), torch.stack(winners) if is_present(winners[0]) else None


class RoiBackward:
    """`shapes` holds those of all levels, end to end."""

    @staticmethod
    def compute(
        grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Any, last: bool, *how: Any
    ) -> list[Tensor]:
        return _core.roi_backward(runtime_for(grad), grad, boxes, winners, _split(shapes, grad.ndim), last, how)

    @staticmethod
    def fake(grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Any, last: bool, *_: Any) -> list[Tensor]:
        return [empty_in_layout(grad, shape, last) for shape in _split(shapes, grad.ndim)]

    @staticmethod
    def save(ctx: Any, args: Sequence[Any], output: Any) -> Sequence[Tensor]:
        ctx.method = args[5]
        return ()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(f"{ctx.method}: there is no second derivative, so double backward is not supported")

    jvp = backward

    @staticmethod
    def vmap(size: int, dims: Sequence[Any], *args: Any) -> list[Tensor]:
        return [torch.stack(level) for level in zip(*_each_in_turn(_roi_backward, size, dims, args), strict=True)]


def _split(values: Sequence[int], length: int) -> list[Sequence[int]]:
    return [values[at : at + length] for at in range(0, len(values), length)]


def roi_backward(
    grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Sequence[Any], channels_last: bool, how: Sequence[Any]
) -> Any:
    return _roi_backward(grad, boxes, winners, [length for shape in shapes for length in shape], channels_last, *how)


_roi_forward = primitive(
    RoiForward,
    f"roi_forward(Tensor boxes, SymInt[] size, bool record, {_OPTIONS}, Tensor[] maps) -> (Tensor, Tensor)",
    listed_from=3 + _OPTION_COUNT,
)
_roi_backward = primitive(
    RoiBackward,
    f"roi_backward(Tensor grad, Tensor boxes, Tensor? winners, SymInt[] shapes, bool last, {_OPTIONS}) -> Tensor[]",
)

"""The ROI operators with their gradient. Boxes get none, and there is no second derivative."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from millpond import _core
from millpond._options import RoiOptions
from millpond._torch import internals
from millpond._torch.outlines import empty_in_layout, outline
from millpond._torch.primitive import (
    Composite,
    Derivative,
    Gradients,
    Primitive,
    Saved,
    absent,
    is_present,
    needs_gradient,
    same_library,
)

_OPTIONS = "str method, float[] scales, int sampling_ratio, bool aligned, bool clockwise, float canonical, int level"
_BACKWARD = f"Tensor grad, Tensor boxes, Tensor? winners, SymInt[] shapes, bool last, {_OPTIONS}"


def number_boxes(boxes: Sequence[Tensor]) -> Tensor:
    rows = torch.cat([same_library("the boxes", each) for each in boxes])
    rows = rows.float() if rows.dtype.itemsize == 2 else rows  # 16 bits cannot count a large batch.
    numbers = torch.arange(len(boxes), dtype=rows.dtype, device=rows.device).unbind()
    images = torch.cat([number.expand(each.shape[0], 1) for number, each in zip(numbers, boxes, strict=True)])
    return torch.cat([images, rows], 1)


def roi_forward(
    maps: Sequence[Tensor], boxes: Tensor, size: Sequence[int], record: bool, options: RoiOptions
) -> tuple[Tensor, Tensor]:
    """The output and, with `record`, the winners."""
    result = torch.ops.millpond.roi_forward.default(boxes, size, record, *options, list(maps))
    return cast("tuple[Tensor, Tensor]", result)


def roi_pool(maps: Sequence[Tensor], boxes: Tensor, size: Sequence[int], options: RoiOptions) -> Tensor:
    boxes = same_library(options.method, boxes)
    if boxes.dtype != maps[0].dtype and boxes.dtype.itemsize == 2 and torch.is_autocast_enabled(boxes.device.type):
        boxes = boxes.float()
    record = options.has_winners() and (needs_gradient(*maps, boxes) or internals.transforms_are_active())
    return roi_forward(maps, boxes, size, record, options)[0]


def roi_backward(
    grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Sequence[int], channels_last: bool, options: RoiOptions
) -> list[Tensor]:
    """`shapes` holds those of all maps, end to end."""
    result = torch.ops.millpond.roi_backward.default(grad, boxes, winners, shapes, channels_last, *options)
    return cast("list[Tensor]", result)


def _gradients(
    grad: Tensor, saved: Saved, wanted: Sequence[bool], shapes: Sequence[int], channels_last: bool, options: RoiOptions
) -> Gradients:
    boxes, winners = saved
    if not any(wanted[:-1]):
        return [None] * len(wanted)
    return [*roi_backward(grad, cast(Tensor, boxes), winners, shapes, channels_last, options), None]


def _tangent(tangents: Sequence[Tensor], saved: Saved, size: Sequence[int], options: RoiOptions) -> Tensor:
    if options.has_winners():
        raise NotImplementedError(
            f"{options.method}: forward-mode derivatives are only defined for the averaging methods"
        )
    (*of_maps, _), (boxes, _) = tangents, saved
    return roi_forward(of_maps, cast(Tensor, boxes), size, False, options)[0]


class RoiForward(Primitive[tuple[Tensor, Tensor]]):
    schema = f"roi_forward(Tensor boxes, SymInt[] size, bool record, {_OPTIONS}, Tensor[] maps) -> (Tensor, Tensor)"
    family = "roi"

    def __init__(self, boxes: Tensor, size: Sequence[int], record: bool, *options_and_maps: Any) -> None:
        *options, maps = options_and_maps
        self.maps: Sequence[Tensor] = maps
        self.boxes, self.size, self.record, self.options = boxes, size, record, RoiOptions(*options)
        self.inputs = [*maps, boxes]

    def compute(self, runtime: _core.Runtime) -> tuple[Tensor, Tensor]:
        return _core.roi_forward(runtime, self.maps, self.boxes, self.size, self.record, self.options)

    def fake(self) -> tuple[Tensor, Tensor]:
        channels = _core.roi_output_channels(self.maps[0].shape[1], self.size, self.options)
        output = self.maps[0].new_empty(self.boxes.shape[0], channels, *self.size)
        return output, torch.empty_like(output, dtype=torch.int32) if self.record else absent(output)

    def derivative(self, output: tuple[Tensor, Tensor]) -> Derivative:
        _, winners = output
        if self.options.has_winners() and not self.record:  # A graph captured without gradients is being trained.
            _, winners = roi_forward(self.maps, self.boxes, self.size, True, self.options)
        shapes = [length for each in self.maps for length in each.shape]
        channels_last = _core.roi_gradient_is_channels_last(outline(self.maps[0]), self.options)
        return Derivative(
            [self.boxes, winners if is_present(winners) else None],
            partial(_gradients, shapes=shapes, channels_last=channels_last, options=self.options),
            partial(_tangent, size=self.size, options=self.options),
        )

    def over_batch(self) -> tuple[Tensor, Tensor]:
        calls = zip(self.boxes, *self.maps, strict=True)
        results = [roi_forward(maps, boxes, self.size, self.record, self.options) for boxes, *maps in calls]
        outputs, winners = zip(*results, strict=True)
        return torch.stack(outputs), torch.stack(winners) if self.record else winners[0]


def _no_second_derivative(*_: object, method: str) -> NoReturn:
    raise RuntimeError(f"{method}: there is no second derivative, so double backward is not supported")


class RoiBackward(Primitive[list[Tensor]]):
    schema = f"roi_backward({_BACKWARD}) -> Tensor[]"
    family = "roi"

    def __init__(
        self, grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Sequence[int], last: bool, *options: Any
    ) -> None:
        self.grad, self.boxes, self.winners, self.inputs = grad, boxes, winners, [grad]
        self.shapes, self.channels_last, self.options = shapes, last, RoiOptions(*options)

    def _each_shape(self) -> list[Sequence[int]]:
        rank = len(self.shapes) // len(self.options.scales)
        return [self.shapes[first : first + rank] for first in range(0, len(self.shapes), rank)]

    def compute(self, runtime: _core.Runtime) -> list[Tensor]:
        winners = self.winners.contiguous() if isinstance(self.winners, Tensor) else self.winners
        shapes = self._each_shape()
        return _core.roi_backward(runtime, self.grad, self.boxes, winners, shapes, self.channels_last, self.options)

    def fake(self) -> list[Tensor]:
        return [empty_in_layout(self.grad, shape, len(shape) - 2, self.channels_last) for shape in self._each_shape()]

    def derivative(self, output: list[Tensor]) -> Derivative:
        refuse = partial(_no_second_derivative, method=self.options.method)
        return Derivative([], refuse, refuse)

    def over_batch(self) -> list[Tensor]:
        winners = [None] * len(self.grad) if self.winners is None else self.winners
        calls = zip(self.grad, self.boxes, winners, strict=True)
        results = [roi_backward(*tensors, self.shapes, self.channels_last, self.options) for tensors in calls]
        return [torch.stack(level) for level in zip(*results, strict=True)]


def backward_map_by_map(
    grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Sequence[int], *rest: object
) -> list[Tensor]:
    """For the older vmap of torch.autograd, which can only loop over an operator that returns no list."""
    of_map = torch.ops.millpond.roi_backward_of_map.default
    return [of_map(number, grad, boxes, winners, shapes, *rest) for number in range(len(shapes) // grad.ndim)]


OPERATORS = (
    RoiForward,
    RoiBackward,
    Composite(
        f"roi_backward_of_map(int number, {_BACKWARD}) -> Tensor",
        lambda number, *args: torch.ops.millpond.roi_backward.default(*args)[number],
        is_in_adapter=False,
    ),
)

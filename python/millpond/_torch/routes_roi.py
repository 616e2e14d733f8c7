"""The ROI operators of torchvision."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from millpond import _core
from millpond._options import RoiOptions
from millpond._torch.roi import roi_backward, roi_forward, roi_pool
from millpond._torch.routing import Route, always


def _roi_align(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return roi_pool([x], boxes, (height, width), RoiOptions("roi_align", [scale], ratio, aligned))


def _roi_pool(x: Tensor, boxes: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    return roi_forward([x], boxes, (height, width), True, RoiOptions("roi_pool", [scale]))


def _position_sensitive(
    method: str, x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int = 0
) -> tuple[Tensor, Tensor]:
    output = roi_pool([x], boxes, (height, width), RoiOptions(method, [scale], ratio))
    channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    return output, channels.view(output.shape[1:]).expand(output.shape)


def _gradient(grad: Tensor, boxes: Tensor, winners: Tensor | None, shape: Sequence[int], options: RoiOptions) -> Tensor:
    (gradient,) = roi_backward(grad, boxes, winners, shape, False, options)
    return gradient


def _roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, _h: int, _w: int, *rest: int) -> Tensor:
    *shape, ratio, aligned = rest
    return _gradient(grad, boxes, None, shape, RoiOptions("roi_align", [scale], ratio, bool(aligned)))


def _roi_pool_backward(
    grad: Tensor, boxes: Tensor, argmax: Tensor, scale: float, _h: int, _w: int, *shape: int
) -> Tensor:
    return _gradient(grad, boxes, argmax, shape, RoiOptions("roi_pool", [scale]))


def _ps_roi_align_backward(
    grad: Tensor, boxes: Tensor, _channels: Tensor, scale: float, _h: int, _w: int, ratio: int, *shape: int
) -> Tensor:
    return _gradient(grad, boxes, None, shape, RoiOptions("ps_roi_align", [scale], ratio))


def _ps_roi_pool_backward(
    grad: Tensor, boxes: Tensor, _channels: Tensor, scale: float, _h: int, _w: int, *shape: int
) -> Tensor:
    return _gradient(grad, boxes, None, shape, RoiOptions("ps_roi_pool", [scale]))


def _takes(x: Tensor, _boxes: Tensor, _scale: float, _h: int, _w: int, ratio: int = 0, *_: bool) -> bool:
    return x.is_floating_point() and ratio <= _core.MAX_SAMPLING_RATIO


def _takes_roi_align_backward(*args: int) -> bool:
    *_, ratio, _aligned = args
    return ratio <= _core.MAX_SAMPLING_RATIO


def _takes_ps_roi_align_backward(*args: int) -> bool:
    *_, ratio, _images, _channels, _height, _width = args
    return ratio <= _core.MAX_SAMPLING_RATIO


_forward = partial(Route, takes=_takes, compiled=always, widens_boxes=True)
_backward = partial(Route, differentiable=False)

ROUTES = [
    _forward("torchvision::roi_align", _roi_align),
    _forward("torchvision::roi_pool", _roi_pool),
    _forward("torchvision::ps_roi_align", partial(_position_sensitive, "ps_roi_align")),
    _forward("torchvision::ps_roi_pool", partial(_position_sensitive, "ps_roi_pool")),
    _backward("torchvision::_roi_align_backward", _roi_align_backward, _takes_roi_align_backward),
    _backward("torchvision::_roi_pool_backward", _roi_pool_backward),
    _backward("torchvision::_ps_roi_align_backward", _ps_roi_align_backward, _takes_ps_roi_align_backward),
    _backward("torchvision::_ps_roi_pool_backward", _ps_roi_pool_backward),
]

"""The ROI operators of torchvision."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from millpond._roi import options
from millpond._torch.roi import roi_backward, roi_pool
from millpond._torch.routing import Route


def _roi_align(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Any:
    return roi_pool((x,), boxes, (height, width), options("roi_align", scale, ratio, aligned))[0]


def _roi_pool(x: Tensor, boxes: Tensor, scale: float, height: int, width: int) -> Any:
    return roi_pool((x,), boxes, (height, width), options("roi_pool", scale), winners=True)


def _position_sensitive(method: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def serve(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int = 0) -> tuple[Tensor, Tensor]:
        output = roi_pool((x,), boxes, (height, width), options(method, scale, ratio))[0]
        channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
        return output, channels.view(output.shape[1:]).expand(output.shape)

    return serve


def _gradient(grad: Tensor, boxes: Tensor, winners: Tensor | None, shape: Sequence[int], *how: Any) -> Any:
    return roi_backward(grad, boxes, winners, [shape], False, options(*how))[0]


def _roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, _h: int, _w: int, *rest: Any) -> Any:
    return _gradient(grad, boxes, None, rest[:4], "roi_align", scale, *rest[4:])


def _roi_pool_backward(grad: Tensor, boxes: Tensor, argmax: Tensor, scale: float, _h: int, _w: int, *shape: int) -> Any:
    return _gradient(grad, boxes, argmax.contiguous(), shape, "roi_pool", scale)


def _position_sensitive_backward(method: str) -> Callable[..., Any]:
    def serve(grad: Tensor, boxes: Tensor, _channels: Tensor, scale: float, _h: int, _w: int, *rest: int) -> Any:
        return _gradient(grad, boxes, None, rest[-4:], method, scale, *rest[:-4])

    return serve


def _is_float(x: Tensor, *_: Any) -> bool:
    return x.is_floating_point()


FORWARD_ROUTES = [
    Route("roi_align", _roi_align, _is_float, compiled=True),
    Route("roi_pool", _roi_pool, _is_float, compiled=True),
    Route("ps_roi_align", _position_sensitive("ps_roi_align"), _is_float, compiled=True),
    Route("ps_roi_pool", _position_sensitive("ps_roi_pool"), _is_float, compiled=True),
]
ROUTES = [
    *FORWARD_ROUTES,
    Route("_roi_align_backward", _roi_align_backward, differentiable=False),
    Route("_roi_pool_backward", _roi_pool_backward, differentiable=False),
    Route("_ps_roi_align_backward", _position_sensitive_backward("ps_roi_align"), differentiable=False),
    Route("_ps_roi_pool_backward", _position_sensitive_backward("ps_roi_pool"), differentiable=False),
]


def skip_autocast_copy(library: torch.library.Library, device_keys: Sequence[str]) -> None:
    """torchvision's autocast copies the map to float32 and rounds the result back. Our kernels do both as they go."""

    def kernel(operator: Any, device_type: str) -> Callable[..., Any]:
        def widen_boxes(x: Tensor, boxes: Tensor, *rest: Any) -> Any:
            with torch.autocast(device_type, enabled=False):
                return operator(x, boxes.float() if boxes.dtype.itemsize == 2 else boxes, *rest)

        return widen_boxes

    for key in device_keys:
        for route in FORWARD_ROUTES:
            operator = getattr(torch.ops.torchvision, route.operator).default
            library.impl(route.operator, kernel(operator, key.lower()), f"Autocast{key}")

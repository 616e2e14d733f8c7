"""The workloads on which speed is judged: layer shapes of well-known models, with seeded synthetic data.

A workload's `make(device, dtype, layout, shrink)` returns a `Problem`. `shrink` divides the batch
(or the number of rows), so that the same shapes suit a small CPU.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

F32, BF16, I64 = torch.float32, torch.bfloat16, torch.int64


@dataclasses.dataclass
class Problem:
    call: Callable[..., Tensor]  # call(api, *inputs)
    inputs: list[Tensor]  # the tensors that receive a gradient
    forward_extra_bytes: int = 0  # other bytes that any forward pass must read
    backward_extra_bytes: int = 0  # other bytes that any backward pass must read
    reads_whole_input: bool = True  # False: only sampled parts of the inputs are read
    pooling: tuple[str, Any, Any] | None = None  # (function, args, kwargs), for peers that have their own interface
    roi_align: tuple[Tensor, int, float, Any] | None = None  # (boxes, output size, scale, kwargs), likewise
    by_matrix: Callable[[Tensor], Tensor] | None = None  # the same as a product with a sparse matrix
    arrange_grad: Callable[[Tensor], Tensor] = lambda grad: grad  # from one in the output's layout


@dataclasses.dataclass
class Workload:
    family: str
    name: str
    make: Callable[..., Problem]
    variants: list[tuple[torch.dtype, str]]

    def label(self, dtype: torch.dtype, layout: str) -> str:
        return f"{self.family}/{self.name}/{str(dtype).removeprefix('torch.')}/{layout}"


IMAGE_VARIANTS = [(F32, "nchw"), (BF16, "nchw"), (BF16, "nhwc")]


def laid_out(x: Tensor, layout: str) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "nhwc" else x.contiguous()


def features(shape: Sequence[int], device: str, dtype: torch.dtype, layout: str) -> Tensor:
    return laid_out(torch.randn(shape, device=device).to(dtype), layout)


def pool(name: str, op: str, shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Workload:
    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        x = features((max(1, shape[0] // shrink), *shape[1:]), device, dtype, layout)
        return Problem(lambda api, x: getattr(api, op)(x, *args, **kwargs), [x], pooling=(op, args, kwargs))

    return Workload("pool", name, make, IMAGE_VARIANTS if len(shape) > 3 else IMAGE_VARIANTS[:2])


def proposals(count: int, sides: Sequence[float], image: Sequence[int], device: str) -> Tensor:
    """Boxes as a detector samples them: a quarter crowd round eight objects, the rest lie anywhere."""
    height, width = image
    side = torch.empty(count).uniform_(*torch.tensor(sides).float().log().tolist()).exp()
    aspect = torch.empty(count).uniform_(-0.35, 0.35).exp()
    centre = torch.rand(count, 2) * torch.tensor([width, height])
    crowd = torch.arange(count // 4)
    centre[crowd] = centre[crowd % 8] + torch.randn(len(crowd), 2) * side[crowd % 8, None] * 0.08
    side[crowd] = side[crowd % 8] * (1 + 0.08 * torch.randn(len(crowd)))
    half = torch.stack([side * aspect, side / aspect], 1) / 2
    limit = torch.tensor([width - 1.0, height - 1.0])
    low = (centre - half).clamp(min=0).minimum(limit - 4)
    return torch.cat([low, (centre + half).minimum(limit).maximum(low + 4)], 1).to(device)


def roi(
    name: str,
    op: str,
    shape: Sequence[int],
    stride: int,
    per_image: int,
    sides: Sequence[float],
    size: int,
    **kwargs: Any,
) -> Workload:
    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        batch = max(1, shape[0] // shrink)
        x = features((batch, *shape[1:]), device, dtype, layout)
        margin = 2 if op == "ps_roi_pool" else 0  # torchvision's gradient is wrong at the far border
        image = ((shape[2] - margin) * stride, (shape[3] - margin) * stride)
        boxes = torch.cat(
            [torch.nn.functional.pad(proposals(per_image, sides, image, device), (1, 0), value=n) for n in range(batch)]
        )
        return Problem(
            lambda api, x: getattr(api, op)(x, boxes, size, 1 / stride, **kwargs),
            [x],
            reads_whole_input=not op.startswith("ps_"),
            roi_align=(boxes, size, 1 / stride, kwargs) if op == "roi_align" else None,
        )

    return Workload("roi", name, make, IMAGE_VARIANTS)


def pyramid(
    name: str, batch: int, per_image: int, size: int, channels: int = 256, image: Sequence[int] = (800, 1344)
) -> Workload:
    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        n = max(1, batch // shrink)
        maps = [features((n, channels, image[0] // s, image[1] // s), device, dtype, layout) for s in (4, 8, 16, 32)]
        boxes = [proposals(per_image, (16, 640), image, device) for _ in range(n)]
        modules: dict[int, Any] = {}

        def call(api: Any, *maps: Tensor) -> Any:
            if id(api) not in modules:
                modules[id(api)] = api.MultiScaleRoIAlign(list("0123"), size, 2)
            return modules[id(api)](dict(zip("0123", maps, strict=True)), boxes, [image] * n)

        return Problem(call, maps, reads_whole_input=False)

    return Workload("roi", name, make, IMAGE_VARIANTS)


def destinations(rows: int, slots: int, kind: str, device: str) -> Tensor:
    """`skewed` has a power-law load: the busiest of 169k slots gets about 0.8% of the rows."""
    drawn_on = "cpu" if device == "mps" else device  # It has no float64.
    u = torch.rand(rows, dtype=torch.float64, device=drawn_on)
    index = ((u**2.5 if kind == "skewed" else u) * slots).long().clamp(max=slots - 1)
    return (index.sort().values if kind == "sorted" else torch.randperm(slots, device=drawn_on)[index]).to(device)


def scatter(
    name: str, reduce: str, rows: int, width: int, slots: int, kind: str, dtypes: Sequence[torch.dtype] = (F32, BF16)
) -> Workload:
    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        n, m = rows // shrink, slots // shrink if slots > 4096 else slots
        tail = (width,) if width > 1 else ()
        index = destinations(n, m, kind, device)
        index = index[:, None].expand(n, width) if tail else index
        src = (
            features((n, *tail), device, dtype, layout)
            if dtype.is_floating_point
            else torch.randint(-(2**62), 2**62, (n, *tail), device=device)
        )
        # An excluded self of +-8 wins if it is wrongly included, and never ties, which would upset stock's gradient.
        base = (
            torch.full((m, *tail), 8 if reduce == "amax" else -8, device=device)
            if reduce in ("amax", "amin")
            else 4 * torch.randn(m, *tail, device=device)
        ).to(dtype)
        reread = src.nbytes + base.nbytes if reduce in ("amax", "amin") else 0

        def call(api: Any, src: Tensor) -> Any:
            if reduce == "add":
                return api.scatter_add(base.to(src.dtype), 0, index, src)
            return api.scatter_reduce(base.to(src.dtype), 0, index, src, reduce, include_self=reduce == "sum")

        return Problem(call, [src], 8 * n + (base.nbytes if reduce in ("sum", "add") else 0), 8 * n + reread)

    return Workload("scatter", name, make, [(dtype, "rows") for dtype in dtypes])


WORKLOADS = [
    pool("resnet_stem", "max_pool2d", (128, 64, 112, 112), 3, 2, 1),
    pool("vgg_block", "max_pool2d", (64, 128, 112, 112), 2, 2),
    pool("googlenet_ceil", "max_pool2d", (128, 192, 56, 56), 3, 2, ceil_mode=True),
    pool("yolo_sppf", "max_pool2d", (64, 512, 20, 20), 5, 1, 2),
    pool("yolo_spp13", "max_pool2d", (64, 512, 20, 20), 13, 1, 6),
    pool("inception_avg", "avg_pool2d", (128, 288, 35, 35), 3, 1, 1),
    pool("poolformer", "avg_pool2d", (128, 96, 56, 56), 3, 1, 1, count_include_pad=False),
    pool("densenet_transition", "avg_pool2d", (128, 128, 56, 56), 2, 2),
    pool("unet3d", "max_pool3d", (2, 32, 128, 128, 128), 2, 2),
    pool("video_avg3d", "avg_pool3d", (16, 64, 16, 56, 56), 3, 2, 1),
    pool("pspnet_bins", "adaptive_avg_pool2d", (16, 2048, 65, 65), 6),
    pool("cbam_global_max", "adaptive_max_pool2d", (128, 256, 56, 56), 1),
    pool("pointnet_max1d", "max_pool1d", (64, 1024, 1024), 1024),
    pool("trend_avg1d", "avg_pool1d", (128, 321, 744), 25, 1),
    roi("box_head", "roi_align", (8, 256, 100, 168), 8, 512, (56, 224), 7, sampling_ratio=2),
    roi("mask_head", "roi_align", (8, 256, 100, 168), 8, 128, (56, 224), 14, sampling_ratio=2),
    roi("c4_adaptive", "roi_align", (2, 1024, 50, 84), 16, 512, (32, 640), 14, sampling_ratio=0, aligned=True),
    pyramid("fpn_box_head", 8, 512, 7),
    roi("fast_rcnn", "roi_pool", (4, 512, 38, 63), 16, 512, (32, 512), 7),
    roi("rfcn_align", "ps_roi_align", (4, 3969, 38, 63), 16, 300, (32, 512), 7, sampling_ratio=2),
    roi("rfcn_pool", "ps_roi_pool", (4, 3969, 38, 63), 16, 300, (32, 512), 7),
    scatter("gnn_sum", "sum", 2_315_598, 128, 169_343, "skewed"),
    scatter("gnn_mean", "mean", 2_315_598, 128, 169_343, "skewed"),
    scatter("gnn_max", "amax", 2_315_598, 128, 169_343, "skewed"),
    scatter("gnn_sum_sorted", "sum", 2_315_598, 128, 169_343, "sorted"),
    scatter("gnn_scatter_add", "add", 2_315_598, 128, 169_343, "skewed"),
    scatter("attention_max", "amax", 8_000_000, 8, 500_000, "skewed"),
    scatter("pillars_max", "amax", 1_600_000, 64, 200_000, "skewed"),
    scatter("graph_readout", "mean", 1_000_000, 256, 512, "sorted"),
    scatter("depth_buffer", "amin", 16_000_000, 1, 2_073_600, "uniform", (F32, I64)),
    scatter("histogram", "sum", 32_000_000, 1, 256, "uniform", (F32, I64)),
]

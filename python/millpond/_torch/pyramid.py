"""RoIAlign over a feature pyramid, in one call."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from millpond._options import RoiOptions
from millpond._roi import pool_boxes
from millpond._windows import Ints, flag, per_axis


def pyramid_roi_align(
    maps: Sequence[Tensor],
    boxes: Sequence[Tensor],
    output_size: Ints,
    sampling_ratio: int,
    scales: Sequence[float],
    canonical_size: float,
    canonical_level: int,
    aligned: bool = False,
) -> Tensor:
    """Levels are numbered by their scale: level k has 2 ** -k pixels per image pixel."""
    finest, coarsest = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
    count = max(coarsest - finest + 1, 1)  # As in torchvision, maps beyond the range of levels get no box.
    options = RoiOptions(
        "roi_align",
        list(scales[:count]),
        sampling_ratio,
        aligned,
        canonical_size=float(canonical_size),
        canonical_map=canonical_level - finest,
    )
    output: Tensor = pool_boxes(maps[:count], boxes, output_size, options)
    return output


class MultiScaleRoIAlign(torch.nn.Module):
    """torchvision.ops.MultiScaleRoIAlign, without a copy per level or a wait for the device.

    `aligned` shifts boxes onto pixel centres, as detectron2 and mmdetection do.
    """

    aligned = False  # For a module that was pickled without it.

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: Ints,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.featmap_names = list(featmap_names)
        self.output_size = tuple(per_axis(output_size, 2))
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.aligned = flag("MultiScaleRoIAlign", "aligned", aligned)
        self.scales: list[float] | None = None

    def forward(
        self, x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """`x` holds the maps, finest first; `boxes` an [L, 4] tensor per image; `image_shapes` each (H, W)."""
        maps = [value for name, value in x.items() if name in self.featmap_names]
        if not maps or not image_shapes:
            raise ValueError(
                f"MultiScaleRoIAlign: x has the maps {list(x)} and there are {len(image_shapes)} image shapes, "
                f"but it needs one of {self.featmap_names} and at least one shape"
            )
        if self.scales is None:
            height = max(shape[0] for shape in image_shapes)
            self.scales = [2.0 ** round(math.log2(each.shape[-2] / height)) for each in maps]
        return pyramid_roi_align(
            maps,
            boxes,
            self.output_size,
            self.sampling_ratio,
            self.scales,
            self.canonical_scale,
            self.canonical_level,
            self.aligned,
        )

    def extra_repr(self) -> str:
        return (
            f"featmap_names={self.featmap_names}, output_size={self.output_size}, sampling_ratio={self.sampling_ratio}"
        )

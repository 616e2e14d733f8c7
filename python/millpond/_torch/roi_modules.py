"""The ROI operators as modules."""

import torch
from torch import Tensor

from millpond._roi import roi_align, roi_align_rotated
from millpond._windows import Ints, flag


class RoIAlign(torch.nn.Module):
    """`millpond.roi_align`, with the arguments of torchvision's and detectron2's module, and mmcv's max mode."""

    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        mode: str = "avg",
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale, self.sampling_ratio = output_size, spatial_scale, sampling_ratio
        self.aligned, self.mode = flag("RoIAlign", "aligned", aligned), mode

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        crops: Tensor = roi_align(input, rois, *options, mode=self.mode)
        return crops

    def extra_repr(self) -> str:
        return _describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned", "mode")


class RoIAlignRotated(torch.nn.Module):
    """`millpond.roi_align_rotated`, with the arguments of mmcv's module."""

    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale, self.sampling_ratio = output_size, spatial_scale, sampling_ratio
        self.aligned = flag("RoIAlignRotated", "aligned", aligned)
        self.clockwise = flag("RoIAlignRotated", "clockwise", clockwise)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned, self.clockwise
        crops: Tensor = roi_align_rotated(input, rois, *options)
        return crops

    def extra_repr(self) -> str:
        return _describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned", "clockwise")


def _describe(module: torch.nn.Module, *names: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)

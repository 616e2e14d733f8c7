"""The same bits on every call and with any number of threads."""

import itertools
from functools import partial

from conformance.inputs import (
    ROI_OPS,
    draw,
    noise,
    repeats,
)
from conformance.operators import (
    scatter_ops,
)


def case_pooling_repeats(api, device):
    """Overlapping windows and global averages repeat bit for bit (pytorch#50198, pytorch#72766)."""
    volume, image = noise(device, 2, 4, 14, 15, 16), noise(device, 2, 6, 45, 47)
    repeats(lambda t: api.max_pool3d(t, 3, 1, 1), volume)
    repeats(lambda t: api.avg_pool3d(t, 3, 2, 1), volume)
    repeats(lambda t: api.adaptive_avg_pool2d(t, (31, 64)), image)
    repeats(lambda t: api.adaptive_max_pool2d(t, (70, 90)), image)
    repeats(lambda t: api.adaptive_avg_pool2d(t, 1), noise(device, 1, 1, 700, 700))


def case_roi_repeats(api, device):
    """Hundreds of overlapping boxes repeat bit for bit (vision#7579, vision#1058)."""
    x, boxes = noise(device, 2, 32, 20, 20), noise(device, 400, 5).abs() * 3
    boxes[:, 0], boxes[:, 3:] = draw(device, 2, 400), boxes[:, 3:] + boxes[:, 1:3] + 4
    for name in ROI_OPS:
        repeats(partial(getattr(api, name), boxes=boxes, output_size=4), x)


def case_scatter_repeats(api, device):
    """Sums, means and products with many collisions repeat bit for bit (pytorch#23151)."""
    for shape, reduce in itertools.product(((60000,), (3000, 40)), ("sum", "mean", "prod")):
        for op in scatter_ops(api, 0, draw(device, 7, shape[0]), reduce):
            repeats(op, noise(device, 7, *shape[1:]), 1 + noise(device, *shape) / 100)

"""Random boxes for the ROI tests."""

import numpy as np
import torch


def draw_boxes(rng, count, images, sides):
    """Boxes of all sizes, some inverted and some off the map.

    Corners are just off multiples of 1/4, and lengths are such multiples: exact in float32, and no sample lands just
    on the map's edge, where rounding would decide whether it counts.
    """
    sides = np.array(sides[::-1])
    low = np.round(rng.uniform(-0.2, 1.05, (count, len(sides))) * sides * 4) / 4 + 1 / 4096
    lengths = (
        rng.uniform(0, 1, low.shape) * sides * rng.choice([0.1, 0.5, 1.2, -0.2], (count, 1), p=[0.3, 0.4, 0.2, 0.1])
    )
    return np.concatenate([rng.integers(images, size=(count, 1)), low, low + np.round(lengths * 4) / 4], 1)


def small_boxes(rng, count, shape, device):
    corners = np.round(rng.uniform(0, 1, (count, 2)) * shape[:1:-1] * 4) / 4 + 1 / 64
    rows = np.concatenate(
        [rng.integers(shape[0], size=(count, 1)), corners, corners + rng.integers(1, 30, (count, 2))], 1
    )
    return torch.tensor(rows, dtype=torch.float32, device=device)

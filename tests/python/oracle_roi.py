"""The ROI operators in float64 NumPy, sample by sample. It shares nothing with the library.

Each function returns the output and the function from its gradient to the map's.
"""

import itertools
import math

import numpy as np


def _tent(positions, size):
    """[..., size] bilinear weights of positions along one axis."""
    weights = np.maximum(1 - abs(np.arange(size) - np.clip(positions, 0, size - 1)[..., None]), 0)
    return weights * ((positions >= -1) & (positions <= size))[..., None]


def _samples(start, length, bins, ratio):
    """[bins, samples] positions."""
    count = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    return start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1)) * length / bins


def _sample_weights(low, high, bins, size, ratio, aligned):
    return _tent(_samples(low - 0.5 * aligned, high - low if aligned else max(high - low, 1), bins, ratio), size)


def _rounded_bins(method, low, high, bins, size, real):
    low, high = (math.copysign(math.floor(abs(value) + 0.5), value) for value in (low, high))
    step = real(max(high - low + (method == "roi_pool"), 1)) / real(bins)
    limit = size - (method != "roi_pool")
    edges = [(math.floor(real(at) * step), math.ceil(real(at + 1) * step)) for at in range(bins)]
    return [range(*(int(np.clip(low + edge, 0, limit)) for edge in pair)) for pair in edges]


def _mean(weights, axis):
    return weights.sum(axis) / max(weights.shape[axis], 1)


def _separable(image, axes, sensitive):
    """`axes` has [bins, size] weights for each axis."""
    if sensitive:
        split = image.reshape(-1, len(axes[0]), len(axes[1]), *image.shape[1:])
        return np.einsum("cijyx,iy,jx->cij", split, *axes), lambda g: np.einsum("cij,iy,jx->cijyx", g, *axes)

    def contract(values, matrices):
        for matrix in matrices:
            values = np.tensordot(values, matrix, (1, 1))
        return values

    return contract(image, axes), lambda g: contract(g, [axis.T for axis in axes])


def _largest(image, weights):
    """`weights` is [bins_y, bins_x, candidates, height, width]; the first largest candidate wins."""
    if weights.shape[2] == 0:
        return np.zeros((len(image), *weights.shape[:2])), lambda g: np.zeros_like(image)
    values = np.einsum("cyx,ijsyx->cijs", image, weights)
    chosen = np.eye(weights.shape[2])[values.argmax(3)]
    return values.max(3), lambda g: np.einsum("cijs,ijsyx->cyx", chosen * g[..., None], weights)


def _roi_pool(image, rows, columns):
    output, winners = np.zeros((len(image), len(rows), len(columns))), {}
    for (i, ys), (j, xs) in itertools.product(enumerate(rows), enumerate(columns)):
        if len(ys) and len(xs):
            window = image[:, ys.start : ys.stop, xs.start : xs.stop].reshape(len(image), -1)
            output[:, i, j] = window.max(1)
            last_nan = window.shape[1] - 1 - np.isnan(window)[:, ::-1].argmax(1)
            best = np.where(np.isnan(output[:, i, j]), last_nan, window.argmax(1))
            winners[i, j] = (np.arange(len(image)), ys.start + best // len(xs), xs.start + best % len(xs))

    def pullback(grad):
        total = np.zeros_like(image)
        for (i, j), pixels in winners.items():
            total[pixels] += grad[:, i, j]
        return total

    return output, pullback


def _rotated(image, box, size, ratio, aligned, clockwise):
    x, y, width, height, angle = box
    width, height = (value if aligned else max(value, 1) for value in (width, height))
    cos, sin = math.cos(angle), math.sin(-angle if clockwise else angle)
    down = _samples(-height / 2, height, size[0], ratio)[:, None, :, None]
    across = _samples(-width / 2, width, size[1], ratio)[None, :, None, :]
    rows = _tent(down * cos - across * sin + y - 0.5 * aligned, image.shape[1])
    columns = _tent(down * sin + across * cos + x - 0.5 * aligned, image.shape[2])
    weights = np.einsum("ijaby,ijabx->ijyx", rows, columns) / max(down.shape[2] * across.shape[3], 1)
    return np.einsum("cyx,ijyx->cij", image, weights), lambda g: np.einsum("cij,ijyx->cyx", g, weights)


def _one_box(method, image, box, size, ratio, aligned, clockwise, real):
    if method == "roi_align_rotated":
        return _rotated(image, box, size, ratio, aligned, clockwise)
    rank = len(size)
    axes = list(zip(box[:rank][::-1], box[rank:][::-1], size, image.shape[1:], strict=True))
    if method.endswith("pool"):
        spans = [_rounded_bins(method, *axis, real) for axis in axes]
        if method == "roi_pool":
            return _roi_pool(image, *spans)
        return _separable(
            image,
            [np.array([_mean(np.eye(n)[s], 0) for s in a]) for a, n in zip(spans, image.shape[1:], strict=True)],
            True,
        )
    weights = [_sample_weights(*axis, ratio, aligned or method == "ps_roi_align") for axis in axes]
    if method == "roi_align_max":
        pairs = np.einsum("iay,jbx->ijabyx", *weights)
        return _largest(image, pairs.reshape(*size, pairs.shape[2] * pairs.shape[3], *image.shape[1:]))
    return _separable(image, [_mean(axis, 1) for axis in weights], method == "ps_roi_align")


def pool_boxes(method, x, boxes, size, scale, ratio=0, aligned=False, clockwise=False, real=np.float32):
    scales = [scale] * 4 + [1] if method == "roi_align_rotated" else scale
    parts = [_one_box(method, x[int(box[0])], box[1:] * scales, size, ratio, aligned, clockwise, real) for box in boxes]

    def pullback(grad):
        total = np.zeros_like(x)
        for box, (_, back), each in zip(boxes, parts, grad, strict=True):
            total[int(box[0])] += back(each).reshape(x.shape[1:])
        return total

    return np.stack([output for output, _ in parts]), pullback

"""Seeded random problems, to show that speed does not depend on the shapes of well-known models."""

import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from millpond._bench import workloads
from millpond._bench.workloads import Problem, Workload

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _between(rng: random.Random, low: float, high: float) -> int:
    """Uniform in the logarithm."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _pool(rng: random.Random, name: str, scale: float) -> Workload:
    rank, channels = rng.choice([1, 2, 2, 2, 2, 3]), rng.choice([_between(rng, 3, 2048), 8 * _between(rng, 1, 256)])
    elements = _between(rng, 4e6 * scale, 1e8 * scale)
    longest = min((elements / channels) ** (1 / rank), {1: 20000, 2: 300, 3: 64}[rank])
    sides = [_between(rng, min(14, longest), longest) + 3 for _ in range(rank)]
    shape = (max(round(elements / channels / math.prod(sides)), 1), channels, *sides)
    kind = rng.choice(["max", "max", "max", "avg", "avg", "adaptive_max", "adaptive_avg"])
    operator = f"{kind}_pool{rank}d"
    if kind.startswith("adaptive"):
        workload = workloads.pool(name, operator, shape, [rng.choice([1, 2, 3, 5, 7]) for _ in sides])
    else:
        sizes = [2, 2, 3, 3, 3] + [4, 5, 7] * (rank < 3)
        kernel = [rng.choice(sizes)] * rank if rng.random() < 0.6 else [rng.choice(sizes) for _ in sides]
        step = rng.choice([1, 2, 2, 9])
        options: dict[str, Any] = {"ceil_mode": rng.random() < 0.2}
        if kind == "max" and rng.random() < 0.25 and min(sides) > 13:
            options["dilation"] = 2
        padding = [k // 2 for k in kernel] if rng.random() < 0.5 else 0
        workload = workloads.pool(name, operator, shape, kernel, [min(step, k) for k in kernel], padding, **options)
    workload.variants = [(rng.choice(_FLOATS), rng.choice(["nchw", "nhwc"]) if rank > 1 else "nchw")]
    return workload


def _roi(rng: random.Random, name: str, scale: float) -> Workload:
    operator = rng.choice(["roi_align", "roi_align", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
    size, batch, stride = rng.choice([2, 3, 5, 7, 7, 14]), rng.choice([1, 2, 4, 8]), rng.choice([4, 8, 16])
    channels = _between(rng, 3, 2304)
    channels = max(channels // size**2, 1) * size**2 if operator.startswith("ps_") else channels
    longest = min(math.sqrt(1e8 * scale / batch / channels), 256)
    height, width = (_between(rng, 14, longest) for _ in range(2))
    boxes = _between(rng, 3, min(12000, 1e8 * scale / channels / size**2))
    largest = _between(rng, 2 * stride, min(height, width) * stride)
    options = {"sampling_ratio": rng.choice([0, 2])} if "align" in operator else {}
    shape, sides = (batch, channels, height, width), (max(largest / 6, 4), largest)
    workload = workloads.roi(name, operator, shape, stride, max(boxes // batch, 1), sides, size, **options)
    workload.variants = [(rng.choice(_FLOATS), rng.choice(["nchw", "nhwc"]))]
    return workload


def _by_element(name: str, rows: int, width: int, slots: int, dim: int) -> Workload:
    """As in the gradient of torch.gather."""

    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        src = torch.randn((rows, width) if dim == 0 else (width, rows), device=device).to(dtype)
        base = src.new_ones((slots, width) if dim == 0 else (width, slots))
        index = torch.randint(slots, src.shape, device=device)
        return Problem(
            lambda api, x: api.scatter_add(base.to(x.dtype), dim, index, x),
            [src],
            index.nbytes + base.nbytes,
            index.nbytes,
        )

    return Workload("scatter", name, make, [])


def _in_place(name: str, rows: int, width: int, slots: int) -> Workload:
    """A few rows of a large table are cleared, updated in place and read back. The gradient does not pass through."""

    def make(device: str, dtype: torch.dtype, layout: str, shrink: int) -> Problem:
        src = torch.randn(rows, width, device=device).to(dtype)
        index = torch.randint(slots, src.shape[:1], device=device)
        tables: dict[torch.dtype, Tensor] = {}

        def call(api: Any, x: Tensor) -> Any:
            if x.dtype not in tables:
                tables[x.dtype] = x.new_zeros(slots, width)
            table = tables[x.dtype].index_fill_(0, index, 0)
            return api.index_add(table, 0, index, x.detach(), out=table)[index] + x

        return Problem(call, [src], 2 * src.nbytes)

    return Workload("scatter", name, make, [])


def _scatter(rng: random.Random, name: str, scale: float) -> Workload:
    width = rng.choice([1, 1, 3, 8, 17, 64, 128, 602, 1024])
    rows = _between(rng, 1000, min(3e7, 2e8 / width) * scale)
    regime = rng.choice(["graph"] * 5 + ["few_slots", "one_segment", "mostly_empty", "by_element", "in_place"])
    slots = {"few_slots": _between(rng, 2, 300), "one_segment": 1}.get(regime, max(rows // _between(rng, 2, 100), 2))
    if regime in ("mostly_empty", "in_place"):
        slots = min(rows * 50, int(1e8 * scale) // width)
    name = f"{name}_{regime}"
    if regime == "by_element":
        workload = _by_element(
            name, min(rows, int(3e7 * scale) // width), width, min(slots, int(1e7 * scale) // width), rng.randrange(2)
        )
    elif regime == "in_place":
        workload = _in_place(name, rows, width, slots)
    else:
        reduce, kind = rng.choice(["sum", "add", "mean", "amax"]), rng.choice(["skewed", "uniform", "sorted"])
        workload = workloads.scatter(name, reduce, rows, width, slots, kind)
    workload.variants = [(rng.choice([*_FLOATS, torch.float32, torch.float64]), "rows")]
    return workload


def sweep(shrink: int = 1) -> Iterator[Workload]:
    """`shrink` divides the largest sizes."""
    for draw, count in ((_pool, 200), (_roi, 100), (_scatter, 100)):
        for seed in range(count):
            yield draw(random.Random(seed), f"seed{seed}", 1 / shrink)

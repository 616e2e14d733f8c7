"""Seeded random problems over the whole range of each argument. A row's name spells its problem out."""

import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from millpond._bench import workloads
from millpond._bench.workloads import Problem, Workload

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PER_FAMILY = 60
CPU_SHRINK = 32


@dataclasses.dataclass
class _Draw:
    rng: random.Random
    scale: float

    @property
    def most_elements(self) -> float:
        return 6e7 * self.scale

    @property
    def most_steps(self) -> float:
        """Keeps stock's time under a tenth of a second."""
        return 3e9 * math.pow(self.scale, 1.5)

    def between(self, low: float, high: float) -> int:
        """Uniform in the logarithm."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(max(low, high)))))


def _spelled(*parts: object) -> str:
    return ",".join("x".join(map(str, part)) if isinstance(part, tuple | list) else str(part) for part in parts)


def _other_layout(grad: Tensor) -> Tensor:
    return workloads.laid_out(grad, "nhwc" if grad.is_contiguous() else "nchw")


def _channel_slice(grad: Tensor) -> Tensor:
    """As the backward pass of torch.cat hands it on."""
    return torch.cat([grad, grad], 1)[:, : grad.shape[1]]


def _as_image(rng: random.Random, workload: Workload) -> Workload:
    arrange = rng.choice([None] * 4 + [_other_layout, _channel_slice])
    variants = [(rng.choice(_FLOATS), rng.choice(["nchw", "nhwc"]))]
    if arrange is None:
        return dataclasses.replace(workload, variants=variants)
    return Workload(
        workload.family,
        f"{workload.name},{arrange.__name__[1:]}",
        lambda *settings: dataclasses.replace(workload.make(*settings), arrange_grad=arrange),
        variants,
    )


def _pool(draw: _Draw) -> Workload | None:
    rng, between = draw.rng, draw.between
    rank, elements = rng.choice([1, 2, 2, 2, 3]), between(1e6 * draw.scale, draw.most_elements)
    channels = rng.choice([between(1, 2048), 8 * between(1, 128)])
    longest = min((elements / channels) ** (1 / rank), {1: 30_000, 2: 1500, 3: 128}[rank])
    sides = [between(7, longest) for _ in range(rank)]
    shape = (max(round(elements / channels / math.prod(sides)), 1), channels, *sides)
    kind = rng.choice(["max"] * 4 + ["avg"] * 3 + ["lp", "adaptive_max", "adaptive_avg", "adaptive_avg"])
    operator = f"{kind}_pool{rank}d"
    options: dict[str, Any] = {}
    arguments: list[Any]
    if kind.startswith("adaptive"):
        arguments = [[between(1, 1.5 * side) for side in sides]]
    else:
        widest = rng.choice([3, 7, {1: 5000, 2: 100, 3: 12}[rank]])
        kernel = [between(2, min(widest, side)) for side in sides]
        kernel = [min(kernel)] * rank if rng.random() < 0.5 else kernel
        step = rng.choice([1, 2, 4, widest])
        stride = [min(step, length) for length in kernel]
        if elements * math.prod(kernel) / math.prod(stride) > draw.most_steps:
            return None
        if kind == "lp":
            arguments = [2, kernel[0], stride[0]] if rank == 1 else [2, tuple(kernel), tuple(stride)]
        else:
            arguments = [kernel, stride, rng.choice([0, [length // 2 for length in kernel]])]
            options |= {"ceil_mode": True} if rng.random() < 0.2 else {}
        if kind == "max" and rng.random() < 0.25:
            options["dilation"] = between(1, min(8, *((side - 1) // k for side, k in zip(sides, kernel, strict=True))))
    name = _spelled(operator, shape, *arguments, *(f"{key}={value}" for key, value in options.items()))
    return _as_image(rng, workloads.pool(name, operator, shape, *arguments, **options))


def _roi(draw: _Draw) -> Workload | None:
    rng, between = draw.rng, draw.between
    operator = rng.choice(["roi_align"] * 4 + ["roi_pool", "ps_roi_align", "ps_roi_pool"])
    is_sensitive = operator.startswith("ps_")
    size = rng.choice([3, 7] if is_sensitive else [7, 14, between(2, 256)])
    per_box = between(1, 80 if is_sensitive else 2048) * size**2
    channels = per_box if is_sensitive else per_box // size**2
    batch, stride = between(1, 32), rng.choice([1, 4, 16])
    height, width = (between(14, min(math.sqrt(draw.most_elements / batch / channels), 1200)) for _ in range(2))
    if per_box * batch > draw.most_elements:
        return None
    boxes = between(1, min(20_000, draw.most_elements / per_box) / batch)
    largest = between(4, min(height, width))
    if boxes * batch * per_box < 1e5 * draw.scale or boxes * batch * channels * largest**2 > draw.most_steps:
        return None
    options = {"sampling_ratio": rng.choice([0, 2])} if "align" in operator else {}
    shape, sides = (batch, channels, height, width), (max(largest * stride / 4, 4), largest * stride)
    name = _spelled(operator, shape, f"{boxes}boxes", f"side{largest}", f"to{size}", *options.values())
    return _as_image(rng, workloads.roi(name, operator, shape, stride, boxes, sides, size, **options))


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
            return api.index_add(table, 0, index, x.detach(), out=table).index_select(0, index) + x

        return Problem(call, [src], 4 * src.nbytes)

    return Workload("scatter", name, make, [(torch.float32, "rows")])


def _scatter(draw: _Draw) -> Workload:
    rng, between = draw.rng, draw.between
    width = rng.choice([1, 3, between(2, 2048), 8 * between(1, 128)])
    rows = between(max(2e5 * draw.scale / width, 16), min(2e7 * draw.scale, 2 * draw.most_elements / width))
    slots = max(rows // (between(1, 100) if rng.random() < 0.8 else between(100, 10_000)), 16)
    regime = rng.choice(["rows"] * 5 + ["mostly_empty", "by_element", "in_place"])
    if regime in ("mostly_empty", "in_place"):
        slots = max(min(rows * between(2, 50), int(2 * draw.most_elements) // width), 16)
    if regime == "by_element":
        rows, dim = min(rows, int(3e7 * draw.scale) // width), rng.randrange(2)
        slots = min(slots, rows)
        workload = _by_element(
            _spelled(regime, (width, rows) if dim else (rows, width), f"dim{dim}", slots), rows, width, slots, dim
        )
    elif regime == "in_place":
        return _in_place(_spelled(regime, (rows, width), slots), rows, width, slots)
    else:
        reduce, kind = rng.choice(["add", "add", "sum", "mean", "amax"]), rng.choice(["skewed", "uniform", "sorted"])
        workload = workloads.scatter(_spelled(reduce, (rows, width), slots, kind), reduce, rows, width, slots, kind)
    workload.variants = [(rng.choice([torch.float32, *_FLOATS, torch.float64]), "rows")]
    return workload


def sweep(seed: int, shrink: int = 1) -> Iterator[Workload]:
    """`shrink` divides the largest sizes."""
    for family in (_pool, _roi, _scatter):
        for number in range(_PER_FAMILY):
            draw = _Draw(random.Random(f"{seed}/{number}"), 1 / shrink)
            while (workload := family(draw)) is None:
                pass
            yield workload

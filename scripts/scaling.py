"""Prints how a training step's time and peak memory grow on a GPU when a problem is ten times as large."""

from collections.abc import Callable

import torch

import millpond
from millpond._bench import workloads
from millpond._bench.clock import Clock
from millpond._bench.contest import peak_megabytes, train_step

GROWING: dict[str, Callable[[int], workloads.Workload]] = {
    "max_pool2d, batch": lambda n: workloads.pool("", "max_pool2d", (128 * n, 64, 112, 112), 3, 2, 1),
    "avg_pool2d, width": lambda n: workloads.pool("", "avg_pool2d", (128, 96, 56, 56 * n), 3, 1, 1),
    "roi_align, boxes": lambda n: workloads.roi("", "roi_align", (8, 256, 100, 168), 8, 512 * n, (56, 224), 7),
    "roi_align, batch": lambda n: workloads.roi("", "roi_align", (8 * n, 256, 100, 168), 8, 512, (56, 224), 7),
    "roi_pool, boxes": lambda n: workloads.roi("", "roi_pool", (4, 512, 38, 63), 16, 512 * n, (32, 512), 7),
    "ps_roi_align, boxes": lambda n: workloads.roi("", "ps_roi_align", (4, 3969, 38, 63), 16, 300 * n, (32, 512), 7),
    "scatter sum, graph": lambda n: workloads.scatter("", "sum", 2_315_598 * n, 128, 169_343 * n, "skewed"),
    "scatter max, rows": lambda n: workloads.scatter("", "amax", 1_600_000 * n, 64, 200_000, "skewed"),
}


def cost(clock: Clock, workload: workloads.Workload) -> tuple[float, int]:
    problem = workload.make("cuda", torch.float32, "nchw", 1)
    grad = problem.call(millpond, *problem.inputs)

    def step() -> object:
        return train_step(lambda *inputs: problem.call(millpond, *inputs), problem.inputs, grad)

    return clock.median(step), peak_megabytes(step)


if __name__ == "__main__":
    timer = Clock("cuda")
    for name, workload_at in GROWING.items():
        usual, large = cost(timer, workload_at(1)), cost(timer, workload_at(10))
        print(f"{name:22} time x {large[0] / usual[0]:.1f}, memory x {large[1] / usual[1]:.1f}")

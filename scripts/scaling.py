"""Prints how a training step's time, and on a GPU its peak memory, grow when a problem is ten times as large.

The floor is a plain copy of the same bytes, which grows by more than ten if only the smaller problem fits in a cache.
"""

from collections.abc import Callable

import torch

import millpond
from millpond._bench import workloads
from millpond._bench.clock import Clock
from millpond._bench.contest import floors, peak_megabytes, steps_of

CPU_SHRINK = 16
TRIES = 15  # The best counts, as the first several may grow the heap and wait for fresh pages.
GROWING: dict[str, Callable[[int], workloads.Workload]] = {
    "max_pool2d, batch": lambda n: workloads.pool("", "max_pool2d", (128 * n, 64, 112, 112), 3, 2, 1),
    "avg_pool2d, width": lambda n: workloads.pool("", "avg_pool2d", (128, 96, 56, 56 * n), 3, 1, 1),
    "roi_align, boxes": lambda n: workloads.roi("", "roi_align", (8, 256, 100, 168), 8, 512 * n, (56, 224), 7),
    "roi_align, batch": lambda n: workloads.roi("", "roi_align", (8 * n, 256, 100, 168), 8, 512, (56, 224), 7),
    "roi_pool, boxes": lambda n: workloads.roi("", "roi_pool", (4, 512, 38, 63), 16, 512 * n, (32, 512), 7),
    "ps_roi_align, boxes": lambda n: workloads.roi("", "ps_roi_align", (4, 3969, 38, 63), 16, 300 * n, (32, 512), 7),
    "scatter sum, graph": lambda n: workloads.scatter("", "sum", 2_315_598 * n, 128, 169_343 * n, "skewed"),
    "scatter max, rows": lambda n: workloads.scatter("", "amax", 1_600_000 * n, 64, 200_000, "skewed"),
    "scatter_add, 1-D": lambda n: workloads.scatter("", "add", 16_000_000 * n, 1, 1_600_000 * n, "uniform"),
}


def cost(clock: Clock, workload: workloads.Workload) -> dict[str, float]:
    is_cuda = clock.device == "cuda"
    problem = workload.make(clock.device, torch.float32, "nchw", 1 if is_cuda else CPU_SHRINK)
    step, output = steps_of(problem)["train"], problem.call(millpond, *problem.inputs)
    times = {
        "time": min(clock.once(step) for _ in range(TRIES)),
        "floor": floors(clock, problem, output.nbytes)["train"],
    }
    return times | ({"memory": peak_megabytes(step)} if is_cuda else {})


if __name__ == "__main__":
    timer = Clock("cuda" if torch.cuda.is_available() else "cpu")
    for name, workload_at in GROWING.items():
        usual, large = cost(timer, workload_at(1)), cost(timer, workload_at(10))
        print(f"{name:22}", ", ".join(f"{kind} x {large[kind] / usual[kind]:.1f}" for kind in usual))

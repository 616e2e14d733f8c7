"""One training step of whole models on a GPU, by the wall clock, in every way that their users would run them.

Stock and millpond each have a process. They warm up together, and then take turns, so that a noisy host slows both.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import millpond
from millpond._bench.models import TASKS, Task

_ROUNDS, _STEPS = 4, 8
_BYTES_FOR_A_MODEL = 20 << 30  # Of both sides, while they warm up.
_steps: dict[str, Callable[[], list[Tensor]]] = {}  # In a worker, by way. Each returns the gradients.


@dataclasses.dataclass
class _Result:
    megabytes: int
    repeats: bool
    device_ms: float = 0
    wall_ms: list[float] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.wall():.1f} ({self.device_ms:.1f}, {self.megabytes} MB{', repeats' * self.repeats})"

    def wall(self) -> float:
        return statistics.median(self.wall_ms)


def _step(task: Task, forward: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    task.model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=task.autocast):
        loss = task.loss(forward(*inputs))
    loss.backward()
    torch.cuda.synchronize()
    return [each.grad for each in task.model.parameters() if each.grad is not None]


def _seeded(way: str) -> list[Tensor]:
    torch.manual_seed(0)
    return _steps[way]()


def _warm_up(name: str, is_enabled: bool) -> dict[str, _Result]:
    warnings.simplefilter("ignore")
    torch.backends.cudnn.deterministic = True
    if is_enabled:
        millpond.enable()
    torch.manual_seed(0)
    with torch.device("cuda"):
        task = TASKS[name]()
    _steps["eager"] = functools.partial(_step, task, task.model, task.inputs)
    if task.compiles:
        _steps["compiled"] = functools.partial(_step, task, torch.compile(task.model), task.inputs)
    if task.sparse_inputs is not None:
        _steps["sparse"] = functools.partial(_step, task, task.model, task.sparse_inputs)
    results = {}
    for way, step in _steps.items():
        step()
        torch.cuda.reset_peak_memory_stats()
        first, megabytes = _seeded(way), torch.cuda.max_memory_allocated() >> 20
        results[way] = _Result(megabytes, all(map(torch.equal, first, _seeded(way))))
        torch.cuda.empty_cache()
    return results


def _wall_ms(way: str) -> list[float]:
    times = []
    for _ in range(_STEPS + 1):
        began = time.perf_counter()
        _steps[way]()
        times.append((time.perf_counter() - began) * 1e3)
    return times[1:]


def _device_ms(way: str) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _steps[way]()
    return float(sum(event.device_time_total for event in profile.key_averages())) / 1e3


def _contest(names: Sequence[str]) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        pool = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        workers = {name: [stack.enter_context(pool()) for _ in range(2)] for name in names}
        ready = {
            name: [each.submit(_warm_up, name, side == 1) for side, each in enumerate(workers[name])] for name in names
        }
        results = {name: [each.result() for each in ready[name]] for name in names}
        for name, (stock, ours) in results.items():
            turns = [(way, *side) for way in stock for side in zip(workers[name], results[name], strict=True)]
            for way, worker, own in turns * _ROUNDS:
                own[way].wall_ms += worker.submit(_wall_ms, way).result()
            for way, worker, own in turns:
                own[way].device_ms = worker.submit(_device_ms, way).result()
            gain = min(map(_Result.wall, stock.values())) / min(map(_Result.wall, ours.values()))
            yield f"{name:16} best {gain:.2f}x | " + " | ".join(f"{way} {stock[way]} -> {ours[way]}" for way in stock)


def lines(only: str) -> Iterator[str]:
    yield "Milliseconds by the wall clock (on the device, peak memory), stock -> under enable()."
    names = list(filter(re.compile(only).search, TASKS))
    at_once = max(round(torch.cuda.get_device_properties().total_memory / _BYTES_FOR_A_MODEL), 1)
    for first in range(0, len(names), at_once):
        yield from _contest(names[first : first + at_once])

"""Times in microseconds. On CUDA they are device time with a cold L2; launch cost shows only if the operator waits."""

import statistics
import time
from collections.abc import Callable

import torch


class Clock:
    def __init__(self, device: str) -> None:
        self.device = device
        self._evictor = torch.ones(48 << 20, device=device) if device == "cuda" else None

    def once(self, function: Callable[[], object]) -> float:
        if self._evictor is None:
            began = time.perf_counter()
            function()
            if self.device != "cpu":
                torch.accelerator.synchronize()
            return (time.perf_counter() - began) * 1e6
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._evictor.sum()
        torch.cuda._sleep(2_000_000)  # Lets the host queue the whole operator before the clock starts.
        start.record()
        function()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3

    def median(self, function: Callable[[], object]) -> float:
        self.once(function)
        repeats = max(3, min(15, int(1e5 / self.once(function))))
        return statistics.median(self.once(function) for _ in range(repeats))

    def copy(self, moved_bytes: int) -> float:
        """A plain copy that reads and writes this many bytes in all."""
        source = torch.ones(max(1, moved_bytes // 8), device=self.device)
        target = torch.empty_like(source)
        return self.median(lambda: target.copy_(source))

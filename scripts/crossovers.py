"""Measures what each threshold in src/*/DEVICE/tuning.h is worth on this machine.

It halves and doubles each in turn, and times the calls of the sweep that then get other kernels. A time under 1 says
that the threshold should move that way. With --write the figures replace the comments beside the thresholds.
"""

import argparse
import collections
import dataclasses
import functools
import pathlib
import re
import statistics
from collections.abc import Iterator

import torch

from millpond import _core
from millpond._bench.choices import dry_runs
from millpond._bench.clock import Clock
from millpond._bench.contest import steps_of
from millpond._bench.sweeps import CPU_SHRINK, sweep
from millpond._bench.workloads import Problem

FIELD = re.compile(r"^  double (\w+) = ([^;]+);.*$", re.MULTILINE)
FACTORS = {"Halved": 0.5, "doubled": 2}


@dataclasses.dataclass(frozen=True)
class Threshold:
    family: str
    device: str
    field: int
    name: str
    value: float

    def scale(self, factor: float) -> None:
        if not _core.set_threshold(self.family, self.device, self.field, self.value * factor):
            raise SystemExit(f"this build has no threshold {self.name}: run `make build`")


def header_of(family: str, device: str) -> pathlib.Path:
    return pathlib.Path(__file__).parents[1] / "src" / family / device / "tuning.h"


@functools.cache
def thresholds_of(family: str, device: str) -> list[Threshold]:
    def value_of(text: str) -> float:
        number, _, shift = text.partition(" << ")
        return float(number) * (1 << int(shift or 0))

    fields = FIELD.findall(header_of(family, device).read_text())
    return [Threshold(family, device, at, name, value_of(text)) for at, (name, text) in enumerate(fields)]


def changes(clock: Clock, family: str, problem: Problem) -> Iterator[tuple[Threshold, float, float]]:
    """For each call that a scaled threshold gives other kernels: the threshold, the factor and the ratio of times."""
    steps = steps_of(problem)
    times: dict[tuple[str, str], float] = {}

    def choices() -> dict[str, str]:
        calls = dry_runs(clock.device, problem)
        return {mode: repr([(call.kernels, call.launches) for call in calls[mode]]) for mode in calls}

    def time(mode: str, choice: str) -> float:
        if (mode, choice) not in times:
            times[mode, choice] = clock.median(steps[mode])
        return times[mode, choice]

    usual = choices()
    for threshold in thresholds_of(family, clock.device):
        for factor in FACTORS.values():
            threshold.scale(factor)
            changed = {mode: time(mode, choice) for mode, choice in choices().items() if choice != usual[mode]}
            threshold.scale(1)
            yield from ((threshold, factor, taken / time(mode, usual[mode])) for mode, taken in changed.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    clock = Clock(args.device)
    ratios: dict[tuple[Threshold, float], list[float]] = collections.defaultdict(list)
    workloads = [each for seed in args.seeds for each in sweep(seed, CPU_SHRINK if args.device == "cpu" else 1)]
    for workload in workloads:
        problem = workload.make(args.device, *workload.variants[0], 1)
        for threshold, factor, ratio in changes(clock, workload.family, problem):
            ratios[threshold, factor].append(ratio)

    def figure(found: list[float]) -> str:
        return f"{len(found)} at {statistics.geometric_mean(found):.2f}" if found else "none"

    for family in dict.fromkeys(workload.family for workload in workloads):
        header = header_of(family, args.device)
        text = header.read_text()
        for threshold in thresholds_of(family, args.device):
            figures = ", ".join(f"{word} {figure(ratios[threshold, factor])}" for word, factor in FACTORS.items())
            print(f"{family:8}{threshold.name:44}{threshold.value:10g}  {figures}")
            text = re.sub(rf"(double {threshold.name} = [^;]+;).*", rf"\1  // {figures}.", text)
        if args.write:
            header.write_text(text)


if __name__ == "__main__":
    main()

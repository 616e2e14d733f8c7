"""The speed guard for a GPU. Fails if a model's layer or a problem of the sweep, as a ratio to this run's copy floor,
is over 10% slower than in the record for this kind of GPU. With --renew it writes that record."""

import json
import pathlib
import re
import statistics
import sys

import torch

import millpond
from millpond._bench.clock import Clock
from millpond._bench.contest import floors, steps_of
from millpond._bench.sweeps import sweep
from millpond._bench.workloads import WORKLOADS, Problem

ALLOWED, MOST_TRIES = 1.1, 3


def ratios(clock: Clock, problem: Problem) -> dict[str, float]:
    steps, output = steps_of(problem), problem.call(millpond, *problem.inputs)
    return {mode: clock.median(steps[mode]) / floor for mode, floor in floors(clock, problem, output.nbytes).items()}


def slowdown(clock: Clock, problem: Problem, recorded: dict[str, float]) -> float:
    """A suspect row is measured again, as noise only adds."""
    best = dict.fromkeys(recorded, float("inf"))
    for _ in range(MOST_TRIES):
        best = {mode: min(best[mode], ratio / recorded[mode]) for mode, ratio in ratios(clock, problem).items()}
        if max(best.values()) <= ALLOWED:
            break
    return max(best.values())


def main(renew: bool) -> int:
    if not torch.cuda.is_available():
        sys.exit("bench-check needs a CUDA device")
    gpu = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower())
    path = pathlib.Path(__file__).parents[1] / "bench" / f"guard-{gpu}.json"
    if not renew and not path.exists():
        sys.exit(f"there is no record {path.name}: `make bench-check ARGS=--renew` writes it")
    record = {} if renew else json.loads(path.read_text())
    clock = Clock("cuda")
    slowdowns: dict[str, float] = {}
    for workload in (*WORKLOADS, *sweep(seed=0)):
        for variant in workload.variants:
            torch.manual_seed(0)
            label, problem = workload.label(*variant), workload.make("cuda", *variant, 1)
            if renew:
                tries = [ratios(clock, problem) for _ in range(MOST_TRIES)]
                record[label] = {mode: round(statistics.median(each[mode] for each in tries), 3) for mode in tries[0]}
            else:
                slowdowns[label] = slowdown(clock, problem, record[label])
            if slowdowns.get(label, 0) > ALLOWED:
                print(f"{label} takes {slowdowns[label]:.2f} times as long as recorded")
    if renew:
        path.write_text(json.dumps(record).replace("}, ", "},\n") + "\n")
        return 0
    print(f"{len(slowdowns)} rows take {min(slowdowns.values()):.2f} to {max(slowdowns.values()):.2f} times as long")
    return int(max(slowdowns.values()) > ALLOWED)


if __name__ == "__main__":
    sys.exit(main("--renew" in sys.argv))

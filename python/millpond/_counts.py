"""The families of operators, and the stock calls that reached each."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

FAMILIES = ("pool", "roi", "scatter", "gather", "graph")


class Counts(NamedTuple):
    served: Counter[str]
    passed_on: Counter[str]


general = Counts(Counter(), Counter())
# The adapter keeps its own, and adds a way to read them once it is loaded.
others: dict[str, Callable[[], Counts]] = {}


def totals() -> dict[str, dict[str, int]]:
    served, passed_on = general.served.copy(), general.passed_on.copy()
    for read in list(others.values()):
        counts = read()
        served += counts.served
        passed_on += counts.passed_on
    return {"served": dict(served), "passed_on": dict(passed_on)}

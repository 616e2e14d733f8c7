"""The benchmark's rows as text and as a chart."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from millpond._bench.contest import OURS, PEERS

Row: TypeAlias = dict[str, Any]
MODES = ("infer", "train")


def line(row: Row) -> str:
    def cell(name: str) -> str:
        result = row[name]
        times = "/".join(f"{result[mode]:.0f}" if mode in result else "-" for mode in MODES)
        notes = [f"{result.get('MB')}MB"] * ("MB" in result) + ["WRONG"] * result.get("wrong", False)
        return " ".join([name, times, *notes, result.get("refused", "") * (name in OURS)]).rstrip()

    return f"{row['label']:46} " + " | ".join(cell(name) for name in ("floor", *PEERS, *OURS) if name in row)


def all_right(rows: Sequence[Row]) -> bool:
    return all(row[name].get("wrong") is False for row in rows for name in OURS if name in row)


def _ratio(rows: Sequence[Row], mode: str, above: str, below: str) -> str | None:
    def time(row: Row, name: str) -> float | None:
        times = [row[each][mode] for each in (PEERS if name == "best peer" else [name]) if mode in row.get(each, {})]
        return min(times, default=None)

    ratios = [a / b for row in rows if (a := time(row, above)) and (b := time(row, below))]
    return (
        f"{above}/{below} {statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        if ratios
        else None
    )


def _is_slower(row: Row, name: str) -> bool:
    """By more than the clock's noise: a tenth, and 3 microseconds."""
    return any(row[name][mode] > 1.1 * row["torch"][mode] + 3 for mode in MODES if mode in row["torch"])


def summary(rows: Sequence[Row]) -> Iterator[str]:
    """Geometric means and ranges. A family gets none unless all of its rows were right."""
    for family in dict.fromkeys(row["family"] for row in rows):
        own = [row for row in rows if row["family"] == family]
        for name in (name for name in OURS if name in own[0] and all_right(own)):
            for mode in MODES:
                pairs = [
                    (name, "floor"),
                    *((peer, name) for peer in ("torch", "sparse", "cudnn", "onnxruntime", "best peer")),
                ]
                yield f"{family} {mode}: " + "; ".join(filter(None, (_ratio(own, mode, *pair) for pair in pairs)))
            if "torch" in own[0]:
                slower = sum(_is_slower(row, name) for row in own)
                yield f"{family}: {name} is slower than eager on {slower} of {len(own)} rows"


def chart(rows: Sequence[Row], title: str, path: str) -> None:
    """The training speed-up over eager PyTorch of each workload, as the geometric mean of its dtypes and layouts."""
    from matplotlib.figure import Figure

    gains: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        ours = row.get("millpond" if row["family"] == "graph" else "enabled") or row.get("millpond", {})
        if "train" in ours and "train" in row.get("torch", {}):
            gains.setdefault(tuple(row["label"].split("/")[:2]), []).append(row["torch"]["train"] / ours["train"])
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for family in dict.fromkeys(family for family, _ in gains):
        own = {name: statistics.geometric_mean(values) for (each, name), values in gains.items() if each == family}
        axes.bar_label(
            axes.bar(list(own), list(own.values()), label=family),
            fmt=lambda gain: f"{gain:.{int(gain < 10)}f}",
            fontsize=7,
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=title, ylabel="training, times faster", yscale="log")
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.legend(loc="upper left", ncols=5)
    figure.savefig(path)

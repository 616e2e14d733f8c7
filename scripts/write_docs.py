"""Writes the pages of the manual that come from the code: the reference and the catalogue of kernels."""

import inspect
import itertools
import pathlib
import re
import types
from collections.abc import Iterator
from typing import Any

import millpond
import millpond.torch_scatter
from millpond import _core

ROOT = pathlib.Path(__file__).parents[1]
NOTICE = "<!-- Written by `make docs`. -->"
FAMILIES = {"pool": "Pooling", "roi": "ROI", "scatter": "Scatter", "graph": "Graphs"}
DEVICES = {"cuda": "CUDA", "cpu": "the CPU"}

SCHEME = """\
A call takes the first kernel in its operation's table that *applies*, which means that it gives the right result, and
that *wins*. The test of the first is beside the kernel, or for the CPU in a `plan` file. The test of the second is in
the family's `choose` file, with its thresholds in `tuning.h`. `MILLPOND_TRACE=1` prints each call's choice. The
`portable` kernels, not shown, take what no other does, and all of Metal's work.

A name is a method, and then what the work is cut into or applied to.

| Method | How the terms of a result meet |
| --- | --- |
| `gather` | The result's owner reads them all |
| `slide` | The same along one axis at a time, so that overlapping windows share their work |
| `split` | Several threads, or lanes of a vector, each take some, and their results are joined in order |
| `push` | Each is added to its result in turn, in memory that one owner holds |
| `atomic` | By atomics on integers, whose order cannot show |
| `sort`, `search` | The owner learns its terms from a sort of the index, or by reading all of it |
| `select` | There is only one |

The ending `_staged` means through a copy in shared memory or the cache, `_strided` without vectors, `_mirrored` a
gradient computed by the forward kernel, and `_dilated` with taps that lie apart.

| Word | Meaning |
| --- | --- |
| Tile, brick, band | What one owner holds of an image: a rectangle, a box across channels or depth, or whole rows |
| Slab | A few channels, or one of a stack of planes or images that all have the same windows |
| Run, strip | Elements of a window that are adjacent in memory, or a column's bins; a few taps of a window's row |
| Quad | 2 x 2 pixels |
| Entry, slot | One value of a scatter's index, with its row of `src`; the row of the output that it names |
| Member, target | One element of `src`; the element of the output that it goes to |
| Bucket | The members of a few thousand targets, which one block sums |
| Claim | An entry's mark on its slot, made by an atomic |
| Plan, without workspace | The making of a `ScatterPlan`; a call from C++ that lends no scratch memory |"""


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def _entries(module: types.ModuleType) -> Iterator[str]:
    for name in module.__all__:
        value = getattr(module, name)
        yield f"### `{_signature(name, value)}`\n{inspect.getdoc(value)}"
        for member, method in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(method) and method.__doc__ and not member.startswith("_"):
                yield f"`{_signature(f'.{member}', method)}`: {inspect.getdoc(method)}"


def reference() -> Iterator[str]:
    yield f"# Reference\n{NOTICE}\nTypes, limits and differences from PyTorch are in [operators.md](operators.md)."
    for module in (millpond, millpond.torch_scatter):
        yield f"## {module.__name__}"
        yield from _entries(module)


def file_of(entry: _core.Listed) -> pathlib.Path:
    """It has the kernel's name without its ending, and `_backward` if the gradient has a file of its own."""
    stem = re.sub("_(staged|strided|mirrored|dilated|single)$", "", entry.kernel)
    names = [f"{stem}_backward"] * entry.operation.endswith("backward") + [stem]
    found = [path for name in names for path in (ROOT / "src" / entry.family / entry.device).rglob(f"{name}.[ch]*")]
    if not found:
        raise SystemExit(f"{entry.family} has no file for its {entry.device} kernel {entry.kernel}")
    return found[0]


def kernels() -> Iterator[str]:
    yield f"# Kernels\n{NOTICE}\n{SCHEME}"
    for family, device in itertools.product(FAMILIES, DEVICES):
        yield f"## {FAMILIES[family]} on {DEVICES[device]}"
        own = (each for each in _core.catalogue() if (each.family, each.device) == (family, device))
        rows = ["| Operation | Kernel | It wins because |", "| --- | --- | --- |"]
        for operation, entries in itertools.groupby((each for each in own if each.kernel != "portable"), _operation):
            for at, entry in enumerate(entries):
                link = f"[`{entry.kernel}`](../{file_of(entry).relative_to(ROOT)})"
                rows.append(f"| {operation * (at == 0)} | {link} | {entry.reason} |")
        yield "\n".join(rows)


def _operation(entry: _core.Listed) -> str:
    return entry.operation


def pages() -> dict[pathlib.Path, str]:
    """A build without CUDA knows only half of the kernels."""
    writers = [reference, kernels] if _core.built_with_cuda() else [reference]
    return {ROOT / "docs" / f"{write.__name__}.md": "\n\n".join(write()) + "\n" for write in writers}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)

"""The scatter reductions of torch. All become one call, whose index has the rank of `src`."""

import operator
from typing import Any, TypeAlias

from millpond._frameworks import Array, operators_for

# (operator name, dim, reduce, include_self, alpha)
ScatterOptions: TypeAlias = tuple[str, int, str, bool, float]

REDUCTIONS = {name: name for name in ("sum", "prod", "mean", "amax", "amin")} | {"max": "amax", "min": "amin"}


class ScatterPlan:
    """A 1-D index into `size` targets, sorted once for any number of calls, forward and backward.

    Pass it as the `index` of any scatter function; it applies along `dim`. It keeps its own copy of the index.
    """

    def __init__(self, index: Array, size: int) -> None:
        if index.ndim != 1 or size < 0:
            raise ValueError(
                f"ScatterPlan: index has shape {list(index.shape)} and size is {size}, "
                "but the index must have one axis and the size must not be negative"
            )
        self._size = operator.index(size)
        self._index, self._sorted = operators_for(index).scatter_plan(index, self._size)

    @property
    def size(self) -> int:
        """The number of targets."""
        return self._size


class BadShape(IndexError, RuntimeError):
    """PyTorch raises one or the other, depending on the operator and the device."""


def wrap_dim(name: str, dim: int, rank: int) -> int:
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"{name}: dim is {dim}, but must be from {-rank} to {rank - 1}")
    return int(dim) % rank


def along(index: Array, dim: int, rank: int) -> Array:
    """A 1-D index as one of `rank` axes."""
    return index if rank == 1 else index.reshape((1,) * dim + (index.shape[0],) + (1,) * (rank - dim - 1))


def _reduction(name: str, reduce: str) -> str:
    if reduce not in REDUCTIONS or (name == "index_reduce" and reduce == "sum"):
        choices = "prod, mean, amax or amin" if name == "index_reduce" else "sum, prod, mean, amax or amin"
        raise RuntimeError(f"{name}: reduce is {reduce!r}, but must be {choices}")
    return REDUCTIONS[reduce]


def _run(input: Array, index: Array, src: Array, out: Array, plan: Array, how: ScatterOptions, in_place: bool) -> Array:
    operators = operators_for(input)
    if input.ndim > 0:
        return operators.scatter(input, index, src, out, plan, how, in_place)[0]
    if out is None:
        return operators.scatter(input[None], index, src, None, plan, how, False)[0].reshape(())
    return operators.assign(out, _run(input, index, src, None, plan, how, False), in_place)


def by_vector(
    input: Array, index: Any, source: Array, out: Array, how: ScatterOptions, in_place: bool = False
) -> Array:
    """Reduces whole slices of `source`, with one index value each."""
    name, dim = how[0], wrap_dim(how[0], how[1], input.ndim)
    shape, plan = tuple(input.shape) or (1,), None
    if isinstance(index, ScatterPlan):
        if index.size != shape[dim]:
            raise RuntimeError(f"{name}: the plan has size {index.size}, but must match self's {shape[dim]} along dim")
        index, plan = index._index, index._sorted
    if index.ndim > 1:
        raise BadShape(f"{name}: index has shape {list(index.shape)}, but must be a vector")
    index = index if index.ndim else index[None]
    source = source if source.ndim else source[None]
    wanted = (*shape[:dim], index.shape[0], *shape[dim + 1 :])
    if source.shape != wanted:
        raise BadShape(
            f"{name}: source has shape {list(source.shape)}, but must have shape {list(wanted)}: "
            "that of self, with the length of index along dim"
        )
    return _run(input, along(index, dim, len(shape)), source, out, plan, (name, dim, *how[2:]), in_place)


def by_element(input: Array, index: Any, src: Array, out: Array, how: ScatterOptions, in_place: bool = False) -> Array:
    """Reduces the elements of `src` that `index` covers."""
    if isinstance(index, ScatterPlan):
        return by_vector(input, index, src, out, how, in_place)
    name, dim = how[0], wrap_dim(how[0], how[1], input.ndim)
    index = index if index.ndim else index[None]
    src = src if src.ndim else src[None]
    if 0 in index.shape:
        index, src = operators_for(input).no_entries(input, index, src, dim)
    elif index.shape != src.shape:
        if index.ndim != src.ndim or any(index.shape[axis] > src.shape[axis] for axis in range(src.ndim)):
            raise RuntimeError(
                f"{name}: index has shape {list(index.shape)}, but must have the rank of src, "
                f"{list(src.shape)}, and be no larger on any axis"
            )
        src = src[tuple(slice(length) for length in index.shape)]
    return _run(input, index, src, out, None, (name, dim, *how[2:]), in_place)


def reducing(name: str, dim: int, reduce: str, include_self: bool) -> ScatterOptions:
    return name, dim, _reduction(name, reduce), bool(include_self), 1


def scatter_reduce(
    input: Array,
    dim: int,
    index: Array | ScatterPlan,
    src: Array,
    reduce: str,
    *,
    include_self: bool = True,
    out: Array = None,
) -> Array:
    """Reduces each element of `src` into the target that `index` names along `dim`, as torch.scatter_reduce does."""
    return by_element(input, index, src, out, reducing("scatter_reduce", dim, reduce, include_self))


def scatter_add(input: Array, dim: int, index: Array | ScatterPlan, src: Array, *, out: Array = None) -> Array:
    """Adds each element of `src` to the target that `index` names along `dim`, as torch.scatter_add does."""
    if out is None and input.dtype != src.dtype:
        input, src = operators_for(input).promoted_by_autocast(input, src)
    return by_element(input, index, src, out, ("scatter_add", dim, "sum", True, 1))


def index_add(
    input: Array, dim: int, index: Array | ScatterPlan, source: Array, *, alpha: float = 1, out: Array = None
) -> Array:
    """Adds `alpha` times each slice of `source` to the one that `index` names along `dim`, as torch.index_add does."""
    return by_vector(input, index, source, out, ("index_add", dim, "sum", True, alpha))


def index_reduce(
    input: Array,
    dim: int,
    index: Array | ScatterPlan,
    source: Array,
    reduce: str,
    *,
    include_self: bool = True,
    out: Array = None,
) -> Array:
    """Reduces each slice of `source` into the slice that `index` names along `dim`, as torch.index_reduce does."""
    return by_vector(input, index, source, out, reducing("index_reduce", dim, reduce, include_self))

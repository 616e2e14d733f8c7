"""The scatter reductions of torch. All become one call, whose index has the rank of `src`."""

import math
import operator
from collections.abc import Mapping

from millpond._frameworks import operators_for
from millpond._options import Array, ScatterOptions
from millpond._windows import flag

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
        self._index = operators_for(index).own_copy(index)
        self._sorted = operators_for(index).sort(self._index, self._size)

    @property
    def size(self) -> int:
        """The number of targets."""
        return self._size

    def to(self, device: object) -> "ScatterPlan":
        """The same plan on a device."""
        index = operators_for(self._index).moved(self._index, device)
        return self if index is self._index else ScatterPlan(index, self._size)

    def _index_and_sort(self) -> tuple[Array, Array]:
        if self._sorted is None and (sort := operators_for(self._index).sort(self._index, self._size)) is not None:
            self._sorted = sort
        return self._index, self._sorted

    def __getstate__(self) -> dict[str, Array]:
        return {"_size": self._size, "_index": self._index}

    def __setstate__(self, state: Mapping[str, Array]) -> None:
        # The bytes of a sort hold for one build only. It is made anew on first use: until a file has been read to its
        # end, the index may not have its values.
        self._size, self._index, self._sorted = state["_size"], state["_index"], None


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


def _run(
    input: Array, index: Array, src: Array, plan: Array, options: ScatterOptions, out: Array, in_place: bool
) -> Array:
    operators = operators_for(input)
    if out is not None:
        operators.scatter_into(out, in_place, input, index, src, plan, options)
        return out
    if input.ndim == 0:
        return operators.scatter(input[None], index, src, plan, options).reshape(())
    return operators.scatter(input, index, src, plan, options)


def by_slice(
    input: Array, index: Array, source: Array, options: ScatterOptions, out: Array = None, in_place: bool = False
) -> Array:
    """Reduces whole slices of `source`, with one index value each."""
    name, dim, shape, plan = options.name, options.dim, tuple(input.shape) or (1,), None
    if isinstance(index, ScatterPlan):
        if index.size != shape[dim]:
            raise RuntimeError(f"{name}: the plan has size {index.size}, but must match self's {shape[dim]} along dim")
        index, plan = index._index_and_sort()
    index = operators_for(input).as_index(name, input, index)
    if index.ndim > 1:
        raise BadShape(f"{name}: index has shape {list(index.shape)}, but must be a vector")
    index = index if index.ndim else index[None]
    source = source if source.ndim else source[None]
    wanted, certainly = (*shape[:dim], index.shape[0], *shape[dim + 1 :]), operators_for(input).certainly
    if source.ndim != len(wanted) or any(certainly(a != b) for a, b in zip(source.shape, wanted, strict=True)):
        raise BadShape(
            f"{name}: source has shape {list(source.shape)}, but must have shape {list(wanted)}: "
            "that of self, with the length of index along dim"
        )
    return _run(input, along(index, dim, len(shape)), source, plan, options, out, in_place)


def by_element(
    input: Array, index: Array, src: Array, options: ScatterOptions, out: Array = None, in_place: bool = False
) -> Array:
    """Reduces the elements of `src` that `index` covers."""
    if isinstance(index, ScatterPlan):
        return by_slice(input, index, src, options, out, in_place)
    operators = operators_for(input)
    certainly, index = operators.certainly, operators.as_index(options.name, input, index)
    index = index if index.ndim else index[None]
    src = src if src.ndim else src[None]
    lengths = list(zip(index.shape, src.shape, strict=False))
    if certainly(math.prod(index.shape) == 0):
        index, src = operators.no_entries(input, index, src, options.dim)
    elif index.ndim != src.ndim or not all(certainly(covered == whole) for covered, whole in lengths):
        if index.ndim != src.ndim or any(certainly(covered > whole) for covered, whole in lengths):
            raise RuntimeError(
                f"{options.name}: index has shape {list(index.shape)}, but must have the rank of src, "
                f"{list(src.shape)}, and be no larger on any axis"
            )
        src = src[tuple(slice(length) for length in index.shape)]
    return _run(input, index, src, None, options, out, in_place)


def summing(name: str, input: Array, dim: int, alpha: float = 1) -> ScatterOptions:
    return ScatterOptions(name, wrap_dim(name, dim, input.ndim), "sum", True, alpha)


def reducing(name: str, input: Array, dim: int, reduce: str, include_self: bool = True) -> ScatterOptions:
    return ScatterOptions(
        name, wrap_dim(name, dim, input.ndim), _reduction(name, reduce), flag(name, "include_self", include_self)
    )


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
    return by_element(input, index, src, reducing("scatter_reduce", input, dim, reduce, include_self), out)


def scatter_add(input: Array, dim: int, index: Array | ScatterPlan, src: Array, *, out: Array = None) -> Array:
    """Adds each element of `src` to the target that `index` names along `dim`, as torch.scatter_add does."""
    if out is None and input.dtype != src.dtype:
        input, src = operators_for(input).promoted_by_autocast(input, src)
    return by_element(input, index, src, summing("scatter_add", input, dim), out)


def index_add(
    input: Array, dim: int, index: Array | ScatterPlan, source: Array, *, alpha: float = 1, out: Array = None
) -> Array:
    """Adds `alpha` times each slice of `source` to the one that `index` names along `dim`, as torch.index_add does."""
    alpha = alpha.item() if hasattr(alpha, "item") and not isinstance(alpha, (int, float)) else alpha
    return by_slice(input, index, source, summing("index_add", input, dim, alpha), out)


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
    return by_slice(input, index, source, reducing("index_reduce", input, dim, reduce, include_self), out)

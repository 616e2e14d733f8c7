"""The operators for NumPy, CuPy and JAX arrays, which the core reads in place through DLPack. There are no derivatives.

These are the `Operators` of millpond._frameworks.
"""

import contextlib
import importlib
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Concatenate, ParamSpec, TypeVar

from millpond import _core
from millpond._options import Array, Graph, GraphCounts, GraphOptions, GraphTensors, RoiOptions, ScatterOptions
from millpond._windows import Divisor, Windows, per_axis

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DLPACK_CPU = 1
_NAMESPACES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


def _library_of(array: Array) -> str | None:
    libraries = (kind.__module__.partition(".")[0] for kind in type(array).__mro__)
    return next((_NAMESPACES[library] for library in libraries if library in _NAMESPACES), None)


def _kind_of(array: Array) -> str:
    return f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}"


def _namespace(array: Array) -> ModuleType:
    if (library := _library_of(array)) is None:
        raise TypeError(f"millpond takes PyTorch, NumPy, CuPy and JAX arrays, but was given a {type(array).__name__}")
    return importlib.import_module(library)


def _is_jax(array: Array) -> bool:
    return _namespace(array).__name__ == "jax.numpy"


def _with_64_bits(like: Array) -> contextlib.AbstractContextManager[object]:
    return importlib.import_module("jax").enable_x64(True) if _is_jax(like) else contextlib.nullcontext()


def _is_readable(array: Array) -> bool:
    """Whether the core can take a NumPy or CuPy array as it is. NumPy 1 hands over none that is read-only."""
    is_exported = getattr(array.flags, "writeable", True) or not _namespace(array).__version__.startswith("1.")
    steps = (step for step, length in zip(array.strides, array.shape, strict=True) if length > 1)
    return is_exported and array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in steps)


def _readable(name: str, like: Array, array: Array) -> Array:
    """`array`, or a copy of it that the core can read beside `like`."""
    xp = _namespace(like)
    if _is_jax(like) and isinstance(array, importlib.import_module("jax").core.Tracer):
        raise TypeError(
            f"{name}: an argument is being traced by JAX, but millpond needs its values. Call it outside jit, grad and "
            "vmap, or through jax.pure_callback"
        )
    if _library_of(array) != _library_of(like):
        raise TypeError(
            f"{name}: it was given a {_kind_of(like)} and a {_kind_of(array)}, but all arrays must be of one library. "
            f"Convert the second, as by {xp.__name__}.asarray or {xp.__name__}.from_dlpack"
        )
    if _is_jax(like) or _is_readable(array):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _signed(name: str, like: Array, array: Array, narrowest: int = 2) -> Array:
    """Unsigned types of `narrowest` bytes and more become int64, as the core has none of them but uint8."""
    array = _readable(name, like, array)
    if array.dtype.kind != "u" or array.dtype.itemsize < narrowest:
        return array
    with _with_64_bits(like):
        return array.astype("int64")


def _values(name: str, like: Array, array: Array) -> Array:
    return _readable(name, like, array) if str(getattr(array, "dtype", "")) == "uint64" else _signed(name, like, array)


def _index(name: str, like: Array, array: Array) -> Array:
    return _signed(name, like, array, 1)


def _in_type_of(result: Array, like: Array) -> Array:
    if like.dtype.kind != "u" or result.dtype == like.dtype:
        return result
    with _with_64_bits(like):
        return result.astype(like.dtype)


def _empty(like: Array, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Array:
    xp = _namespace(like)
    if _is_jax(like):  # Nothing else can see a new array, so it may be written before it is returned.
        with _with_64_bits(like):
            return xp.zeros(shape, dtype, device=like.device).block_until_ready()
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    with like.device if xp.__name__ == "cupy" else contextlib.nullcontext():
        dense = xp.empty([shape[axis] for axis in order], dtype)
    return dense if order == sorted(order) else dense.transpose([order.index(axis) for axis in range(len(shape))])


_RUNTIME = _core.Runtime(_empty, None, 0)


def _call(
    like: Array,
    function: Callable[Concatenate[_core.Runtime, _Arguments], _Result],
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result:
    """These libraries do not tell us their streams, so on a GPU the call ends by waiting for its own work."""
    result = function(_RUNTIME, *args, **kwargs)
    if like.__dlpack_device__()[0] != _DLPACK_CPU:
        _core.check_errors()
    return result


def _max_pool(input: Array, samples: Array, record: str, windows: Windows) -> tuple[Array, Array]:
    name = f"max_pool{windows.rank}d"
    samples = None if samples is None else _readable(name, input, samples)
    values, indices = _call(input, _core.max_pool, _values(name, input, input), samples, record, windows)
    return _in_type_of(values, input), indices


def max_pool(input: Array, samples: Array, windows: Windows) -> Array:
    values, _ = _max_pool(input, samples, "none", windows)
    return values


def max_pool_with_indices(input: Array, samples: Array, windows: Windows) -> tuple[Array, Array]:
    return _max_pool(input, samples, "indices", windows)


def avg_pool(input: Array, divisor: Divisor, windows: Windows) -> Array:
    values = _values(f"avg_pool{windows.rank}d", input, input)
    return _in_type_of(_call(input, _core.avg_pool, values, divisor, windows), input)


def lp_pool(input: Array, norm: float, windows: Windows) -> Array:
    return _call(input, _core.lp_pool, _readable(f"lp_pool{windows.rank}d", input, input), norm, windows)


def is_variable(exponent: Array) -> bool:
    return getattr(exponent, "size", 1) != 1


def lp_pool_by_variable(input: Array, exponent: Array, windows: Windows) -> Array:
    volume = math.prod(per_axis(windows.kernel_size, windows.rank))
    return (avg_pool(input**exponent, Divisor(), windows) * volume) ** (1 / exponent)


def max_unpool(input: Array, indices: Array, size: Sequence[int]) -> Array:
    name = f"max_unpool{len(size)}d"
    values, indices = _values(name, input, input), _index(name, input, indices)
    return _in_type_of(_call(input, _core.max_unpool, values, indices, size, False), input)


def number_boxes(boxes: Sequence[Array]) -> Array:
    xp = _namespace(boxes[0])
    rows = [each.astype("float32") if each.dtype.itemsize == 2 else each for each in boxes]
    return xp.concatenate(
        [xp.concatenate([xp.full_like(each[:, :1], image), each], 1) for image, each in enumerate(rows)]
    )


def roi_pool(maps: Sequence[Array], boxes: Array, size: Sequence[int], options: RoiOptions) -> Array:
    *maps, boxes = (_readable(options.method, maps[0], each) for each in (*maps, boxes))
    crops, _ = _call(boxes, _core.roi_forward, maps, boxes, size, False, options)
    return crops


def _scatter(self: Array, index: Array, src: Array, plan: Array, out: Array, options: ScatterOptions) -> Array:
    name = options.name
    arrays = _values(name, self, self), _index(name, self, index), _values(name, self, src)
    if self.dtype.name != src.dtype.name:  # Widening might hide it from the core.
        raise RuntimeError(f"{name}: src has dtype {src.dtype}, but must be {self.dtype}")
    result, _, _ = _call(self, _core.scatter_reduce, *arrays, plan, out, False, options)
    return result


def scatter(self: Array, index: Array, src: Array, plan: Array, options: ScatterOptions) -> Array:
    return _in_type_of(_scatter(self, index, src, plan, None, options), self)


def scatter_into(
    out: Array, in_place: bool, self: Array, index: Array, src: Array, plan: Array, options: ScatterOptions
) -> None:
    is_direct = _values(options.name, self, out) is out
    if _is_jax(out) or not getattr(out.flags, "writeable", True):
        raise ValueError(f"{options.name}: out is read-only, but must be writable")
    if (out.shape, out.dtype.name) != (self.shape, self.dtype.name):
        raise RuntimeError(f"{options.name}: out is {out.dtype} {out.shape}, but must be {self.dtype} {self.shape}")
    if self.ndim == 0:
        self, out = self[None], out[None]
    if is_direct:
        _scatter(self, index, src, plan, out, options)
    else:
        out[...] = scatter(self, index, src, plan, options)


def _promoted(name: str, like: Array, *arrays: Array) -> list[Array]:
    arrays = tuple(_readable(name, like, each) for each in arrays)
    dtype = _namespace(like).result_type(*arrays)
    return [each if each.dtype == dtype else each.astype(dtype) for each in arrays]


def aggregate(x: Array, weight: Array, graph: Graph, reduce: str) -> Array:
    x, weight, *_ = *_promoted("aggregate", graph.by_target, *(each for each in (x, weight) if each is not None)), None
    if reduce in ("amax", "amin"):
        out, _ = _call(x, _core.aggregate_extremes, x, weight, graph.by_target, graph.counts, reduce)
        return out
    options = GraphOptions(graph.counts, 1 if weight is None else weight.ndim, reduce, "targets")
    return _call(x, _core.aggregate, GraphTensors(x, weight, None, graph.by_target), options)


def edge_dot(a: Array, b: Array, graph: Graph) -> Array:
    a, b = _promoted("edge_dot", graph.by_target, a, b)
    options = GraphOptions(graph.counts, a.ndim - 1, "sum", "edges")
    return _call(a, _core.aggregate, GraphTensors(a, None, b, graph.by_target), options)


def sort_edges(source: Array, target: Array, counts: GraphCounts) -> Array:
    return _call(source, _core.sort_edges, source, _readable("Edges", source, target), counts.sources, counts.targets)


def reverse_edges(by_target: Array, counts: GraphCounts) -> Array:
    return _call(by_target, _core.reverse_edges, by_target, counts)


def trains(array: Array) -> bool:
    return False


def is_saving_a_program() -> bool:
    return False


def outlives_the_call(array: Array) -> bool:
    return True


def as_size(size: int) -> int:
    return operator.index(size)


def moved(array: Array, device: object) -> Array:
    if _is_jax(array):
        return array.to_device(device)
    if device not in ("cpu", getattr(array, "device", "cpu")) or (device == "cpu" and _library_of(array) == "cupy"):
        raise ValueError(f"to: device is {device!r}, but only PyTorch's and JAX's arrays can be moved")
    return array


def as_index(name: str, like: Array, index: Array) -> Array:
    if not isinstance(index, (list, tuple)):
        return index
    xp = _namespace(like)
    return xp.asarray(index, None if len(index) else "int32")


def own_copy(index: Array) -> Array:
    return _index("ScatterPlan", index, index).copy()


def sort(index: Array, size: int) -> Array:
    return _call(index, _core.scatter_plan, index, size)


def certainly(condition: bool) -> bool:
    return condition


def no_entries(self: Array, index: Array, src: Array, dim: int) -> tuple[Array, Array]:
    shape = [0 if axis == dim else length for axis, length in enumerate(self.shape or (1,))]
    return index.astype("int32").reshape(shape), src[:0].reshape(shape)


def random_like(like: Array, shape: Sequence[int]) -> Array:
    samples = importlib.import_module("numpy").random.random(shape)
    return _namespace(like).asarray(samples, like.dtype)


def widened_by_autocast(array: Array, on_cpu: bool = True, on_gpu: bool = False) -> Array:
    return array


def promoted_by_autocast(first: Array, second: Array) -> tuple[Array, Array]:
    return first, second

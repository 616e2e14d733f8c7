"""Finds the implementation that suits an array: PyTorch's, with derivatives, or the plain one for other libraries."""

import sys
from collections.abc import Sequence
from typing import Protocol

from millpond._options import Array, Graph, GraphCounts, RoiOptions, ScatterOptions
from millpond._windows import Divisor, Windows


class Operators(Protocol):
    """What the public functions need. The modules `millpond._torch.operators` and `millpond._arrays` both have it."""

    def max_pool(self, input: Array, samples: Array, windows: Windows, /) -> Array: ...
    def max_pool_with_indices(self, input: Array, samples: Array, windows: Windows, /) -> tuple[Array, Array]: ...
    def avg_pool(self, input: Array, divisor: Divisor, windows: Windows, /) -> Array: ...
    def lp_pool(self, input: Array, norm: float, windows: Windows, /) -> Array: ...
    def max_unpool(self, input: Array, indices: Array, size: Sequence[int], /) -> Array: ...
    def roi_pool(self, maps: Sequence[Array], boxes: Array, size: Sequence[int], options: RoiOptions, /) -> Array: ...
    def scatter(self, base: Array, index: Array, src: Array, plan: Array, options: ScatterOptions, /) -> Array: ...
    def scatter_into(
        self, out: Array, in_place: bool, base: Array, index: Array, src: Array, plan: Array, options: ScatterOptions, /
    ) -> None:
        """`in_place` says that `out` is `base`, and that autograd follows the update."""

    def as_index(self, name: str, like: Array, index: Array, /) -> Array:
        """Makes an array of a list."""

    def aggregate(self, x: Array, weight: Array, graph: Graph, reduce: str, /) -> Array: ...
    def edge_dot(self, a: Array, b: Array, graph: Graph, /) -> Array: ...
    def sort_edges(self, source: Array, target: Array, counts: GraphCounts, /) -> Array: ...
    def reverse_edges(self, by_target: Array, counts: GraphCounts, /) -> Array: ...
    def trains(self, array: Array, /) -> bool: ...
    def is_saving_a_program(self) -> bool: ...
    def outlives_the_call(self, array: Array, /) -> bool:
        """Whether results made from it now are real, and may be kept for later calls."""

    def as_size(self, size: int, /) -> int: ...
    def moved(self, array: Array, device: object, /) -> Array:
        """The array itself if it is there already."""

    def own_copy(self, index: Array, /) -> Array: ...
    def sort(self, index: Array, size: int, /) -> Array:
        """The plan of a 1-D index, or None if its values cannot be read now."""

    def number_boxes(self, boxes: Sequence[Array], /) -> Array:
        """One array of boxes per image, as rows that start with the image's number."""

    def no_entries(self, base: Array, index: Array, src: Array, dim: int, /) -> tuple[Array, Array]:
        """An empty index may have any rank and dtype. This index and src fit `base`, and mean the same."""

    def certainly(self, condition: bool, /) -> bool:
        """False also if a tracer cannot tell yet, as for sizes that depend on data."""

    def is_variable(self, exponent: Array, /) -> bool:
        """Whether an Lp exponent is more than a number: it broadcasts, or may be learned."""

    def lp_pool_by_variable(self, input: Array, exponent: Array, windows: Windows, /) -> Array: ...
    def random_like(self, like: Array, shape: Sequence[int], /) -> Array: ...
    def widened_by_autocast(self, array: Array, /, on_cpu: bool = True, on_gpu: bool = False) -> Array:
        """For the operators that autocast runs in float32."""

    def promoted_by_autocast(self, first: Array, second: Array, /) -> tuple[Array, Array]:
        """For the operators that a GPU's autocast runs in the wider of two types."""


_by_type: dict[type, Operators] = {}


def operators_for(array: Array) -> Operators:
    if type(array) in _by_type:
        return _by_type[type(array)]
    if sys.modules.get("torch") is not None and isinstance(array, sys.modules["torch"].Tensor):
        import millpond._torch.operators

        if not sys.modules["torch"].compiler.is_compiling():  # A traced function may not have side effects.
            _by_type[type(array)] = millpond._torch.operators
        return millpond._torch.operators
    import millpond._arrays

    return _by_type.setdefault(type(array), millpond._arrays)

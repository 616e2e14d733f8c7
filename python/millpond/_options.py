"""What a ROI, scatter or graph call is told besides its arrays, and what a scatter's backward pass reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

# A torch.Tensor, or a NumPy, CuPy or JAX array. Results are of the same kind.
Array: TypeAlias = Any


class RoiOptions(NamedTuple):
    """As RoiParams in millpond/roi.h."""

    method: str
    scales: Sequence[float]  # One for each map.
    sampling_ratio: int = 0
    aligned: bool = False
    clockwise: bool = False
    canonical_size: float = 1.0
    canonical_map: int = 0

    def has_winners(self) -> bool:
        return self.method in ("roi_pool", "roi_align_max")


class ScatterOptions(NamedTuple):
    """As ScatterParams in millpond/scatter.h."""

    name: str  # Of the operator, for error messages.
    dim: int
    reduce: str = "sum"
    include_self: bool = True
    alpha: float = 1

    def takes_first(self) -> bool:
        return self.reduce in ("first_max", "first_min")

    def reads_values(self) -> bool:
        """Whether the derivative depends on the members themselves."""
        return self.reduce in ("prod", "amax", "amin", "logsumexp")

    def passes_self(self) -> bool:
        """Whether the gradient of `self` is that of the result."""
        return self.reduce == "sum" and self.include_self

    def is_plain_sum(self) -> bool:
        """Whether, besides, the gradient of `src` is a gather."""
        return self.passes_self() and self.alpha == 1


class ScatterSaved(NamedTuple):
    """What a scatter keeps for its derivative, in the order of saving. Each is None if it is not read."""

    indices: Array
    src: Array = None
    self: Array = None
    plan: Array = None
    record: Array = None
    out: Array = None


PLACES = ("sources", "edges", "targets")


class GraphCounts(NamedTuple):
    sources: int
    edges: int
    targets: int


class Graph(NamedTuple):
    """Sorted edges, as Edges in millpond/graph.h."""

    counts: GraphCounts
    by_target: Array
    by_source: Array = None


class GraphTensors(NamedTuple):
    """The factors of a sum over edges, by place; the edges; and for an extreme, the call that set the shares."""

    at_sources: Array
    at_edges: Array
    at_targets: Array
    by_target: Array
    by_source: Array = None
    x: Array = None
    weight: Array = None
    out: Array = None
    ties: Array = None


class GraphOptions(NamedTuple):
    counts: Sequence[int]  # By place.
    edge_rank: int  # Of what belongs to the edges.
    reduce: str
    to: str  # The place of the result.

"""Whole models, written as their users write them, with seeded synthetic data on the default device."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from millpond._bench.workloads import destinations, proposals

_ARXIV = 169_343, 2_315_598


@dataclasses.dataclass
class Task:
    model: nn.Module
    inputs: tuple[Any, ...]
    loss: Callable[[Any], Tensor] = lambda output: output.float().square().mean()
    autocast: bool = False  # To bfloat16.
    compiles: bool = True  # False if stock cannot compile it.
    sparse_inputs: tuple[Any, ...] | None = None  # With the graph as a CSR matrix, PyTorch Geometric's fastest way.


def import_geometric() -> Any:
    """Its import scripts one class, which needs no scripting here, and the newest torch has no `jit.script`."""
    with mock.patch.object(torch.jit, "script", getattr(torch.jit, "script", lambda each: each), create=True):
        return importlib.import_module("torch_geometric")


def _googlenet() -> Any:
    return torchvision.models.googlenet(aux_logits=False, init_weights=False)


class _UNet(nn.Module):
    def __init__(self, width: int = 32, depth: int = 3) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.up = nn.ModuleList(nn.Conv2d(2 * width, width, 3, padding=1) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.first(x))
        skips = []
        for conv in self.down:
            skips.append(x)
            x = F.relu(conv(F.max_pool2d(x, 2)))
        for conv in self.up:
            x = F.relu(conv(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skips.pop()], 1)))
        return x


def _on_images(model: Any, batch: int, side: int) -> Task:
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    return Task(model.to(memory_format=torch.channels_last), (images,), autocast=True)


def _classifier(model: nn.Module, batch: int, side: int) -> Task:
    labels = torch.randint(1000, (batch,))
    return dataclasses.replace(_on_images(model, batch, side), loss=lambda y: F.cross_entropy(y, labels))


def _mask_rcnn() -> Task:
    boxes = proposals(16, (64, 400), (800, 1024), str(torch.get_default_device()))
    target = {"boxes": boxes, "labels": torch.randint(1, 91, (16,)), "masks": torch.rand(16, 800, 1024).round().byte()}
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None)
    inputs = list(torch.rand(2, 3, 800, 1024)), [target] * 2
    return Task(model, inputs, lambda losses: torch.stack(list(losses.values())).sum(), compiles=False)


def _pairs(nodes: int, edges: int) -> Tensor:
    return torch.stack([destinations(edges, nodes, "skewed", str(torch.get_default_device())) for _ in range(2)])


def _geometric(name: str, layers: int, nodes: int, edges: int, **options: int) -> Task:
    pyg, features, pairs = import_geometric(), torch.randn(nodes, 128), _pairs(nodes, edges)
    labels = torch.randint(40, (nodes,))
    sparse = (
        (features, pyg.utils.to_torch_csr_tensor(pairs.flip(0), size=nodes)) if name in ("GCN", "GraphSAGE") else None
    )
    model = getattr(pyg.nn, name)(128, 128, layers, 40, **options)
    return Task(model, (features, pairs), lambda y: F.cross_entropy(y, labels), False, name != "GAT", sparse)


class _Plain(nn.Module):
    """Three layers of message passing with no graph library."""

    def __init__(self, propagate: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor], width: int) -> None:
        super().__init__()
        self.propagate, self.layers = propagate, nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, h: Tensor, pairs: Tensor, weight: Tensor) -> Tensor:
        for layer in self.layers:
            h = self.propagate(layer(h), pairs[0], pairs[1], weight).relu()
        return h


def _by_index_add(h: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(h).index_add_(0, target, h.index_select(0, source) * weight[:, None])


def _by_index_put(h: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return h.index_put((target,), weight.to(h.dtype).unsqueeze(-1) * h[source], accumulate=True)


def _by_mean(h: Tensor, source: Tensor, target: Tensor, _: Tensor) -> Tensor:
    rows, slots = (end.view(-1, 1).expand(-1, h.shape[1]) for end in (source, target))
    return h + torch.zeros_like(h).scatter_reduce(0, slots, h.gather(0, rows), "mean", include_self=False)


def _by_maximum(h: Tensor, source: Tensor, target: Tensor, _: Tensor) -> Tensor:
    slots = target[:, None].expand(-1, h.shape[1])
    return h + torch.zeros_like(h).scatter_reduce(0, slots, h[source], "amax", include_self=False)


def _by_gates(h: Tensor, source: Tensor, target: Tensor, _: Tensor) -> Tensor:
    """Its messages are no scaled neighbours, and stock's compiled code never writes them."""
    return h.index_add(0, target, (h[source] - h[target]).sigmoid() * h[source] / 10)


def _plain(propagate: Callable[..., Tensor], width: int, nodes: int, edges: int, autocast: bool = False) -> Task:
    inputs = torch.randn(nodes, width), _pairs(nodes, edges), torch.rand(edges) / 10
    return Task(_Plain(propagate, width), inputs, autocast=autocast)


TASKS: dict[str, Callable[[], Task]] = {
    "googlenet": lambda: _classifier(_googlenet(), 256, 224),
    "resnet18": lambda: _classifier(torchvision.models.resnet18(), 256, 224),
    "unet": lambda: _on_images(_UNet(), 32, 256),
    "mask_rcnn": _mask_rcnn,
    "graphsage": lambda: _geometric("GraphSAGE", 3, *_ARXIV),
    "gcn": lambda: _geometric("GCN", 3, *_ARXIV),
    "gat": lambda: _geometric("GAT", 3, *_ARXIV, heads=4),
    "plain_index_add": lambda: _plain(_by_index_add, 128, *_ARXIV),
    "plain_index_put": lambda: _plain(_by_index_put, 200, 80_000, 3_000_000, autocast=True),
    "plain_mean": lambda: _plain(_by_mean, 64, 500_000, 5_000_000),
    "plain_maximum": lambda: _plain(_by_maximum, 96, 100_000, 2_000_000),
    "plain_gates": lambda: _plain(_by_gates, 64, 100_000, 2_000_000),
    # These wait for their launches.
    "small_googlenet": lambda: dataclasses.replace(_classifier(_googlenet(), 8, 96), compiles=False),
    "small_gin": lambda: _geometric("GIN", 5, 2_400, 5_000),
    "small_gat": lambda: _geometric("GAT", 3, 2_708, 10_556, heads=4),
}

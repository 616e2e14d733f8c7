"""Prints the time of one training step of some whole models on a GPU, with and without enable()."""

import contextlib
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import millpond
from millpond._bench.workloads import destinations, proposals

# A model, and the function that gives its loss.
Task = tuple[nn.Module, Callable[[], Any]]


def googlenet(compiled: bool) -> Task:
    model = torchvision.models.googlenet(aux_logits=False, init_weights=False).to(memory_format=torch.channels_last)
    images = torch.randn(128, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    labels, forward = torch.randint(1000, (128,)), torch.compile(model, disable=not compiled)

    def loss() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.cross_entropy(forward(images), labels)

    return model, loss


def mask_rcnn() -> Task:
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None)
    images = list(torch.rand(2, 3, 800, 1024))
    boxes = proposals(16, (64, 400), (800, 1024), "cuda")
    targets = [
        {"boxes": boxes, "labels": torch.randint(1, 91, (16,)), "masks": torch.rand(16, 800, 1024).round().byte()}
    ]
    return model, lambda: sum(model(images, targets * 2).values())


def graph_network(name: str, layers: int, nodes: int, edges: int) -> Task:
    import torch_geometric.nn

    model, features = getattr(torch_geometric.nn, name)(128, 128, layers, 40), torch.randn(nodes, 128)
    pairs = torch.stack([destinations(edges, nodes, "skewed", "cuda") for _ in range(2)])
    labels = torch.randint(40, (nodes,))
    return model, lambda: nn.functional.cross_entropy(model(features, pairs), labels)


TASKS: dict[str, Callable[[], Task]] = {
    "GoogLeNet": lambda: googlenet(compiled=False),
    "Mask R-CNN": mask_rcnn,
    "GraphSAGE": lambda: graph_network("GraphSAGE", 3, 169_343, 2_315_598),
    "GAT": lambda: graph_network("GAT", 3, 169_343, 2_315_598),
    "GIN, small": lambda: graph_network("GIN", 5, 2_400, 5_000),
    "GoogLeNet, compiled": lambda: googlenet(compiled=True),
}


def milliseconds(model: nn.Module, loss: Callable[[], Any]) -> tuple[float, float]:
    """On the device, and by the wall clock."""

    def step() -> float:
        began = time.perf_counter()
        model.zero_grad()
        loss().backward()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    wall = statistics.median([step() for _ in range(30)][5:])
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
    return sum(event.device_time_total for event in profiler.events() or ()) / 1e3, wall


def main(only: str = "") -> None:
    for name in filter(re.compile(only).search, TASKS):
        torch.manual_seed(0)
        with torch.device("cuda"):
            task = TASKS[name]()
        times = []
        for enabled in (False, True):
            with millpond.enable() if enabled else contextlib.nullcontext():
                times.append(milliseconds(*task))
        (device, wall), (our_device, our_wall) = times
        print(f"{name:20} device {device:.1f} -> {our_device:.1f} ms, wall {wall:.1f} -> {our_wall:.1f} ms", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

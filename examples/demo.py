"""Trains three real models for a few steps, on stock PyTorch and on millpond, and prints one table."""

import contextlib
import copy
import dataclasses
import itertools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from tqdm import tqdm

import millpond

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
ON_CUDA = DEVICE == "cuda"
STEPS = 8 if ON_CUDA else 3
# How the profiler names these operators and their gradients, in stock and in millpond.
OUR_OPERATORS = re.compile(
    r"^(aten|torchvision)::_?(\w*(max|avg)_pool|roi_|scatter|index_add)|^\w*(Pool|Roi|ROI|Scatter|IndexAdd)"
)


@dataclasses.dataclass
class Task:
    model: nn.Module
    inputs: tuple[Any, ...]
    labels: Tensor
    autocast: bool = False


def googlenet() -> Task:
    batch, layout = (128, torch.channels_last) if ON_CUDA else (2, torch.contiguous_format)
    model = torchvision.models.googlenet(aux_logits=False, init_weights=False, dropout=0).to(
        DEVICE, memory_format=layout
    )
    images = torch.randn(batch, 3, 224, 224, device=DEVICE).contiguous(memory_format=layout)
    return Task(model, (images,), torch.randint(1000, (batch,), device=DEVICE), autocast=ON_CUDA)


class BoxHead(nn.Module):
    """The second stage of Faster R-CNN, over a map that is itself trained."""

    def __init__(self, images: int, channels: int) -> None:
        super().__init__()
        self.features = nn.Parameter(torch.randn(images, channels, 100, 168))
        self.pool = torchvision.ops.RoIAlign(7, spatial_scale=1 / 8, sampling_ratio=2)
        self.head, self.predictor = TwoMLPHead(channels * 49, 1024), FastRCNNPredictor(1024, 91)

    def forward(self, boxes: list[Tensor]) -> Any:
        return self.predictor(self.head(self.pool(self.features, boxes)))[0]


def box_head() -> Task:
    images, channels, count = (8, 256, 512) if ON_CUDA else (1, 64, 256)
    corners = torch.rand(images, count, 2, device=DEVICE) * torch.tensor([1100, 560], device=DEVICE)
    boxes = torch.cat([corners, corners + 56 + 168 * torch.rand_like(corners)], 2)
    labels = torch.randint(91, (images * count,), device=DEVICE)
    return Task(BoxHead(images, channels).to(DEVICE), (list(boxes),), labels, autocast=ON_CUDA)


class GraphSage(nn.Module):
    """Each layer joins a node's features with the mean of its neighbours'."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * given, made) for given, made in itertools.pairwise(widths))

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = x.relu() if number > 0 else x
            messages = x.index_select(0, sources)
            index = targets[:, None].expand_as(messages)
            x = layer(
                torch.cat([x, torch.zeros_like(x).scatter_reduce(0, index, messages, "mean", include_self=False)], 1)
            )
        return x


def graph_sage() -> Task:
    nodes, edges = (169_343, 2_315_598) if ON_CUDA else (5_000, 60_000)
    sources, targets = (
        torch.randperm(nodes, device=DEVICE)[(torch.rand(edges, device=DEVICE) ** 2 * nodes).long()] for _ in range(2)
    )
    inputs = torch.randn(nodes, 128, device=DEVICE), sources, targets
    return Task(GraphSage([128, 128, 128, 40]).to(DEVICE), inputs, torch.randint(40, (nodes,), device=DEVICE))


@dataclasses.dataclass
class Run:
    step_ms: float
    operators_ms: float
    first_output: Tensor
    weights: Tensor


def time_in_our_operators(step: Callable[[], object]) -> float:
    with profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * ON_CUDA, acc_events=True) as profiler:
        step()

    def total(event: Any) -> float:
        if OUR_OPERATORS.search(event.name):
            return float(event.device_time_total if ON_CUDA else event.cpu_time_total)
        return sum(map(total, event.cpu_children))

    return sum(total(event) for event in profiler.events() or () if event.cpu_parent is None) / 1e3


def train(task: Task, progress: Any) -> Run:
    model = copy.deepcopy(task.model)
    optimizer, outputs, times = torch.optim.SGD(model.parameters(), lr=0.01), [], []

    def step() -> None:
        began = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=task.autocast):
            output = model(*task.inputs)
        optimizer.zero_grad()
        nn.functional.cross_entropy(output.float(), task.labels).backward()
        optimizer.step()
        outputs.append(output.detach().float())
        if DEVICE != "cpu":
            torch.accelerator.synchronize()
        times.append((time.perf_counter() - began) * 1e3)
        progress.update()

    for _ in range(STEPS - 1):
        step()
    operators_ms = time_in_our_operators(step)
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    return Run(statistics.median(times[1:-1]), operators_ms, outputs[0], weights)


def compare(name: str, task: Task, progress: Any) -> str:
    runs = []
    for enabled in (False, False, True, True):
        with millpond.enable() if enabled else contextlib.nullcontext():
            runs.append(train(task, progress))
    stock, ours = runs[1], runs[3]
    repeats = ["yes" if torch.equal(runs[at].weights, runs[at + 1].weights) else "no" for at in (0, 2)]
    return (
        f"{name:12}{stock.step_ms:8.1f}{ours.step_ms:9.1f}{stock.step_ms / ours.step_ms:7.2f}x"
        f"{stock.operators_ms:10.1f}{ours.operators_ms:9.1f}{stock.operators_ms / ours.operators_ms:7.2f}x"
        f"{(stock.first_output - ours.first_output).abs().max().item():13.1e}{repeats[0]:>9}{repeats[1]:>9}"
    )


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # Convolutions are not ours, and must repeat too.
    tasks = {"GoogLeNet": googlenet, "Box head": box_head, "GraphSAGE": graph_sage}
    with tqdm(total=len(tasks) * 4 * STEPS, unit="step", leave=False, mininterval=1) as progress:
        lines = [compare(name, make(), progress) for name, make in tasks.items()]
    print(f"{torch.cuda.get_device_name() if ON_CUDA else DEVICE}, torch {torch.__version__}")
    print(f"{'':12}{'training step, ms':^25}{'in our operators, ms':^29}{'largest':>11}{'two runs, same bits':>21}")
    print(
        f"{'':12}{'stock':>8}{'millpond':>9}{'gain':>8}{'stock':>10}{'millpond':>9}{'gain':>8}{'difference':>13}{'stock':>9}{'millpond':>9}"
    )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

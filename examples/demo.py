"""Trains three real models for a few steps, on stock PyTorch and on millpond, and prints one table."""

import contextlib
import copy
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from tqdm import tqdm

import millpond
from millpond._bench.models import import_geometric

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
ON_CUDA = DEVICE == "cuda"
STEPS = 8 if ON_CUDA else 3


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


def graph_sage() -> Task:
    """PyTorch Geometric's own model."""
    nodes, edges = (169_343, 2_315_598) if ON_CUDA else (5_000, 60_000)
    pairs = torch.randperm(nodes, device=DEVICE)[(torch.rand(2, edges, device=DEVICE) ** 2 * nodes).long()]
    model = import_geometric().nn.GraphSAGE(128, 128, 3, 40).to(DEVICE)
    return Task(model, (torch.randn(nodes, 128, device=DEVICE), pairs), torch.randint(40, (nodes,), device=DEVICE))


class Trainer:
    """One run of training, from the task's first weights."""

    def __init__(self, task: Task, enabled: bool) -> None:
        self.task, self.enabled, self.model = task, enabled, copy.deepcopy(task.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.outputs: list[Tensor] = []
        self.milliseconds: list[float] = []

    def step(self) -> None:
        with millpond.enable() if self.enabled else contextlib.nullcontext():
            began = time.perf_counter()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.task.autocast):
                output = self.model(*self.task.inputs)
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(output.float(), self.task.labels).backward()
            self.optimizer.step()
            if DEVICE != "cpu":
                torch.accelerator.synchronize()
            self.milliseconds.append((time.perf_counter() - began) * 1e3)
        self.outputs.append(output.detach().float())


class Side:
    """Two runs on stock or on millpond, to see whether they end with the same bits."""

    def __init__(self, task: Task, enabled: bool) -> None:
        self.first, self.second = Trainer(task, enabled), Trainer(task, enabled)

    def step_ms(self) -> float:
        return statistics.median(self.first.milliseconds[1:] + self.second.milliseconds[1:])

    def repeats(self) -> str:
        return "yes" if all(map(torch.equal, self.first.model.parameters(), self.second.model.parameters())) else "no"


def compare(name: str, task: Task, advance: Callable[[], object]) -> str:
    stock, ours = Side(task, False), Side(task, True)
    for _ in range(STEPS):
        for trainer in (stock.first, ours.first, stock.second, ours.second):  # In turns, so that noise hits both.
            trainer.step()
            advance()
    difference = (stock.first.outputs[0] - ours.first.outputs[0]).abs().max().item()
    return (
        f"{name:12}{stock.step_ms():8.1f}{ours.step_ms():9.1f}{stock.step_ms() / ours.step_ms():7.2f}x"
        f"{difference:13.1e}{stock.repeats():>9}{ours.repeats():>9}"
    )


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # Convolutions are not ours, and must repeat too.
    with millpond.enable():  # Compiles the adapter if this is the first time, before the progress bar starts.
        pass
    tasks = {"GoogLeNet": googlenet, "Box head": box_head, "GraphSAGE": graph_sage}
    with tqdm(total=len(tasks) * 4 * STEPS, unit="step", leave=False, mininterval=1) as progress:
        lines = [compare(name, make(), progress.update) for name, make in tasks.items()]
    print(f"{torch.cuda.get_device_name() if ON_CUDA else DEVICE}, torch {torch.__version__}")
    print(f"{'':12}{'training step, ms':^25}{'largest':>13}{'two runs, same bits':>21}")
    print(f"{'':12}{'stock':>8}{'millpond':>9}{'gain':>8}{'difference':>13}{'stock':>9}{'millpond':>9}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

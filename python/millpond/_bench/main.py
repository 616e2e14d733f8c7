"""`millpond bench`."""

import argparse
import importlib
import json
import pathlib
import re
import sys

import torch
import torchvision
from tqdm import tqdm

from millpond._bench import cudnn, graph_workloads, host, report, steps, sweeps, workloads
from millpond._bench.clock import Clock
from millpond._bench.contest import PEERS, contest, floors, reference, takes_part

_CPU_SHRINK = 16


def run(args: argparse.Namespace) -> int:
    device = args.device or ("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    shrink = _CPU_SHRINK if device == "cpu" else 1
    clock, rows = Clock(device), []
    recorded = (
        {row["label"]: row for row in json.loads(pathlib.Path(args.recorded).read_text())} if args.recorded else {}
    )
    title = f"{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}"
    print(f"{title}, torchvision {torchvision.__version__}")
    if args.steps:
        if device != "cuda":
            sys.exit(f"millpond bench: the device is {device}, but --steps needs CUDA")
        for line in steps.lines(args.only):
            print(line, flush=True)
        return 0
    print("Microseconds, forward / forward + backward.")
    if args.host:
        print(*host.lines(device), sep="\n")
        return 0
    chosen = [
        (label, workload, dtype, layout)
        for workload in (
            sweeps.sweep(args.seed, sweeps.CPU_SHRINK if device == "cpu" else 1)
            if args.sweep
            else workloads.WORKLOADS + graph_workloads.WORKLOADS
        )
        for dtype, layout in workload.variants
        if re.search(args.only, label := workload.label(dtype, layout)) and (device, dtype) != ("mps", torch.float64)
    ]
    for label, workload, dtype, layout in tqdm(chosen, leave=False, disable=None):
        torch.manual_seed(0)
        problem = workload.make(device, dtype, layout, 1 if args.sweep else shrink)
        expected = reference(problem, dtype)
        row: report.Row = {"family": workload.family, "label": label}
        row["floor"] = floors(clock, problem, expected.output.numel() * dtype.itemsize)
        row |= {peer: times for peer, times in recorded.get(label, {}).items() if peer in PEERS}
        for name in args.contestants.split(","):
            if name == "cudnn":
                row[name] = cudnn.contest(clock, problem, expected.output)
            elif name == "onnxruntime":
                peer = importlib.import_module("millpond._bench.onnx_runtime")
                row[name] = peer.contest(clock, problem, expected.output)
            elif takes_part(name, workload.family, problem):
                row[name] = contest(clock, name, problem, expected)
        rows.append(row)
        tqdm.write(report.line(row))
        if args.json:
            pathlib.Path(args.json).write_text(json.dumps(rows))
    print(*report.summary(rows), sep="\n")
    if args.chart:
        report.chart(rows, title, args.chart)
    return int(not rows or not report.all_right(rows))

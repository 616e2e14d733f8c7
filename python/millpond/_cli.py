"""The `millpond` command."""

import argparse
import contextlib
import importlib
import importlib.util
import pathlib
import platform
import runpy
import sys
from collections.abc import Sequence

import millpond
from millpond import _core
from millpond._counts import FAMILIES

_CONTESTANTS = ("torch", "torch-det", "compiled", "sparse", "cudnn", "onnxruntime", "millpond", "enabled")


def _run(args: argparse.Namespace) -> int:
    sys.argv = [args.script, *args.arguments]
    sys.path.insert(0, str(pathlib.Path(args.script).resolve().parent))
    millpond.enable()
    replay = importlib.import_module("millpond._torch.replay").Replay() if args.compare else None
    try:
        with replay.recording() if replay else contextlib.nullcontext():
            runpy.run_path(args.script, run_name="__main__")
    finally:
        counts = millpond.stats()
        print(f"\n{'operator':36}{'served':>10}{'passed on':>12}", file=sys.stderr)
        for name in sorted(counts["served"] | counts["passed_on"]):
            print(f"{name:36}{counts['served'].get(name, 0):10}{counts['passed_on'].get(name, 0):12}", file=sys.stderr)
        if replay:
            print("", *replay.compare(), sep="\n", file=sys.stderr)
    return 0


def _check(args: argparse.Namespace) -> int:
    print(f"millpond {millpond.__version__}, {'with' if _core.built_with_cuda() else 'without'} CUDA kernels")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(f"CPU instruction set: {_core.instruction_set()}")
    if importlib.util.find_spec("torch") is not None:
        return int(importlib.import_module("millpond._torch.check").check_devices(FAMILIES, args.full))
    if importlib.util.find_spec("numpy") is not None:
        return int(importlib.import_module("millpond._check_numpy").check_cpu())
    print("neither torch nor NumPy is installed, so no device was tested")
    return 1


def _bench(args: argparse.Namespace) -> int:
    needed = ["torch", "torchvision", "tqdm", *["matplotlib"] * bool(args.chart), *["torch_geometric"] * args.steps]
    needed += ["onnx", "onnxruntime"] * ("onnxruntime" in args.contestants)
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    if missing:
        sys.exit(f"millpond bench needs {', '.join(missing)}: install millpond[bench]")
    if unknown := set(args.contestants.split(",")) - set(_CONTESTANTS):
        sys.exit(f"millpond bench: --contestants has {sorted(unknown)}, but must be from {', '.join(_CONTESTANTS)}")
    return int(importlib.import_module("millpond._bench.main").run(args))


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(prog="millpond", description="Fast, repeatable pooling, ROI and scatter operators.")
    commands = main.add_subparsers(required=True, metavar="command")
    run = commands.add_parser("run", help="run an unchanged script with millpond enabled, and count the calls served")
    run.add_argument("--compare", action="store_true", help="replay each distinct call on stock and on millpond")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    run.set_defaults(command=_run)
    check = commands.add_parser("check", help="print versions and test each device")
    check.add_argument("--full", action="store_true", help="also time a few layers, and on a Mac test every kernel")
    check.set_defaults(command=_check)
    bench = commands.add_parser("bench", help="time millpond beside its peers")
    bench.add_argument("--device", help="cpu, cuda or mps; by default a GPU if there is one")
    bench.add_argument("--contestants", default="torch,millpond,enabled", help=f"any of {','.join(_CONTESTANTS)}")
    bench.add_argument("--only", default="", metavar="REGEX", help="the rows whose family/name/dtype/layout matches")
    bench.add_argument("--sweep", action="store_true", help="random problems in place of well-known models' layers")
    bench.add_argument("--seed", type=int, default=0, help="which problems --sweep draws")
    bench.add_argument("--host", action="store_true", help="the host time of calls on tiny tensors")
    bench.add_argument("--steps", action="store_true", help="training steps of whole models, eager and compiled")
    bench.add_argument("--recorded", metavar="FILE", help="an earlier --json file, for the peers that are not run")
    bench.add_argument("--json", metavar="FILE")
    bench.add_argument("--chart", metavar="FILE", help="a .png or .svg of the speed-ups")
    bench.set_defaults(command=_bench)
    return main


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser().parse_args(arguments)
    return int(args.command(args))

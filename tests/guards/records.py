"""What the guards measure, each as {name: value}. Run as a program, this renews the committed records."""

import argparse
import importlib.metadata
import inspect
import json
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
from unittest import mock

import torch

import millpond
import millpond.torch_scatter
from millpond import _cli, _core
from millpond._bench.choices import dry_runs
from millpond._bench.workloads import WORKLOADS

ROOT = pathlib.Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("MILLPOND_BUILD", "build/dev")


def path_of(name):
    return pathlib.Path(__file__).with_name(f"{name}.json")


def committed(name):
    return json.loads(path_of(name).read_text())


def output_of(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, **options).stdout


def compiler(language):
    """Counts of registers and instructions only hold for the compiler that made them."""
    settings = max(BUILD.glob(f"CMakeFiles/*/CMake{language}Compiler.cmake"), key=os.path.getmtime).read_text()
    return " ".join(re.search(rf'CMAKE_{language}_COMPILER_{part} "(.*)"', settings)[1] for part in ("ID", "VERSION"))


def cuobjdump():
    beside_nvcc = shutil.which("cuobjdump")
    if beside_nvcc or not any(importlib.metadata.distributions(name="nvidia-cuda-cuobjdump")):
        return beside_nvcc
    return next(file.locate() for file in importlib.metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump")


def cuda_resources():
    """[registers, bytes of stack and local memory] of each tuned kernel for sm_90. Spills are part of the stack."""
    listing = output_of(cuobjdump(), "-res-usage", "-arch", "sm_90", BUILD / "libmillpond.a")
    usage = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", listing)
    names = output_of("c++filt", "-p", input="\n".join(row[0] for row in usage)).splitlines()
    return {
        re.sub(r"millpond::|\(anonymous namespace\)::", "", name): [int(registers), int(stack) + int(local)]
        for name, (_, registers, stack, local) in zip(names, usage, strict=True)
        if name.startswith("millpond::") and "portable_kernel" not in name
    }


def cpu_instructions():
    with tempfile.TemporaryDirectory() as folder:
        options = ["--toggle-collect=counted_call", "--dump-after=counted_call", f"--callgrind-out-file={folder}/calls"]
        program = BUILD / "tests" / "cpu_workloads"
        environment = os.environ | {"MILLPOND_ISA": "avx2", "MILLPOND_THREADS": "1", "LD_BIND_NOW": "1"}
        names = output_of("valgrind", "--tool=callgrind", *options, program, env=environment).splitlines()
        dumps = (pathlib.Path(folder, f"calls.{number + 1}").read_text() for number in range(len(names)))
        return {name: int(re.search(r"totals: (\d+)", dump)[1]) for name, dump in zip(names, dumps, strict=True)}


def _unfilled(shape, device, dtype, layout):
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
    return torch.empty(shape, dtype=dtype, memory_format=last if layout == "nhwc" else torch.contiguous_format)


def _no_destinations(rows, *_):
    return torch.empty(rows, dtype=torch.int64)


def chosen_kernels():
    """The kernels and the workspace of inference and of training. Neither depends on a value, so none is filled in."""
    chosen = {}
    _core.limit_instruction_set("avx2")
    try:
        with mock.patch.multiple("millpond._bench.workloads", features=_unfilled, destinations=_no_destinations):
            for device, shrink in (("cuda", 1), ("cpu", 16)):
                for workload in WORKLOADS:
                    for dtype, layout in workload.variants:
                        calls = dry_runs(device, workload.make("cpu", dtype, layout, shrink))
                        chosen[f"{device} {workload.label(dtype, layout)}"] = {
                            mode: [_summary(device, call) for call in each] for mode, each in calls.items()
                        }
    finally:
        _core.limit_instruction_set(os.environ.get("MILLPOND_ISA", ""))
    return chosen


def _summary(device, call):
    """On the CPU the workspace depends on the number of cores."""
    return " ".join(call.kernels + [f"{call.workspace_bytes / 2**20:.0f}MB"] * (device == "cuda"))


def _python_surface():
    for module in (millpond, millpond.torch_scatter, millpond.torch_scatter.composite, millpond.torch_scatter.utils):
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value) if inspect.isclass(value) else {}
            public = {f".{each}": member for each, member in members.items() if not each.startswith("_")}
            for suffix, member in {"": value, **public}.items():
                parameters = inspect.signature(member).parameters.values() if callable(member) else ()
                yield (
                    f"{module.__name__}.{name}{suffix}",
                    [
                        "*" * (each.kind == each.KEYWORD_ONLY) + str(each.replace(annotation=each.empty))
                        for each in parameters
                    ],
                )


def _cpp_surface():
    """The members of each struct, class and enum in order, and each other declaration by itself."""
    for header in sorted((ROOT / "include" / "millpond").glob("*.h")):
        code = re.sub(r"//.*|^#.*|namespace millpond \{|^\}  ", "", header.read_text(), flags=re.MULTILINE)
        types = r"^((?:struct|class|enum class) [^{]*)\{(.*?)\};\n(?=\n|\Z)"
        for head, body in re.findall(types, code, re.DOTALL | re.MULTILINE):
            members = re.split("," if head.startswith("enum") else ";", body.partition("private:")[0])
            yield f"{header.name}: {head.strip()}", [" ".join(each.split()) for each in members if each.strip()]
        for declaration in re.sub(types, "", code, flags=re.DOTALL | re.MULTILINE).split(";")[:-1]:
            yield f"{header.name}: {' '.join(declaration.split())}", []


def _command_surface():
    (commands,) = (action for action in _cli.parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"millpond {command} {flag}", [f"nargs={action.nargs}", f"default={action.default!r}"]


def surface():
    """Each public name with its parameters or members, to which a release may only append."""
    return dict((*_python_surface(), *_cpp_surface(), *_command_surface()))


def renew():
    records = {
        "cuda_resources": {"compiler": compiler("CUDA")} | dict(sorted(cuda_resources().items())),
        "cpu_instructions": {"compiler": compiler("CXX")} | cpu_instructions(),
        "chosen_kernels": chosen_kernels(),
        "surface": surface(),
    }
    for name, record in records.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        path_of(name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    renew()

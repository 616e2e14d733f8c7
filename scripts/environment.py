"""Prints the Python that `make` should use, after installing what a target needs and it lacks.

That is the active Python if it has torch, and otherwise one in .venv. With nothing missing, no network is needed.
"""

import importlib.util
import pathlib
import shutil
import subprocess
import sys
import venv

ROOT = pathlib.Path(__file__).resolve().parents[1]
# Module name to requirement.
BUILD = {
    "torch": "torch>=2.10",
    "torchvision": "torchvision",
    "numpy": "numpy",
    "nanobind": "nanobind>=2.4",
    "tqdm": "tqdm",
}
NEEDS = {
    "build": BUILD,
    "bench": BUILD | {"matplotlib": "matplotlib", "onnx": "onnx", "onnxruntime": "onnxruntime"},
    "test": BUILD
    | {
        "pytest": "pytest",
        "xdist": "pytest-xdist",
        "onnx": "onnx",
        "onnxruntime": "onnxruntime",
        "matplotlib": "matplotlib",
    },
    "full": {
        "timm": "timm",
        "skimage": "scikit-image",
        "torch_geometric": "torch-geometric",
        "jax": "jax",
        "build": "build",
    },
    "lint": BUILD | {"ruff": "ruff", "mypy": "mypy", "matplotlib": "matplotlib"},
}
PROGRAMS = {"cmake": "cmake>=3.24", "ninja": "ninja"}


def main(target: str) -> None:
    own = ROOT / ".venv"
    if importlib.util.find_spec("torch") is None and pathlib.Path(sys.prefix) != own:
        if not (own / "bin" / "python").exists():
            venv.create(own, with_pip=True)
        sys.exit(subprocess.run([own / "bin" / "python", __file__, target], check=False).returncode)
    missing = [requirement for module, requirement in NEEDS[target].items() if not is_installed(module)]
    missing += [
        requirement for name, requirement in PROGRAMS.items() if not shutil.which(name) and not is_installed(name)
    ]
    if missing:
        subprocess.run([sys.executable, "-m", "pip", "install", *missing], stdout=sys.stderr, check=True)
    print(sys.executable)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


if __name__ == "__main__":
    main(sys.argv[1])

"""Prints the Python that `make` should use, after installing what a target needs and it lacks.

That is the active Python if it has all of that, and otherwise one in .venv: no other environment is ever changed. With
nothing missing, no network is needed.
"""

import importlib.util
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import venv

OWN = pathlib.Path(__file__).resolve().parents[1] / ".venv"
# Module name to requirement.
BUILD = {
    "torch": "torch>=2.10",
    "torchvision": "torchvision",
    "numpy": "numpy",
    "nanobind": "nanobind>=2.4",
    "tqdm": "tqdm",
    "torch_geometric": "torch-geometric",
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
        "jax": "jax",
        "onnxscript": "onnxscript",
        "build": "build",
        "ziglang": "ziglang",
    },
    "lint": BUILD | {"ruff": "ruff", "mypy": "mypy", "matplotlib": "matplotlib"},
}
PROGRAMS = {"cmake": "cmake>=3.24", "ninja": "ninja"}


def main(target: str) -> None:
    missing = [requirement for module, requirement in NEEDS[target].items() if not is_installed(module)]
    missing += [
        requirement for name, requirement in PROGRAMS.items() if not shutil.which(name) and not is_installed(name)
    ]
    if missing and pathlib.Path(sys.prefix) != OWN:
        if not (OWN / "bin" / "python").exists():
            create_own()
        sys.exit(subprocess.run([OWN / "bin" / "python", __file__, target], check=False).returncode)
    if missing:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--no-compile", *missing], stdout=sys.stderr, check=True
        )
    print(sys.executable)


def create_own() -> None:
    """It sees the active environment's packages if torch is among them, so that the user's own torch is used."""
    venv.create(OWN, with_pip=True)
    if is_installed("torch"):
        packages = sysconfig.get_path("purelib", vars={"base": str(OWN)})
        theirs = [folder for folder in sys.path if pathlib.Path(folder).name in ("site-packages", "dist-packages")]
        pathlib.Path(packages, "active-environment.pth").write_text("\n".join(theirs))


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


if __name__ == "__main__":
    main(sys.argv[1])

import contextlib
import dataclasses
import importlib.util
import os
import shutil

import pytest
import simulator
import torch
from calls import stock_api
from support import FLOATS, INSTRUCTION_SETS

import millpond
from millpond import _core
from millpond._bench.models import import_geometric
from millpond._torch import adapter, definitions

# How many problems each property test draws, as a multiple of its own count.
EFFORT = float(os.environ.get("MILLPOND_TEST_EFFORT", "1"))

# In this mode PyTorch fills new tensors, and so our outputs and workspace, with NaN or the largest integer.
torch.use_deterministic_algorithms(bool(os.environ.get("MILLPOND_TEST_POISON")), warn_only=True)


def skip_without_cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if not _core.built_with_cuda():
        pytest.skip("built without nvcc")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        skip_without_cuda()
    yield request.param
    millpond.check_errors()


@pytest.fixture
def cuda():
    skip_without_cuda()
    return "cuda"


def pytest_itemcollected(item):
    """So that `-k cuda` selects the tests that name it only as a fixture."""
    if "cuda" in item.fixturenames:
        item.extra_keyword_matches.add("cuda")


@pytest.fixture
def seeds():
    return lambda count: range(max(int(count * EFFORT), 12))


@pytest.fixture(autouse=True)
def _clean_start():
    torch.manual_seed(0)
    yield
    millpond.disable()


@dataclasses.dataclass
class Target:
    name: str
    device: str
    floats: tuple


@contextlib.contextmanager
def instruction_set(name):
    _core.limit_instruction_set(name)
    try:
        if _core.instruction_set() != name:
            pytest.skip(f"this processor lacks {name}")
        yield
    finally:
        _core.limit_instruction_set(os.environ.get("MILLPOND_ISA", ""))


@pytest.fixture(params=["cpu", "cuda", "metal"])
def target(request):
    """A back end. Unlike `device`, this includes Metal: the GPU on a Mac, or else a simulator over CPU tensors.

    A test may also name one of the CPU's instruction sets.
    """
    if request.param == "cuda":
        skip_without_cuda()
    if request.param in INSTRUCTION_SETS:
        with instruction_set(request.param):
            yield Target("cpu", "cpu", FLOATS)
    elif request.param != "metal":
        yield Target(request.param, request.param, FLOATS)
        millpond.check_errors()
    elif torch.backends.mps.is_available():
        yield Target("metal", "mps", FLOATS[:3])
        millpond.check_errors()
    else:
        with simulator.simulating():
            yield Target("metal", "cpu", FLOATS[:3])
            millpond.check_errors()


@pytest.fixture(params=["millpond", "enabled"])
def api(request):
    """The millpond functions, or the stock ones under enable()."""
    if request.param == "enabled":
        millpond.enable()
    return millpond if request.param == "millpond" else stock_api()


@pytest.fixture
def geometric():
    if importlib.util.find_spec("torch_geometric") is None:
        pytest.skip("PyTorch Geometric is not installed")
    return import_geometric()


def skip_without_adapter():
    if adapter.current is None:
        pytest.skip(f"there is no adapter, as {adapter.absence}")


@pytest.fixture(scope="session", autouse=True)
def _adapter_from_the_start():
    """So that no test depends on whether an earlier one built it. MILLPOND_ADAPTER=0 runs them all without."""
    definitions.define_all_with_adapter()
    if shutil.which(os.environ.get("CXX", "c++")) and os.environ.get("MILLPOND_ADAPTER") != "0":
        assert adapter.current is not None, adapter.absence


@pytest.fixture
def native():
    skip_without_adapter()


@pytest.fixture(params=["adapter", "general"])
def path(request):
    if request.param == "adapter":
        skip_without_adapter()
    with adapter.standing_aside() if request.param == "general" else contextlib.nullcontext():
        yield request.param

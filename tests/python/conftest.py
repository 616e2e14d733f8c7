import dataclasses
import os

import pytest
import torch
from support import FLOATS

import millpond
from millpond import _core

# How many problems each property test draws, as a multiple of its own count.
EFFORT = float(os.environ.get("MILLPOND_TEST_EFFORT", "1"))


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


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    """A back end. Unlike `device`, this includes Metal, which on Linux is a simulator over CPU tensors."""
    if request.param == "cuda":
        skip_without_cuda()
    yield Target(request.param, request.param, FLOATS)
    millpond.check_errors()

"""Bad input gets stock's exception type and a message that names the cause."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from calls import STOCK

import millpond

X, INDEX = torch.ones(1, 2, 4, 4), torch.tensor([0, 1])
BOX = torch.tensor([[0.0, 0, 0, 2, 2]])
REFUSED = {
    r"max_pool2d: padding\[0\] is 2, but must be at most 1": lambda api: api.max_pool2d(X, 3, 1, 2),
    r"avg_pool2d: stride\[1\] is 0, but must be from 1": lambda api: api.avg_pool2d(X, 2, (1, 0)),
    r"max_pool2d: the output would be empty: kernel_size\[0\] = 5": lambda api: api.max_pool2d(X, 5),
    r"max_pool2d: input has shape \[4, 4\], but must have 3 axes": lambda api: api.max_pool2d(X[0, 0], 2),
    "avg_pool2d: input has dtype int32": lambda api: api.avg_pool2d(X.int(), 2),
    "avg_pool2d: divisor_override is 0": lambda api: api.avg_pool2d(X, 2, divisor_override=0),
    "max_unpool2d: index 99 at position 0 is out of bounds": lambda api: api.max_unpool2d(X, X.long() * 99, 2),
    "roi_align: boxes has dtype float64": lambda api: api.roi_align(X, BOX.double(), 2),
    "ps_roi_pool: input has 2 channels": lambda api: api.ps_roi_pool(X, BOX, 2),
    "scatter_add: dim is 4, but must be from -4 to 3": lambda api: api.scatter_add(X, 4, X.long(), X),
    "scatter_add: src has dtype float64, but must be float32": lambda api: api.scatter_add(X, 1, X.long(), X.double()),
    "scatter_add: index has dtype float32": lambda api: api.scatter_add(X, 1, X, X),
    "scatter_reduce: reduce is 'median'": lambda api: api.scatter_reduce(X, 1, X.long(), X, "median"),
    r"index_add: source has shape \[1, 2, 4, 4\], but must": lambda api: api.index_add(X, 2, INDEX, X),
    "index_add: index 2 at position 1 is out of bounds": lambda api: api.index_add(X, 1, INDEX + 1, X),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(path, api, message):
    with millpond.enable(only=()), pytest.raises((RuntimeError, IndexError)) as stock:
        REFUSED[message](STOCK)
    with pytest.raises(stock.type, match=message):
        REFUSED[message](api)


def test_stated_limits():
    with pytest.raises(RuntimeError, match=r"adaptive_avg_pool2d: output_size\[0\] is -1, but must be from 0"):
        millpond.adaptive_avg_pool2d(X, -1)
    with pytest.raises(RuntimeError, match="sampling_ratio is 257, but must be at most 256"):
        millpond.roi_align(X, BOX, 2, sampling_ratio=257)
    with pytest.raises(RuntimeError, match="self has 17 axes, but may have at most 16"):
        millpond.index_add(torch.ones([1] * 17), 0, INDEX[:1], torch.ones([1] * 17))
    with pytest.raises(TypeError, match=r"kernel_size is \(2.5,\)"):
        millpond.max_pool2d(X, 2.5)


def test_tensors_on_two_devices(cuda, api):
    with pytest.raises(RuntimeError, match="index is on cpu and self is on cuda:0"):
        api.index_add(X.to(cuda), 1, INDEX, X.to(cuda))


def test_a_gpu_skips_a_bad_index_and_the_next_call_raises(cuda, api):
    src = torch.ones(2, 3, device=cuda, requires_grad=True)
    y = api.index_add(torch.zeros(2, 3, device=cuda), 0, torch.tensor([1, 5], device=cuda), src)
    assert y.tolist() == [[0] * 3, [1] * 3]
    with pytest.raises(IndexError, match="index_add: index 5 at position 1 is out of bounds"):
        api.max_pool2d(X.to(cuda), 2)
    assert torch.autograd.grad(y.sum(), src)[0].tolist() == [[1] * 3, [0] * 3]
    with pytest.raises(IndexError, match="index 5"):
        millpond.check_errors()
    assert api.max_pool2d(X.to(cuda), 2).sum() == 8


BAD_CALL = "millpond.index_add(x, 0, index, x)"


@pytest.mark.parametrize(
    ("code", "environment", "message"),
    [
        (BAD_CALL, {}, "millpond: index_add: index 9"),
        (f"{BAD_CALL}; os._exit(0)", {"MILLPOND_SYNC": "1"}, "IndexOutOfRange: index_add: index 9"),
        (
            f"g = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(g): {BAD_CALL}\ng.replay(); torch.cuda.synchronize()",
            {},
            "CUDA error",
        ),
    ],
    ids=["at_exit", "synchronous", "in_a_graph"],
)
def test_a_bad_index_never_stays_silent(cuda, code, environment, message):
    head = "import os, torch, millpond\nx = torch.ones(1).cuda(); index = torch.tensor([9]).cuda()\n"
    result = subprocess.run(
        [sys.executable, "-c", head + code], env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert message in result.stderr


FLAGS = {
    "aligned": lambda value: millpond.roi_align(X.cumsum(3), BOX, 1, 1.0, 0, value),
    "clockwise": lambda value: millpond.roi_align_rotated(
        X.cumsum(3), torch.tensor([[0, 2, 2, 2, 2, 0.5]]), 2, clockwise=value
    ),
    "ceil_mode": lambda value: millpond.max_pool2d(X, 3, ceil_mode=value),
    "return_indices": lambda value: torch.tensor(len(millpond.adaptive_max_pool2d(X, 1, value))),
    "count_include_pad": lambda value: millpond.avg_pool2d(X, 3, 1, 1, count_include_pad=value),
    "include_self": lambda value: millpond.index_reduce(X * 2, 1, INDEX, X, "mean", include_self=value),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_refuses_a_string_and_takes_any_other_truth(name):
    with pytest.raises(TypeError, match=f"{name} is 'max', but must be True or False"):
        FLAGS[name]("max")
    off, on = (FLAGS[name](value).tolist() for value in (False, True))
    assert off != on
    assert [FLAGS[name](value).tolist() for value in (0, None, np.False_, 1, np.True_)] == [off, off, off, on, on]

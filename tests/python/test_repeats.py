"""The same bits whatever else the machine is doing, on problems large enough to be shared out."""

import hashlib
import os
import subprocess
import sys

import pytest
import torch
from calls import CALLS

import millpond


def problems(device):
    """Each operator's (function, input), with crowds of boxes and of rows in each regime."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device)

    image = noise(2, 36, 47, 52)
    for call in CALLS.values():
        yield (lambda x, call=call: call(millpond, x)), image
    corners = noise(600, 2).abs() * 12
    boxes = torch.cat([(corners[:, :1] > 8).float(), corners, corners + noise(600, 2).abs() * 20], 1)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = image.contiguous(memory_format=layout)
        yield (lambda x: millpond.max_pool2d(x, 7, 1, 3)), x
        yield (lambda x: millpond.adaptive_avg_pool2d(x, 1)), x
        for operator in (millpond.roi_align, millpond.roi_pool, millpond.ps_roi_align, millpond.ps_roi_pool):
            yield (lambda x, operator=operator: operator(x, boxes, 3)), x
    for rows, width, slots in ((200000, 1, 1), (200000, 1, 9000), (20000, 3, 500000), (20000, 200, 900), (900, 64, 99)):
        index = (noise(rows, 1).sigmoid() ** 3 * slots).long().expand(rows, width)
        for reduce in ("sum", "amax"):
            arguments = noise(slots, width), 0, index
            yield (lambda x, given=arguments, how=reduce: millpond.scatter_reduce(*given, x, how)), noise(rows, width)


def output_and_gradient(function, x):
    leaf = x.detach().requires_grad_()
    y = function(leaf)
    return torch.cat([y.detach().flatten(), torch.autograd.grad(y, leaf, y.detach())[0].flatten()]).view(torch.int32)


def digest():
    return hashlib.sha256(
        b"".join(output_and_gradient(*each).numpy().tobytes() for each in problems("cpu"))
    ).hexdigest()


def run_with_eight_workers(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MILLPOND_THREADS": "8"}
    command = [sys.executable, "-c", f"import os, signal, torch, millpond, test_repeats\n{script}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_any_number_of_threads_gives_the_same_bits():
    script = "for threads in (1, 2, 3, 8): torch.set_num_threads(threads); print(test_repeats.digest())"
    assert run_with_eight_workers(script) == [digest()] * 4


def test_a_child_forked_after_the_threads_ran_can_call_us():
    """On PyTorch's threads and on our own. The alarm ends a child that waits for threads that it does not have."""
    script = """
torch.set_num_threads(2)
x = torch.ones(4, 64, 99, 99)
totals = lambda: print(*(millpond.avg_pool2d(each, 3).__array__().sum() for each in (x, x.numpy())), flush=True)
totals()
if os.fork() == 0:
    signal.alarm(60)
    totals()
    os._exit(0)
os.wait()"""
    assert run_with_eight_workers(script) == [str(4.0 * 64 * 33 * 33)] * 4


@pytest.mark.parametrize("part", range(4))
def test_a_hundred_runs_beside_a_busy_stream(cuda, part):
    busy, load = torch.cuda.Stream(), torch.randn(2048, 2048, device=cuda)
    for function, x in list(problems(cuda))[part::4]:
        first, differences = output_and_gradient(function, x), 0
        for _ in range(100):
            with torch.cuda.stream(busy):
                load @ load
            differences = differences + (output_and_gradient(function, x) != first).sum()
        assert differences == 0

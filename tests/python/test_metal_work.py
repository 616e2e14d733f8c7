"""Metal's work, counted in the simulator and in dry runs: in all, in its longest thread, and in launches."""

import sys

import pytest
import torch
from simulator import Simulator, unguarded

import millpond
from millpond._bench import workloads
from millpond._bench.choices import dry_runs
from millpond._bench.workloads import Problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator is built for Linux")


def train(function, *shape):
    output = function(torch.rand(shape, requires_grad=True))
    output.backward(torch.ones_like(output))


def many_boxes(scale):
    corners = torch.rand(100 * scale, 2) * 56
    train(lambda x: millpond.roi_align(x, [torch.cat([corners, corners + 6], 1)], 3, sampling_ratio=2), 1, 2, 64, 64)


def many_rows(scale):
    index = (torch.rand(20000 * scale) ** 4 * 500).long()
    train(lambda src: millpond.index_add(torch.zeros(500), 0, index, src), len(index))


@pytest.mark.parametrize(("step", "limit"), [(many_boxes, 15), (many_rows, 20)], ids=["boxes", "rows"])
def test_work_grows_almost_linearly(step, limit):
    simulator, work = Simulator(counts_work=True), []
    with unguarded(simulator):
        for scale in (1, 10):
            before = simulator.work()
            step(scale)
            work.append(simulator.work() - before)
    assert 5 < work[1] / work[0] <= limit


SIDE = 1024
TERMS = SIDE * SIDE
FRAME = torch.tensor([[0, 0, 0, SIDE, SIDE]], dtype=torch.float32)
ZEROS = torch.zeros(TERMS, dtype=torch.int64)


def hub():
    return millpond.Edges(ZEROS, ZEROS, 1)


# In each, a million terms meet in one element.
LONG_REDUCTIONS = {
    "max": (lambda x: millpond.max_pool2d(x, SIDE), 1, 3, SIDE, SIDE),
    "average": (lambda x: millpond.adaptive_avg_pool2d(x, 1), 1, 4, SIDE, SIDE),
    "lp": (lambda x: millpond.lp_pool1d(x, 2, TERMS), 1, 1, TERMS),
    "average_upwards": (lambda x: millpond.adaptive_avg_pool2d(x, SIDE), 1, 1, 1, 1),
    "max_upwards": (lambda x: millpond.adaptive_max_pool2d(x, SIDE), 1, 1, 1, 1),
    "roi_align": (lambda x: millpond.roi_align(x, FRAME, 1), 1, 1, SIDE, SIDE),
    "roi_pool": (lambda x: millpond.roi_pool(x, FRAME, 1), 1, 1, SIDE, SIDE),
    "ps_roi_pool": (lambda x: millpond.ps_roi_pool(x, FRAME, 1), 1, 1, SIDE, SIDE),
    "rotated": (
        lambda x: millpond.roi_align_rotated(x, torch.tensor([[0, 512, 512, 999, 999, 0.3]]), 1),
        1,
        1,
        SIDE,
        SIDE,
    ),
    "padded_boxes": (lambda x: millpond.roi_align(x, torch.zeros(TERMS // 64, 5), 8), 1, 1, 4, 4),
    "one_fine_box": (lambda x: millpond.roi_align(x, torch.zeros(1, 5), SIDE), 1, 1, 4, 4),
    "one_slot": (lambda src: millpond.index_add(torch.zeros(1), 0, ZEROS, src), TERMS),
    "one_node": (lambda x: millpond.aggregate(x, hub()), 1, 1),
    "one_edge": (lambda x: millpond.edge_dot(x, x, millpond.Edges(ZEROS[:1], ZEROS[:1], 1)), 1, TERMS),
}


@pytest.mark.parametrize("case", LONG_REDUCTIONS.values(), ids=LONG_REDUCTIONS)
def test_no_thread_takes_a_long_reduction_alone(case):
    """One that did would run several basic blocks for each term."""
    simulator = Simulator(counts_work=True)
    with unguarded(simulator):
        train(*case)
    assert simulator.work() > 4 * TERMS and simulator.longest_work() < TERMS / 4


def unpooling(api, x):
    return api.max_unpool2d(x, torch.zeros(x.shape, dtype=torch.int64), 2)


def made(workload):
    return lambda: workload.make("cpu", torch.float32, "nchw", 1)


# For a million entries or a thousand boxes.
LAUNCH_LIMITS = {
    "max": (made(workloads.pool("", "max_pool2d", (4, 16, 128, 128), 3, 2)), 3),
    "global": (made(workloads.pool("", "adaptive_avg_pool2d", (1, 1, 1024, 1024), 1)), 3),
    "lp": (made(workloads.pool("", "lp_pool2d", (1, 1, 1024, 1024), 2, 1024)), 3),
    "unpool": (lambda: Problem(unpooling, [torch.zeros(4, 16, 128, 128)]), 3),
    "roi_align": (made(workloads.roi("", "roi_align", (4, 8, 100, 168), 8, 250, (56, 224), 14)), 5),
    "roi_pool": (made(workloads.roi("", "roi_pool", (1, 8, 38, 63), 16, 1000, (32, 512), 7)), 5),
    "pyramid": (made(workloads.pyramid("", 2, 500, 7, channels=8)), 5),
    **{
        f"{reduce}_into_{slots}": (made(workloads.scatter("", reduce, 10**6, 2, slots, "skewed")), 12)
        for reduce in ("sum", "mean", "amax")
        for slots in (100, 10**5, 4 * 10**6)
    },
}


@pytest.mark.parametrize(("make", "limit"), LAUNCH_LIMITS.values(), ids=LAUNCH_LIMITS)
def test_a_pass_takes_few_launches(make, limit):
    calls = dry_runs("mps", make())
    forward, backward = calls["train"][: len(calls["infer"])], calls["train"][len(calls["infer"]) :]
    launches = [sum(call.launches for call in each) for each in (calls["infer"], forward, backward)]
    assert min(launches) > 0 and max(launches) <= limit

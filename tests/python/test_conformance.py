"""The conformance cases, through the millpond functions and through stock's under enable()."""

import inspect

import pytest
import torch
from calls import stock_api
from conformance import (
    autograd_cases,
    graph_cases,
    large_cases,
    layers,
    parity_cases,
    pool_cases,
    repeat_cases,
    roi_cases,
    scatter_cases,
)

import millpond

MODULES = (pool_cases, roi_cases, scatter_cases, repeat_cases)
CASES = [case for module in MODULES for name, case in vars(module).items() if name.startswith("case_")]
LARGE = [case for name, case in vars(large_cases).items() if name.startswith("large_")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__.removeprefix("case_"))
def test_case(target, api, case):
    passed_on = millpond.stats()["passed_on"]
    case(api, target.device)
    assert millpond.stats()["passed_on"] == passed_on


@pytest.mark.slow
@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.__name__)
def test_more_than_2_to_the_31_elements(device, api, case):
    case(api, device)


MODE_MODULES = (graph_cases, autograd_cases, parity_cases)
MODE_CASES = [case for module in MODE_MODULES for name, case in vars(module).items() if name.startswith("case_")]
NEED_STOCK_OPERATORS = ("case_aot_export", "case_onnx_export", "case_dtensor")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("case", MODE_CASES, ids=lambda case: case.__name__.removeprefix("case_"))
def test_mode_case(device, path, api, case):
    if api is millpond and case.__name__.startswith(NEED_STOCK_OPERATORS):
        pytest.skip("the millpond functions are operators of their own, which only enable() hides")
    torch.compiler.reset()
    case(api, device)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "case", [case for case in MODE_CASES if "compiled" in inspect.getsource(case)], ids=lambda case: case.__name__
)
def test_mode_case_on_inductor(device, case, monkeypatch):
    if case is graph_cases.case_compile_adaptive_pools_with_dynamic_shapes:
        pytest.skip("Inductor cannot compile this on stock either")
    monkeypatch.setattr(layers, "BACKEND", "inductor")
    torch.compiler.reset()
    millpond.enable()
    case(stock_api(), device)

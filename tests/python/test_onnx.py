"""The ONNX standard's node tests for pooling, RoiAlign and ScatterElements, read from the onnx package."""

import math
import pathlib
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests

import millpond


def window(attributes, rank):
    pads, automatic = attributes.get("pads", [0] * 2 * rank), attributes.get("auto_pad", b"").startswith(b"SAME")
    return {
        "kernel_size": attributes["kernel_shape"],
        "stride": attributes.get("strides", 1),
        "padding": "same" if automatic else list(zip(pads[:rank], pads[rank:], strict=True)),
        "dilation": attributes.get("dilations", 1),
        "ceil_mode": bool(attributes.get("ceil_mode")),
    }


def pool(kind, attributes, x, *leading, **options):
    """SAME_LOWER puts the odd element of padding first, which is "same" seen in a mirror."""
    axes = tuple(range(2, x.ndim)) if attributes.get("auto_pad") == b"SAME_LOWER" else ()
    result = getattr(millpond, f"{kind}_pool{x.ndim - 2}d")(
        x.flip(axes), *leading, **window(attributes, x.ndim - 2), **options
    )
    return result.flip(axes) if axes else result


def plane_starts(x, plane):
    """ONNX counts indices through the whole tensor, PyTorch within one channel."""
    return torch.arange(x.shape[0] * x.shape[1], device=x.device).view(*x.shape[:2], *[1] * (x.ndim - 2)) * plane


def max_pool(attributes, x):
    if attributes["outputs"] == 1:
        return [pool("max", attributes, x)]
    values, indices = pool("max", attributes, x, return_indices=True)
    sizes = x.shape[2:]
    if attributes.get("storage_order"):
        indices = sum(at * math.prod(sizes[:axis]) for axis, at in enumerate(torch.unravel_index(indices, sizes)))
    return [values, indices + plane_starts(x, sizes.numel())]


def average_pool(attributes, x):
    """From onnx 1.24, the one dilated case with both flags counts ceil_mode's overhang as padding; no other does."""
    counts_padding = bool(attributes.get("count_include_pad"))
    is_recent = tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 24)
    if (
        is_recent
        and counts_padding
        and attributes.get("ceil_mode")
        and "dilations" in attributes
        and "pads" not in attributes
    ):
        axes = zip(x.shape[2:], attributes["kernel_shape"], attributes["dilations"], attributes["strides"], strict=True)
        attributes["pads"] = [0] * (x.ndim - 2) + [((k - 1) * d + 1 - n) % s for n, k, d, s in axes]
    return [pool("avg", attributes, x, count_include_pad=counts_padding)]


def max_unpool(attributes, x, indices, output_shape=None):
    """Before onnx 1.24 the case's indices address the default output shape, even when another is asked for."""
    if x.ndim > 5:
        pytest.skip("more than three pooled axes are not offered")
    kernel, stride = attributes["kernel_shape"], attributes["strides"]
    default = [(n - 1) * s + k for n, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
    sizes = default if output_shape is None else output_shape[2:].tolist()
    addressed = default if indices.max() < x.shape[:2].numel() * math.prod(default) else sizes
    places = torch.unravel_index(indices - plane_starts(x, math.prod(addressed)), addressed)
    indices = sum(at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(places))
    return [getattr(millpond, f"max_unpool{len(kernel)}d")(x, indices, kernel, stride, 0, sizes)]


def roi_align(attributes, x, boxes, images):
    if attributes.get("mode") == b"max":
        pytest.skip("ONNX's max mode, the largest weighted corner, is not offered")
    size = attributes.get("output_height", 1), attributes.get("output_width", 1)
    aligned = attributes.get("coordinate_transformation_mode", b"half_pixel") == b"half_pixel"
    rows = torch.cat([images[:, None].to(boxes), boxes], 1)
    return [
        millpond.roi_align(
            x, rows, size, attributes.get("spatial_scale", 1.0), attributes.get("sampling_ratio", 0), aligned
        )
    ]


def scatter_elements(attributes, x, index, updates):
    """Without a reduction the indices are unique, so a sum that leaves out the old value is an assignment."""
    axis, reduction = attributes.get("axis", 0), attributes.get("reduction", b"none").decode()
    reduce = {"none": "sum", "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}[reduction]
    return [millpond.scatter_reduce(x, axis, index % x.shape[axis], updates, reduce, include_self=reduction != "none")]


OPERATORS = {
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "LpPool": lambda given, x: [pool("lp", given, x.abs(), given.get("p", 2))],  # ONNX takes magnitudes first.
    "GlobalMaxPool": lambda given, x: [getattr(millpond, f"adaptive_max_pool{x.ndim - 2}d")(x, 1)],
    "GlobalAveragePool": lambda given, x: [getattr(millpond, f"adaptive_avg_pool{x.ndim - 2}d")(x, 1)],
    "MaxUnpool": max_unpool,
    "RoiAlign": roi_align,
    "ScatterElements": scatter_elements,
}


def load_cases():
    """Some releases of the package store their cases, and some generate them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [
            case for case in load_model_tests(kind="node") if re.search("pool|roialign|scatter_elements", case.name)
        ]
    for case in sorted(cases, key=lambda case: case.name):
        if case.model_dir:
            folder = pathlib.Path(case.model_dir)
            model = onnx.load(folder / "model.onnx")
            files = [sorted(folder.glob(f"test_data_set_0/{side}_*.pb")) for side in ("input", "output")]
            data = [[onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in side] for side in files]
        else:
            model, data = case.model, case.data_sets[0]
        if len(model.graph.node) == 1 and model.graph.node[0].op_type in OPERATORS:
            yield pytest.param(case, model.graph.node[0], *data, id=case.name)


CASES = list(load_cases())


def test_every_operator_has_cases():
    assert {case.values[1].op_type for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize(("case", "node", "inputs", "outputs"), CASES)
def test_node(device, case, node, inputs, outputs):
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} | {
        "outputs": len(outputs)
    }
    results = OPERATORS[node.op_type](attributes, *(torch.tensor(each, device=device) for each in inputs))
    for result, expected in zip(results, outputs, strict=True):
        np.testing.assert_allclose(result.cpu().numpy(), expected, rtol=case.rtol, atol=case.atol, strict=True)

"""ONNX Runtime as a peer on the CPU, for inference: its MaxPool, AveragePool and RoiAlign on contiguous float32."""

from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from millpond._bench.clock import Clock
from millpond._bench.workloads import Problem
from millpond._windows import per_axis


def _pooling_node(rank: int, name: str, args: Any, options: dict[str, Any]) -> Any:
    kernel, stride, padding = (list(per_axis(each, rank)) for each in (*args, *(args[0], args[0], 0)[len(args) :]))
    attributes = {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}
    attributes["dilations"] = list(per_axis(options.get("dilation", 1), rank))
    flags = {"ceil_mode": int(options.get("ceil_mode", False))}
    if name.startswith("avg"):
        flags["count_include_pad"] = int(options.get("count_include_pad", True))
    all_of_them: dict[str, Any] = attributes | flags
    return onnx.helper.make_node("MaxPool" if name.startswith("max") else "AveragePool", ["x"], ["y"], **all_of_them)


def _roi_node(size: int, scale: float, options: dict[str, Any]) -> Any:
    return onnx.helper.make_node(
        "RoiAlign",
        ["x", "corners", "images"],
        ["y"],
        output_height=size,
        output_width=size,
        spatial_scale=scale,
        sampling_ratio=options["sampling_ratio"],
        coordinate_transformation_mode="half_pixel" if options.get("aligned") else "output_half_pixel",
    )


def _session(node: Any, feeds: dict[str, Any]) -> Any:
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = onnx.helper.make_graph([node], "peer", inputs, [output])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def contest(clock: Clock, problem: Problem, expected: Tensor) -> dict[str, Any]:
    x = problem.inputs[0]
    if not x.is_cpu or x.dtype != torch.float32 or not x.is_contiguous():
        return {"refused": "not contiguous float32 on the CPU"}
    feeds = {"x": x.numpy()}
    if problem.pooling is not None and problem.pooling[0].startswith(("max", "avg")):
        node = _pooling_node(x.ndim - 2, *problem.pooling)
    elif problem.roi_align is not None:
        boxes, size, scale, options = problem.roi_align
        node = _roi_node(size, scale, options)
        feeds |= {"corners": boxes[:, 1:].contiguous().numpy(), "images": boxes[:, 0].long().numpy()}
    else:
        return {"refused": "no such operator"}
    session = _session(node, feeds)
    y = torch.from_numpy(session.run(None, feeds)[0])
    wrong = y.shape != expected.shape or not torch.allclose(y, expected, rtol=1e-3, atol=1e-3)
    return {"infer": clock.median(lambda: session.run(None, feeds)), "wrong": wrong}

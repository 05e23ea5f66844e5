"""ONNX Runtime and OpenVINO as baselines: the same weights and threads, and native nodes."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqext._cli.workload import Call, Workload

Feeds = dict[str, np.ndarray]
Engine = Callable[[Feeds], list[np.ndarray]]  # returns y, then the final states

GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}  # ONNX's, among torch's gates


def _states(workload: Workload) -> list[str]:
    """The names of the carried states; a whole sequence starts from zeros and needs none."""
    if not (workload.is_cell or workload.feed == "stepwise"):
        return []
    kinds = "hc" if workload.module.startswith("LSTM") else "h"
    return [f"{cell_type}{layer}" for layer in range(workload.layers) for cell_type in kinds]


def onnx_model(workload: Workload, module: nn.Module) -> bytes:
    """One recurrent node per layer, with static shapes, which is what the engines run fastest."""
    from onnx import TensorProto, helper, numpy_helper

    cell_type, hidden = workload.module.removesuffix("Cell"), workload.hidden
    directions, states = 1 + workload.bidirectional, _states(workload)
    steps, rows = 1 if states else workload.steps, workload.batch

    def stacked(name: str, layer: int) -> Tensor:
        ends = [""] if workload.is_cell else [f"_l{layer}", f"_l{layer}_reverse"][:directions]
        gates = [getattr(module, name + end).detach().split(hidden) for end in ends]
        return torch.stack([torch.cat([each[i] for i in GATE_ORDER[cell_type]]) for each in gates])

    def value(name: str, *shape: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    constants = {"shape": torch.tensor([steps, rows, directions * hidden])}
    inputs = [value("x0", steps, rows, workload.input)]
    inputs += [value(name, directions, rows, hidden) for name in states]
    outputs = [value(f"x{workload.layers}", steps, rows, directions * hidden)]
    lengths = "lengths" if workload.feed == "packed" else ""
    if lengths:
        inputs.append(helper.make_tensor_value_info(lengths, TensorProto.INT32, [rows]))
    nodes = []
    for i in range(workload.layers):
        constants[f"w{i}"], constants[f"r{i}"] = stacked("weight_ih", i), stacked("weight_hh", i)
        constants[f"b{i}"] = torch.cat([stacked("bias_ih", i), stacked("bias_hh", i)], 1)
        own = [f"h{i}", f"c{i}"][: 1 + (cell_type == "LSTM")]
        finals = [f"{name}_n" for name in own]
        outputs += [value(name, directions, rows, hidden) for name in finals]
        nodes.append(
            helper.make_node(
                cell_type,
                [f"x{i}", f"w{i}", f"r{i}", f"b{i}", lengths, *(own if states else [])],
                [f"y{i}", *finals],
                hidden_size=hidden,
                direction="bidirectional" if directions == 2 else "forward",
                **({"linear_before_reset": 1} if cell_type == "GRU" else {}),
            )
        )
        if directions == 2:
            nodes.append(helper.make_node("Transpose", [f"y{i}"], [f"t{i}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "shape"], [f"x{i + 1}"]))
    weights = [numpy_helper.from_array(x.numpy(), name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "recurrent", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


def onnxruntime_engine(model: bytes) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: session.run(names, feeds)


def onnxruntime_int8_engine(model: bytes) -> Engine:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "int8.onnx")
        quantize_dynamic(onnx.load_from_string(model), path)
        assert any(node.op_type == "DynamicQuantizeLSTM" for node in onnx.load(path).graph.node)
        return onnxruntime_engine(path.read_bytes())


def openvino_engine(model: bytes) -> Engine:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other engines run on
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


def engine_call(workload: Workload, engine: Engine) -> Call:
    """Returns the last call's output, in padded form."""
    x, states = workload.padded_input().numpy(), _states(workload)
    if not states:
        feeds = {"x0": x}
        if workload.feed == "packed":
            feeds["lengths"] = workload.lengths().int().numpy()
        return lambda: [torch.from_numpy(engine(feeds)[0])]
    steps = [x[t : t + 1] for t in range(workload.steps)]
    shape = (1 + workload.bidirectional, workload.batch, workload.hidden)
    zeros, names = np.zeros(shape, np.float32), ["x0", *states]

    def call() -> list[Tensor]:
        values = [zeros] * len(names)
        for step in steps:
            values[0] = step
            values = engine(dict(zip(names, values, strict=False)))
        return [torch.from_numpy(values[0])]

    return call


def make_baseline_calls(workload: Workload, module: nn.Module) -> dict[str, Call]:
    """A call for each peer that is installed."""
    engines = {"onnxruntime": onnxruntime_engine, "openvino": openvino_engine}
    actual = [name for name in engines if all(map(importlib.util.find_spec, (name, "onnx")))]
    return {
        name: engine_call(workload, engines[name](onnx_model(workload, module))) for name in actual
    }


def padded_output(workload: Workload, module: Callable[..., Any]) -> list[Tensor]:
    """What `engine_call` should return, from a torch module."""
    if workload.feed != "packed":
        return workload.inference(module)()[:1]
    with torch.no_grad():
        output = module(workload.inputs()[0])[0]
    return [nn.utils.rnn.pad_packed_sequence(output, total_length=workload.steps)[0]]

"""Writing a plan for INT8 into an ONNX graph, as QuantizeLinear and DequantizeLinear (QDQ) nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detector.deploy.quantize import Encoding, Layer, Quantized
from detector.extras import import_extra


def insert_qdq(model: Any, plan: Sequence[Layer], symmetric: bool) -> None:
    """Rewrite an fp32 ONNX model in place, so that its layers run as `plan` says.

    A `symmetric` one has int8 activations. Its weights stay fp32 with a QuantizeLinear of their own, since TensorRT 8
    reads no int8 constants.
    """
    graph, writer = model.graph, _Writer(model.graph, symmetric)
    ways = dict(_matched(graph, writer.weights, plan))
    for number, node in enumerate(list(graph.node)):
        if number in ways:
            writer.add_layer(node, ways[number])
        else:
            writer.nodes.append(node)
    # The exporters' names are so long that they would be a tenth of a small file.
    kept = {value.name for value in (*graph.input, *graph.output)} | {""}
    short: dict[str, str] = defaultdict(lambda: f"_{len(short)}")
    for node in writer.nodes:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in kept else short[name] for name in names]
    initializers = [tensor for tensor in graph.initializer if tensor.name in short]
    for tensor in initializers:
        tensor.name = short[tensor.name]
    graph.CopyFrom(
        writer.onnx.helper.make_graph(writer.nodes, graph.name, graph.input, graph.output, initializers)
    )


def _matched(graph: Any, weights: dict[str, Any], plan: Sequence[Layer]) -> Iterator[tuple[int, Quantized]]:
    """Pair nodes with layers by the shape of their weights and their order, which both exporters keep.

    Where an exporter has dropped or rewritten a layer, those of its shape cannot be told apart, and stay in fp32.
    """
    nodes, layers = defaultdict(list), defaultdict(list)
    for number, node in enumerate(graph.node):
        if node.op_type in ("Conv", "MatMul") and node.input[1] in weights:
            shape = tuple(weights[node.input[1]].dims)
            nodes[shape if node.op_type == "Conv" else shape[::-1]].append(number)
    for layer in plan:
        layers[layer.weight_shape].append(layer.quantized)
    for shape, numbers in nodes.items():
        if len(numbers) == len(layers[shape]):
            yield from ((number, way) for number, way in zip(numbers, layers[shape], strict=True) if way)


class _Writer:
    """Collects the nodes of the new graph, and adds their constants to the old one's."""

    def __init__(self, graph: Any, symmetric: bool) -> None:
        self.onnx: Any = import_extra("onnx", "onnx", "INT8")
        self.nodes: list[Any] = []
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:  # The older exporter writes equal weights once, and copies them.
            if node.op_type == "Identity" and node.input[0] in self.weights:
                self.weights[node.output[0]] = self.weights[node.input[0]]
        self._graph, self._symmetric = graph, symmetric
        self._constants: dict[tuple[Any, ...], str] = {}
        self._rounded_inputs: dict[str, str] = {}

    def add_layer(self, node: Any, way: Quantized) -> None:
        """Add a Conv or MatMul node with int8 weights, between the rounding of its input and that of its output."""
        is_convolution, source = node.op_type == "Conv", node.input[0]
        weight, *given_bias = (self._read(name) for name in node.input[1:])
        bias = given_bias[0] if given_bias else torch.zeros(weight.shape[0 if is_convolution else 1])
        output_scales = None if way.output is None else way.output.channel_scales
        if output_scales is not None:
            weight, bias = weight / output_scales.view(-1, 1, 1, 1), bias / output_scales
        integers, steps, bias = way.round_weights(weight if is_convolution else weight.T, bias)

        if source not in self._rounded_inputs:
            scales = way.input.channel_scales
            scaled = source if scales is None else self._scale(source, 1 / scales, is_convolution)
            self._rounded_inputs[source] = self._round(scaled, way.input)
        node.input[:] = [
            self._rounded_inputs[source],
            self._restore(integers, steps, 0) if is_convolution else self._restore(integers.T, steps, 1),
        ]
        if way.output is not None:
            bias_steps = steps * way.input.step
            node.input.append(self._restore((bias / bias_steps).round().int(), bias_steps, 0))
        elif is_convolution:
            node.input.append(self._constant(bias.numpy()))

        result, node.output[0] = node.output[0], f"{node.output[0]}/int8"
        self.nodes.append(node)
        if not is_convolution:
            self._add("Add", node.output[0], self._constant(bias.numpy()))
        if way.output is not None:
            rounded = self._round(node.output[0], way.output)
            if output_scales is not None:
                self._scale(rounded, output_scales, is_convolution)
        self.nodes[-1].output[0] = result

    def _read(self, name: str) -> Tensor:
        return torch.tensor(self.onnx.numpy_helper.to_array(self.weights[name]))

    def _scale(self, name: str, factors: Tensor, is_convolution: bool) -> str:
        shape = (1, -1, 1, 1) if is_convolution else (-1,)
        return self._add("Mul", name, self._constant(factors.view(shape).numpy()))

    def _round(self, name: str, way: Encoding) -> str:
        step = self._constant(np.array(way.step, np.float32))
        zero = np.array(0, np.int8) if self._symmetric else np.array(way.zero_point, np.uint8)
        grid = step, self._constant(zero)
        return self._add("DequantizeLinear", self._add("QuantizeLinear", name, *grid), *grid)

    def _restore(self, integers: Tensor, steps: Tensor, axis: int) -> str:
        values = integers.numpy()
        grid = self._constant(steps.numpy()), self._constant(np.zeros(len(steps), values.dtype))
        if self._symmetric:
            rounded = (integers.movedim(axis, -1) * steps).movedim(-1, axis)
            source = self._add("QuantizeLinear", self._constant(rounded.numpy()), *grid, axis=axis)
        else:
            source = self._constant(values)
        return self._add("DequantizeLinear", source, *grid, axis=axis)

    def _constant(self, values: NDArray[Any]) -> str:
        key = values.dtype, values.shape, values.tobytes()
        if key not in self._constants:
            self._constants[key] = f"int8/constant_{len(self._constants)}"
            self._graph.initializer.append(self.onnx.numpy_helper.from_array(values, self._constants[key]))
        return self._constants[key]

    def _add(self, operator: str, *inputs: str, **attributes: int) -> str:
        output = f"int8/{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

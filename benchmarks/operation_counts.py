"""Count the work of a graph from the shapes in ONNX Runtime's trace of one run.

A trace has only the operators that ran, with their actual shapes, so the counts reflect token
merging, low-rank layers and branches. They do not depend on how the weights are stored.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

Shape = tuple[int, ...]

_FLOAT_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")
_INT8_PRODUCTS = ("DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits")
_FLOAT_BYTES = 4
_LSTM_GATE_COUNT = 4


@dataclass(frozen=True)
class KernelCall:
    node_name: str
    operator: str
    input_shapes: list[Shape]  # without the weights that ONNX Runtime has prepacked
    output_shapes: list[Shape]

    @property
    def multiplication_count(self) -> int:
        """The multiplications in a matrix product, a convolution or an LSTM, and otherwise 0."""
        if self.operator in _FLOAT_PRODUCTS + _INT8_PRODUCTS:
            return math.prod(self.input_shapes[0]) * self.output_shapes[0][-1]
        if self.operator in ("Conv", "FusedConv"):
            return math.prod(self.output_shapes[0]) * math.prod(self.input_shapes[1][1:])
        if self.operator == "LSTM":
            input_size, hidden_size = self.input_shapes[0][-1], self.output_shapes[0][-1]
            return math.prod(self.output_shapes[0]) * _LSTM_GATE_COUNT * (input_size + hidden_size)
        return 0


@dataclass(frozen=True)
class OperationCounts:
    """Multiplications plus additions. Elementwise operators are not counted."""

    int8: int
    float32: int


def read_kernel_calls(trace_path: Path) -> list[KernelCall]:
    def parse_shapes(tensors: list[dict[str, list[int]]]) -> list[Shape]:
        return [tuple(shape) for tensor in tensors for shape in tensor.values()]

    return [
        KernelCall(
            node_name=event["name"].removesuffix("_kernel_time"),
            operator=event["args"]["op_name"],
            input_shapes=parse_shapes(event["args"]["input_type_shape"]),
            output_shapes=parse_shapes(event["args"]["output_type_shape"]),
        )
        for event in json.loads(trace_path.read_bytes())
        if event["name"].endswith("_kernel_time")
    ]


def count_operations(calls: Sequence[KernelCall]) -> OperationCounts:
    total = sum(call.multiplication_count for call in calls)
    int8 = sum(call.multiplication_count for call in calls if call.operator in _INT8_PRODUCTS)
    return OperationCounts(int8=2 * int8, float32=2 * (total - int8))


def count_weight_bytes(
    calls: Sequence[KernelCall], graph_path: Path, cache_shapes: Collection[Shape] = ()
) -> int:
    """Count the bytes of the matrices that `calls`, a step on one token, multiply by.

    Of a table that is gathered from, only the gathered rows that enter a product count. Products
    with an operand of one of `cache_shapes` are attention, and are excluded.
    """
    graph = onnx.load(graph_path, load_external_data=False).graph
    # A node that the optimizer fuses gets a new name, so each is also found by its shape.
    bytes_per_code: dict[str | Shape, float] = {}
    for node in _iterate_nodes(graph):
        if node.op_type == "MatMulNBits":
            attributes = {attribute.name: attribute.i for attribute in node.attribute}
            size = attributes["bits"] / 8 + _FLOAT_BYTES / attributes["block_size"]  # with scales
            bytes_per_code[node.name] = bytes_per_code[attributes["K"], attributes["N"]] = size
    byte_count = 0.0
    for call in calls:
        if any(shape in cache_shapes for shape in call.input_shapes[:2]):
            continue
        if call.operator == "MatMulNBits":
            shape = (call.input_shapes[0][-1], call.output_shapes[0][-1])
            element_bytes = bytes_per_code.get(call.node_name) or bytes_per_code[shape]
        else:
            element_bytes = 1 if call.operator in _INT8_PRODUCTS else _FLOAT_BYTES
        byte_count += call.multiplication_count * element_bytes
    return round(byte_count)


def _iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g)

"""Node-by-node construction of an ONNX graph, with large tensors inline or as external data.

A *record* is a graph without inputs that computes constants of another graph. A packed artifact
stores the record, which is smaller than its results. Any other artifact stores the results.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from phoneprune_export.graphs.storage import PackedWeightsFile, write_uncompressed
from phoneprune_runtime.artifact.manifest import WEIGHTS_FILE
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.inference.sessions import evaluate_record

Shape = list[int | str]  # a string names a dynamic axis
WeightsFile = BinaryIO | PackedWeightsFile

_OPSETS = {"": 20, "com.microsoft": 1}
_IR_VERSION = 9  # older mobile runtimes reject any newer version
_MIN_EXTERNAL_BYTES = 1 << 14
_MIN_PACKED_BYTES = 256  # a smaller tensor gains less from compression than its location costs
_SMALL_CONSTANTS_COMPONENT = "small tensors"  # mostly biases and layer normalizations
_MAX_GRAPH_BYTES = 2 * 10**9  # protobuf and FlatBuffers are both limited to 2 GiB


class GraphBuilder:
    """Builds the ONNX model that `save` writes to `path`.

    A string refers to a value in the graph. Any other node input (an array, a list or a number)
    becomes a constant. Large constants go to `weights_file`, which several graphs may share;
    without it, the graph is self-contained.
    """

    def __init__(self, path: Path, weights_file: WeightsFile | None = None) -> None:
        self.component_sizes: Counter[str] = Counter()  # stored bytes; see `track_size`
        self.metadata: dict[str, str] = {}
        self._path = path
        self._weights_file = weights_file
        self._small_constants: dict[int, NDArray] = {}  # by offset; `save` packs them together
        self._stored_bytes = 0
        self._name_counter = count()
        self._output_names: dict[str, str] = {}  # by value name
        self._graph = onnx.GraphProto()

    @property
    def is_self_contained(self) -> bool:
        return self._weights_file is None

    @property
    def is_packed(self) -> bool:
        """Whether the graph's constants are compressed."""
        return isinstance(self._weights_file, PackedWeightsFile)

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._graph.input.append(_make_value_info(name, dtype, shape))
        return name

    def add_output(
        self, value: str, name: str, shape: Shape, dtype: DTypeLike = np.float32
    ) -> None:
        """Make `value` a graph output named `name`."""
        if value in self._output_names:
            value = self.add_node("Identity", value)
        self._output_names[value] = name
        self._graph.output.append(_make_value_info(name, dtype, shape))

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output. `operator` may have a domain as its prefix."""
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[str]:
        domain, _, op_type = operator.rpartition(".")
        input_names = [
            value if isinstance(value, str) else self.add_constant(value) for value in inputs
        ]
        name, outputs = self._create_names(op_type, output_count)
        node = helper.make_node(op_type, input_names, outputs, name, domain=domain, **attributes)
        self._graph.node.append(node)
        return outputs

    def add_scan(self, build_body: Callable[..., str], *values: str) -> str:
        """Map the subgraph that `build_body` adds over the first axis of `values`."""
        first_body_node = len(self._graph.node)
        slices = [f"part{next(self._name_counter)}" for _ in values]
        result = build_body(*slices)
        body = helper.make_graph(
            self._graph.node[first_body_node:],
            "body",
            inputs=[onnx.ValueInfoProto(name=name) for name in slices],
            outputs=[onnx.ValueInfoProto(name=result)],
        )
        del self._graph.node[first_body_node:]
        return self.add_node("Scan", *values, body=body, num_scan_inputs=len(values))

    def add_cast(self, value: Any, dtype: DTypeLike) -> str:
        return self.add_node("Cast", value, to=_get_element_type(dtype))

    def add_reshape(self, value: str, *shape_parts: str | list[int]) -> str:
        """Reshape `value` to the concatenation of `shape_parts`, which may be dynamic."""
        return self.add_node("Reshape", value, self.add_node("Concat", *shape_parts, axis=0))

    def add_constant(self, value: Any) -> str:
        """Add an initializer: inline if it is small. A Python float becomes float32."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        if array.nbytes >= (_MIN_PACKED_BYTES if self.is_packed else _MIN_EXTERNAL_BYTES):
            return self.add_external_constant(array)
        return self._add_inline_constant(array)

    def add_external_constant(self, array: NDArray) -> str:
        """Add an initializer to the weights file. A self-contained graph stores it inline."""
        file = self._weights_file
        if file is None:
            return self._add_inline_constant(array)
        if not isinstance(file, PackedWeightsFile):
            self._stored_bytes += array.nbytes
            return self._add_external_initializer(array, write_uncompressed(file, array.tobytes()))
        offset = file.allocate(array.nbytes)
        if array.nbytes < _MIN_EXTERNAL_BYTES:
            self._small_constants[offset] = array
        else:
            self._stored_bytes += _write_arrays(file, {offset: array})
        return self._add_external_initializer(array, offset)

    def add_derived_constants(self, build: Callable[["GraphBuilder"], list[str]]) -> list[str]:
        """Add an external initializer for each value that `build` computes in a new record.

        The values must be uint8, int8, int32 or float32. They must be bit-identical on every host,
        so `build` may use only data movement, exact arithmetic and single float additions and
        multiplications: no sums whose order matters, and no functions such as Exp.
        """
        record = _RecordBuilder(build, is_packed=self.is_packed)
        arrays, file = record.evaluate(), self._weights_file
        if not isinstance(file, PackedWeightsFile):
            return [self.add_external_constant(array) for array in arrays]
        offsets = [file.allocate(array.nbytes) for array in arrays]
        self._stored_bytes += record.write(file, offsets)
        return list(map(self._add_external_initializer, arrays, offsets))

    def add_alias(self, constant: str) -> str:
        """Add a second initializer that refers to the external data of `constant`.

        ONNX Runtime prepacks a matrix, and frees the original only if no other node reads it.
        """
        if self.is_self_contained:
            return constant
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self._find_initializer(constant))
        return self._add_initializer(tensor)

    def record_offset(self, constant: str, metadata_key: str) -> None:
        """Store the file offset of the external `constant` in the model's metadata, for hosts."""
        entries = self._find_initializer(constant).external_data
        self.metadata[metadata_key] = next(
            entry.value for entry in entries if entry.key == "offset"
        )

    @contextmanager
    def track_size(self, component: str) -> Iterator[None]:
        """Count the constants added in this context towards `component_sizes[component]`."""
        initial_bytes = self._stored_bytes
        yield
        self.component_sizes[component] += self._stored_bytes - initial_bytes

    def save(self) -> None:
        if self.is_self_contained and self._stored_bytes > _MAX_GRAPH_BYTES:
            raise InputError(
                f"{self._path.name} would be {self._stored_bytes / 1e9:.1f} GB, and this target's "
                "host loads no graph over 2 GB: prune the model, or use the native target"
            )
        if isinstance(self._weights_file, PackedWeightsFile):
            self._write_small_constants(self._weights_file)
        _rename_values(self._graph, self._output_names)
        self._graph.name = self._path.stem
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        model = helper.make_model(
            self._graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="phoneprune"
        )
        helper.set_model_props(model, self.metadata)
        self._path.write_bytes(model.SerializeToString())

    def _create_names(self, op_type: str, output_count: int) -> tuple[str, list[str]]:
        """Return the name of a new node and those of its outputs."""
        name = f"{op_type}{next(self._name_counter)}"
        return name, [f"{name}.{index}" for index in range(output_count)]

    def _write_small_constants(self, file: PackedWeightsFile) -> None:
        arrays_by_type: dict[np.dtype, dict[int, NDArray]] = {}
        for offset, array in self._small_constants.items():
            arrays_by_type.setdefault(array.dtype, {})[offset] = array
        for arrays in arrays_by_type.values():
            self.component_sizes[_SMALL_CONSTANTS_COMPONENT] += _write_arrays(file, arrays)

    def _add_external_initializer(self, array: NDArray, offset: int) -> str:
        entries = {"location": WEIGHTS_FILE, "offset": offset, "length": array.nbytes}
        tensor = onnx.TensorProto(
            dims=array.shape,
            data_type=_get_element_type(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[
                onnx.StringStringEntryProto(key=key, value=str(value))
                for key, value in entries.items()
            ],
        )
        return self._add_initializer(tensor)

    def _add_inline_constant(self, array: NDArray) -> str:
        self._stored_bytes += array.nbytes
        return self._add_initializer(numpy_helper.from_array(array))

    def _add_initializer(self, tensor: onnx.TensorProto) -> str:
        tensor.name = f"c{len(self._graph.initializer)}"
        self._graph.initializer.append(tensor)
        return tensor.name

    def _find_initializer(self, name: str) -> onnx.TensorProto:
        return next(tensor for tensor in self._graph.initializer if tensor.name == name)


class _RecordBuilder(GraphBuilder):
    """The record that `build` adds. Its names are short, and equal constants are stored once."""

    def __init__(self, build: Callable[[GraphBuilder], list[str]], *, is_packed: bool) -> None:
        super().__init__(Path("record"))
        self._is_packed = is_packed
        self._constant_names: dict[tuple[Any, ...], str] = {}
        self._values = build(self)

    @property
    def is_packed(self) -> bool:
        return self._is_packed

    def evaluate(self) -> list[NDArray]:
        indices = range(len(self._values))
        results = evaluate_record(self._serialize(indices))
        return [results[str(index)] for index in indices]

    def write(self, file: PackedWeightsFile, offsets: Iterable[int]) -> int:
        """Append the record, with its values at `offsets`. Return its compressed size in bytes."""
        self._graph.initializer.sort(key=lambda tensor: len(tensor.raw_data))
        tensors = (tensor.raw_data for tensor in self._graph.initializer)
        large_tensors = (data for data in tensors if len(data) >= _MIN_PACKED_BYTES)
        return file.write_record(self._serialize(offsets), large_tensors)

    def _serialize(self, offsets: Iterable[int]) -> bytes:
        """Return a model whose outputs are the values, named by their `offsets`."""
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid("", _OPSETS[""])],
            ir_version=_IR_VERSION,
        )
        model.graph.name = self._path.stem
        computed = {name for node in model.graph.node for name in node.output}
        output_names: dict[str, str] = {}
        for value, name in zip(self._values, map(str, offsets), strict=True):
            model.graph.output.add(name=name)
            if value in computed and value not in output_names:
                output_names[value] = name
            else:
                model.graph.node.append(helper.make_node("Identity", [value], [name]))
        _rename_values(model.graph, output_names)
        return bytes(model.SerializeToString())

    def _create_names(self, op_type: str, output_count: int) -> tuple[str, list[str]]:
        return "", [f"v{next(self._name_counter)}" for _ in range(output_count)]

    def _add_inline_constant(self, array: NDArray) -> str:
        if array.nbytes >= _MIN_PACKED_BYTES:
            return super()._add_inline_constant(array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constant_names:
            self._constant_names[key] = super()._add_inline_constant(array)
        return self._constant_names[key]


def _write_arrays(file: PackedWeightsFile, arrays: dict[int, NDArray]) -> int:
    """Write a record of `arrays`, by offset and of one type. Return its compressed size in bytes.

    The record stores byte planes, since the bytes of a number have different distributions.
    """
    elements = np.concatenate([array.ravel() for array in arrays.values()])
    planes = elements.view(np.uint8).reshape(1, -1, elements.itemsize).transpose(2, 0, 1)
    sizes = [array.size for array in arrays.values()]

    def build_arrays(record: GraphBuilder) -> list[str]:
        interleaved = record.add_node("Transpose", record.add_node("Concat", *planes, axis=0))
        return record.add_multi_output_node("Split", len(sizes), interleaved, sizes)

    return _RecordBuilder(build_arrays, is_packed=True).write(file, arrays.keys())


def _rename_values(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_value_info(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _get_element_type(dtype), shape)

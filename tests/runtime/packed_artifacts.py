"""Write packed artifacts from records that a test chooses."""

import gzip
from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper

from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest
from tests.compatibility.outputs import FORMAT_1
from tests.tiny_models import copy_directory

UNPACKED_ARTIFACT = FORMAT_1 / "artifact"
WEIGHTS = (UNPACKED_ARTIFACT / "weights.bin").read_bytes()


def make_record(arrays_by_name):
    """Return a record, with its length field, whose outputs are the given constants."""
    tensors = {str(name): numpy_helper.from_array(array) for name, array in arrays_by_name.items()}
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [name], value=value) for name, value in tensors.items()],
        "record",
        inputs=[],
        outputs=[helper.make_tensor_value_info(n, t.data_type, t.dims) for n, t in tensors.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return model.ByteSize().to_bytes(4, "little") + model.SerializeToString()


def write_packed_artifact(directory, content=None, size_bytes=None):
    """Pack a copy of `UNPACKED_ARTIFACT`. `content` replaces the records of its weights."""
    if content is None:
        parts = np.split(np.frombuffer(WEIGHTS, np.uint8), [1000])
        content = make_record({1000: parts[1]}) + make_record({0: parts[0]})
    directory = copy_directory(UNPACKED_ARTIFACT, directory)
    manifest = replace(read_manifest(directory), expanded_size_bytes=size_bytes or len(WEIGHTS))
    (directory / "weights.bin").unlink()
    (directory / "weights.gz").write_bytes(gzip.compress(content, compresslevel=1, mtime=0))
    write_manifest(manifest, directory)
    return directory

"""Create ONNX Runtime sessions, and handle their memory.

Import `onnxruntime` from this module, which loads it with telemetry disabled.
"""

import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from phoneprune_runtime.artifact.manifest import MOBILE_SUFFIX, PACKED_SUFFIX, WEIGHTS_FILE
from phoneprune_runtime.errors import InputError, get_first_line, is_out_of_memory
from phoneprune_runtime.process import override_environment_variable

# ONNX Runtime reads the variable once, while its extension module initializes, and the setting
# holds for the lifetime of the process (docs/Privacy.md in its repository).
with override_environment_variable("ORT_DISABLE_TELEMETRY", "1"):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail

SLOW_FUSIONS = ["SkipLayerNormFusion"]  # several times slower than the two operators it replaces
_FATAL_LOG_SEVERITY = 4
_EXTERNAL_DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


class _Session(onnxruntime.InferenceSession):
    """A session that raises `MemoryError` when an allocation fails."""

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        with convert_memory_errors():
            return super().run(*arguments, **keywords)

    def run_with_iobinding(self, *arguments: Any, **keywords: Any) -> None:
        with convert_memory_errors():
            super().run_with_iobinding(*arguments, **keywords)


def create_session(
    path: Path,
    thread_count: int,
    trace_directory: Path | None = None,
    weights: Path | bytes | None = None,
) -> onnxruntime.InferenceSession:
    """Load the graph at `path`, or else its `.ort` counterpart, for the CPU.

    If `trace_directory` is given, ONNX Runtime's profiler writes its trace there.
    `weights` replaces the `WEIGHTS_FILE` next to the graph: it is a file of that name in another
    directory, or its content.
    """
    if not path.exists():
        path = path.with_suffix(MOBILE_SUFFIX)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _FATAL_LOG_SEVERITY  # each error is raised as an exception too
    options.enable_mem_pattern = False  # it would cache an allocation plan for every clip length
    # Otherwise one session's idle threads spin on the cores that another needs.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "500")
    if trace_directory is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(trace_directory / path.stem)
    external_data = _load_packed_external_data(path)
    if isinstance(weights, Path):
        options.add_session_config_entry(_EXTERNAL_DATA_DIRECTORY_KEY, os.fsencode(weights.parent))
    elif weights is not None:
        external_data[WEIGHTS_FILE] = weights
    if external_data:  # ONNX Runtime copies from these buffers, and only while it loads
        buffers = list(external_data.values())
        options.add_external_initializers_from_files_in_memory(
            list(external_data), buffers, [len(buffer) for buffer in buffers]
        )
    try:
        with convert_memory_errors():
            return _Session(
                path,
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=SLOW_FUSIONS,
                enable_fallback=False,  # it would load again, after the buffers have been freed
            )
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        raise InputError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {get_first_line(error)}"
        ) from error


def evaluate_record(record: bytes) -> dict[str, np.ndarray]:
    """Run a serialized ONNX model that has no inputs, and return its outputs by name.

    The graph is not optimized, since a fusion may round differently.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_LOG_SEVERITY
    options.enable_cpu_mem_arena = False  # each intermediate tensor is freed after its last use
    options.enable_mem_pattern = False
    with convert_memory_errors():
        session = _Session(record, options, ["CPUExecutionProvider"], enable_fallback=False)
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(names, {}), strict=True))


def _load_packed_external_data(graph_path: Path) -> dict[str, bytes | mmap.mmap]:
    """Return the external data files of a packed format-1 graph by name, and none otherwise."""
    packed_path = graph_path.with_suffix(PACKED_SUFFIX)
    if not packed_path.exists():
        return {}
    compressed = packed_path.read_bytes()
    # The gzip trailer has the uncompressed size. A buffer of that size saves a second copy.
    size_bytes = int.from_bytes(compressed[-4:], "little")
    with graph_path.with_name(WEIGHTS_FILE).open("rb") as file, convert_memory_errors():
        dense_weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        packed_path.stem: zlib.decompress(compressed, _GZIP_WINDOW_BITS, size_bytes),
        WEIGHTS_FILE: dense_weights,
    }


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Convert the allocation failures of ONNX Runtime and `mmap` to `MemoryError`."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        if is_out_of_memory(error):
            raise MemoryError from error
        raise


def shrink_arena(session: onnxruntime.InferenceSession) -> None:
    """Free the unused regions of the session's memory arena.

    An arena shrinks only at the end of a run, so this starts a run that terminates immediately.
    """
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    options.terminate = True
    inputs = {value.name: _make_dummy_input(value) for value in session.get_inputs()}
    with suppress(Fail):  # reports the termination
        session.run(None, inputs, options)


def _make_dummy_input(value: onnxruntime.NodeArg) -> np.ndarray:
    shape = [size if isinstance(size, int) else 1 for size in value.shape]
    element_type = value.type.removeprefix("tensor(").removesuffix(")")
    # The other element types have NumPy's names.
    return np.zeros(shape, "float32" if element_type == "float" else element_type)

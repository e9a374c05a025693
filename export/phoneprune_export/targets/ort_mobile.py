"""The ort-mobile target: the native interface as self-contained .ort files, for minimal builds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.graphs.layers import Precision
from phoneprune_export.targets.native import write_graphs
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime.artifact.manifest import (
    DECODER_FILE,
    ENCODER_FILE,
    MOBILE_SUFFIX,
    VAD_FILE,
    Manifest,
)
from phoneprune_runtime.inference.sessions import SLOW_FUSIONS, onnxruntime

_OPERATOR_CONFIG_FILE = "required_operators.config"


def write_files(
    checkpoint: Checkpoint, directory: Path, compression: PaddingCompression, precision: Precision
) -> Manifest:
    """Write every file of the artifact except the manifest, and return that."""
    manifest = write_graphs(checkpoint, directory, compression, precision, weights_file=None)
    ort_paths = [
        _convert_to_ort_format(directory / name) for name in (ENCODER_FILE, DECODER_FILE, VAD_FILE)
    ]
    # From the converted files, because graph fusion adds operators.
    _write_operator_config(ort_paths, directory / _OPERATOR_CONFIG_FILE)
    return manifest


def _convert_to_ort_format(onnx_path: Path) -> Path:
    """Replace the ONNX model at `onnx_path` by an optimized .ort file, and return its path."""
    ort_path = onnx_path.with_suffix(MOBILE_SUFFIX)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    # The next level would select the convolutions' layout for this machine's vector width.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(ort_path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(
        onnx_path, options, ["CPUExecutionProvider"], disabled_optimizers=SLOW_FUSIONS
    )
    onnx_path.unlink()
    return ort_path


def _write_operator_config(ort_paths: list[Path], config_path: Path) -> None:
    """List the operators that a minimal build of ONNX Runtime needs for `ort_paths`."""
    with _isolate_tool_logging():
        from onnxruntime.tools.ort_format_model import create_config_from_models

        create_config_from_models(ort_paths, config_path, enable_type_reduction=False)
    lines = config_path.read_text().splitlines(keepends=True)
    # The comments contain local paths.
    config_path.write_text("".join(line for line in lines if not line.startswith("#")))


@contextmanager
def _isolate_tool_logging() -> Iterator[None]:
    """Drop INFO records of ONNX Runtime's tools, and undo the logging setup of their import."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    root_logger, tool_logger = logging.getLogger(), logging.getLogger("ort_format_model.utils")
    original_level = tool_logger.level
    # The import calls `logging.basicConfig`, which has no effect if the root has a handler.
    placeholder_handler = logging.NullHandler()
    root_logger.addHandler(placeholder_handler)
    tool_logger.addFilter(is_warning)
    try:
        yield
    finally:
        tool_logger.removeFilter(is_warning)
        tool_logger.setLevel(original_level)
        root_logger.removeHandler(placeholder_handler)

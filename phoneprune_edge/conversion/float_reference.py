"""The float reference: a checkpoint as float32 ONNX graphs, which every error rate is relative to.

The graphs match torch's logits, and run much faster. An artifact needs no torch, so this module
imports it only for a checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.targets.native import write_float_artifact
from phoneprune_export.transforms.padding_compression import (
    NO_PADDING_COMPRESSION,
    PaddingCompression,
)
from phoneprune_runtime import Transcriber
from phoneprune_runtime.artifact.manifest import is_artifact


@contextmanager
def export_float_reference(
    checkpoint: Checkpoint,
    scratch_directory: Path | None = None,
    padding_compression: PaddingCompression = NO_PADDING_COMPRESSION,
) -> Iterator[Path]:
    """Yield a temporary float32 artifact, under `scratch_directory` or the system's default."""
    with TemporaryDirectory(dir=scratch_directory, ignore_cleanup_errors=True) as name:
        write_float_artifact(checkpoint, Path(name), padding_compression)
        del checkpoint  # or this generator would keep the weights in memory
        yield Path(name)


@contextmanager
def resolve_artifact(model: str) -> Iterator[Path]:
    """Yield the directory of `model` if it is an artifact, and else its float reference."""
    if is_artifact(Path(model)):
        yield Path(model)
        return
    from phoneprune_edge.model.loading import load_model

    with export_float_reference(load_model(model)) as directory:
        yield directory


@contextmanager
def open_transcriber(model: str, threads: int | None = None) -> Iterator[Transcriber]:
    """Yield a transcriber for an artifact, or for a checkpoint's float reference."""
    with resolve_artifact(model) as directory:
        yield Transcriber(directory, threads)

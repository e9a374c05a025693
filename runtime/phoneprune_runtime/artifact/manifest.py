"""The layout of an artifact: a directory of ONNX graphs, a vocabulary and a versioned manifest."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from phoneprune_runtime.artifact.directories import DirectoryFormat
from phoneprune_runtime.artifact.vocabulary import SpecialTokens

ARTIFACT_FORMAT = DirectoryFormat("artifact", "manifest.json", version=2, older_versions=(1,))
ENCODER_FILE = "encoder.onnx"
DECODER_FILE = "decoder.onnx"
VAD_FILE = "voice.onnx"
WEIGHTS_FILE = "weights.bin"
PACKED_WEIGHTS_FILE = "weights.gz"  # replaces `WEIGHTS_FILE` in a packed artifact
TOKENS_FILE = "tokens.bin"
MOBILE_SUFFIX = ".ort"  # replaces ".onnx" in an ort-mobile artifact
# Format 1 only: a file next to a graph, with its sparse and low-bit matrices. The graph's external
# data refers to it by this name without ".gz".
PACKED_SUFFIX = ".weights.gz"
RUNTIME_TARGETS = ("native", "ort-mobile", "web")  # their graphs have this package's interface
THIRD_PARTY_TARGETS = ("sherpa-onnx", "optimum")
# The quantized decoder's input for embedding rows, and the key in its metadata whose value is the
# byte offset of the embedding in `WEIGHTS_FILE`.
TOKEN_CODES_INPUT = "token_codes"
MIN_ONNXRUNTIME_VERSION = "1.32.0"

# The key in manifest.json of each attribute of `Manifest` whose name differs from it.
_STORED_KEYS = {
    "special_tokens": "special",
    "is_quantized": "quantized",
    "padding_compression": "fold",
    "can_translate": "translates",
    "sizes_bytes": "sizes",
    "token_merging_fraction": "merged",
    "embedding_offset_bytes": "token_codes",
    "word_offset_seconds": "word_lead",
    "validation": "check",
    "min_onnxruntime_version": "oldest_onnxruntime",
    "expanded_size_bytes": "expanded_bytes",
}
_ATTRIBUTE_NAMES = {key: name for name, key in _STORED_KEYS.items()}


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json. `serialize_manifest` gives it under its stored keys."""

    source: str
    languages: list[str]
    special_tokens: SpecialTokens
    max_tokens: int  # the decoder's context length
    is_quantized: bool
    padding_compression: dict[str, int] | None  # None: the encoder always runs on the full window
    can_translate: bool
    alignment_heads: list[list[int]]  # [decoder layer, head], as the graphs number them
    sizes_bytes: dict[str, int]  # on disk, by block or table
    pruning: dict[str, Any] | None  # the pruning report, as JSON values
    token_merging_fraction: float = 0  # of the pairs of adjacent encoder frames
    target: str = "native"
    embedding_offset_bytes: int | None = None  # in `WEIGHTS_FILE`, for `TOKEN_CODES_INPUT`
    word_offset_seconds: float = 0.04  # by which cross-attention precedes the start of a word
    validation: dict[str, Any] | None = None  # `build`'s report on held-out speech, as JSON values
    min_onnxruntime_version: str = MIN_ONNXRUNTIME_VERSION
    expanded_size_bytes: int | None = None  # of `WEIGHTS_FILE`, if the artifact is packed


def is_artifact(directory: Path) -> bool:
    """Tell an artifact from a checkpoint, which may have an unrelated manifest.json."""
    if (directory / "config.json").is_file():
        return bool(ARTIFACT_FORMAT.get_owned_files(directory))
    return (directory / ARTIFACT_FORMAT.header_name).is_file()


def serialize_manifest(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest as JSON values, under the keys of manifest.json."""
    return {_STORED_KEYS.get(name, name): value for name, value in asdict(manifest).items()}


def write_manifest(manifest: Manifest, directory: Path) -> None:
    """Write manifest.json, with the checksums of the files that `directory` holds."""
    ARTIFACT_FORMAT.write_header(directory, serialize_manifest(manifest))


def read_manifest(directory: Path, *, verify_files: bool = True) -> Manifest:
    """Return the artifact's manifest. `verify_files` checks the other files' checksums too."""
    header = ARTIFACT_FORMAT.read_header(directory, verify_files=verify_files)
    fields = {_ATTRIBUTE_NAMES.get(key, key): value for key, value in header.items()}
    fields["special_tokens"] = SpecialTokens(**fields["special_tokens"])
    return Manifest(**fields)

"""The baseline: the source model's dense artifact, which is unpruned and quantized to 8 bits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from phoneprune_edge.conversion.convert import convert_checkpoint
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.speech.clips import Clip
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime import Transcriber
from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest


class BaselineModel:
    """Exported on first use, and only once.

    It detects the languages of unlabelled clips, generates pseudo-labels, and is the `dense` model
    of the validation.
    """

    def __init__(
        self, source: SourceModel, scratch_directory: Path, compress_padding: bool = True
    ) -> None:
        self.source = source
        self.directory = scratch_directory / "baseline"
        self._scratch_directory = scratch_directory
        self._compress_padding = compress_padding
        self._padding_compression: PaddingCompression | None = None

    def prepare(self, languages: Sequence[str], clips: Sequence[Clip] = ()) -> PaddingCompression:
        """Make `directory` an artifact for `languages`, and return its padding compression.

        The first call exports it, with parity checks on `clips`. The graphs serve every language of
        the source, so a later call only rewrites the manifest.
        """
        checkpoint = self.source.load_checkpoint(languages)
        if self._padding_compression is None:
            self.directory.mkdir()
            self._padding_compression = convert_checkpoint(
                checkpoint,
                self.directory,
                self._scratch_directory,
                clips=clips,
                compress_padding=self._compress_padding,
            ).padding_compression
        else:
            manifest = replace(read_manifest(self.directory), languages=checkpoint.languages)
            write_manifest(manifest, self.directory)
        return self._padding_compression

    def create_transcriber(self) -> Transcriber:
        """Load the prepared artifact. None is retained, so that calibration has the memory."""
        return Transcriber(self.directory)
